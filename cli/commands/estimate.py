"""`tilefit estimate`."""

import enum
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from tilefit.db.records import INTERPRETER_NAME

from ..options import AsJson, Database, warn_if_missing
from ..output import microseconds, print_json, print_table, print_text, speed_up
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Quant, Tp

_MARKS = {"measured": "", "borrowed": "~", "estimated": "?"}
_MEANINGS = {
    "borrowed": "from the same shape at nearby batch sizes, or timed under another Triton or an earlier kernel",
    "estimated": "scaled from other shapes or configs by bytes and FLOPs",
}


class Phase(enum.StrEnum):
    decode = "decode"
    prefill = "prefill"


def estimate(
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    engine: Engine = None,
    phase: Annotated[
        Phase | None,
        typer.Option(case_sensitive=False, help="The path to follow. By default decode, and prefill from 512 tokens."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A GPU that has results, as in h100. By default this one, if there is one."),
    ] = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Add up the time of a model's step in our operators, by layer, from stored results. It needs no GPU."""
    if model is None:
        raise ValueError("name a --model, as in `tilefit estimate --model deepseek-v3 --tp 8 --device h100`")
    from tilefit.tuner.estimate import Estimator

    warn_if_missing(db)
    options = {"tp": tp, "ep": ep, "dp": dp, "batch_sizes": batch_sizes, "quant": quant, "engine": engine}
    steps = Estimator(db).estimate(model, device, **options, phase=phase and phase.value)  # type: ignore[arg-type]
    if as_json:
        print_json(steps)
        return
    print_text(f"{model} on {steps[0]['device']}: one GPU's µs in tilefit's operators, for one step of all layers.")
    for step in steps:
        print(f"\n{step['phase'].capitalize()}, {step['tokens']:,} token{'s' * (step['tokens'] != 1)}")
        _print_step(step)
    if len(steps) > 1:
        print("\nAll batch sizes")
        _print_totals(steps)
    print()
    _print_remarks(steps)


def _print_step(step: Mapping[str, Any]) -> None:
    parts = step["parts"]
    headers = ["layer", "operator", "count", "µs", "share", "of limit"]
    rows = [
        [
            *(part["layer"], part["op"], part["count"], _marked(part["us"], part["source"])),
            *(f"{part['share']:.1%}", _of_limit(part), microseconds(part["peer_us"])),
            *(speed_up(part["peer_us"], part["us"]), part["peer"]),
        ]
        for part in parts
    ]
    rows.append(["total", "", "", _marked_total(step), "100.0%", _of_limit(step), "", "", ""])
    numeric = [*headers[2:], "peer µs", "vs peer"]
    headers += ["peer µs", "vs peer", "peer"] * any(part["peer"] for part in parts)
    print_table(headers, (row[: len(headers)] for row in rows), numeric=numeric)


def _print_totals(steps: Sequence[Mapping[str, Any]]) -> None:
    def share(step: Mapping[str, Any], source: str) -> str:
        total = sum(part["share"] for part in step["parts"] if part["source"] == source)
        return "<1%" if 0 < total < 0.01 else f"{total:.0%}"

    headers = ["phase", "tokens", "µs", "of limit", *_MARKS]
    rows = (
        [step["phase"], f"{step['tokens']:,}", _marked_total(step), _of_limit(step), *(share(step, s) for s in _MARKS)]
        for step in steps
    )
    print_table(headers, rows, numeric=headers[1:])


def _print_remarks(steps: Sequence[Mapping[str, Any]]) -> None:
    sources = {part["source"] for step in steps for part in step["parts"]}
    for source, meaning in _MEANINGS.items():
        if source in sources:
            print(f"{_MARKS[source]} {source}: {meaning}.")
    if sources != {"measured"}:
        print("To measure them, run `tilefit tune` on that GPU with the same model and batch sizes.")
    if steps[0]["device"] == INTERPRETER_NAME:
        print("These times are the interpreter's, not a GPU's.")
    print_text(f"Left out: {'; '.join(steps[0]['left_out'])}.")


def _marked(us: float, source: str) -> str:
    return f"{_MARKS[source]}{microseconds(us)}"


def _marked_total(step: Mapping[str, Any]) -> str:
    """With the mark of its least certain part."""
    return _marked(step["us"], max((part["source"] for part in step["parts"]), key=list(_MARKS).index))


def _of_limit(timed: Mapping[str, Any]) -> str | None:
    return f"{timed['limit_us'] / timed['us']:.0%}" if timed["limit_us"] else None
