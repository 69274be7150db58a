"""`tilefit compare`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..options import AsJson, Database, Imports
from ..output import microseconds, note, print_json, print_table, print_text

if TYPE_CHECKING:
    from tilefit.dashboards.comparison import Change, Comparison

_SIDE = "A database, an export, or a run of --db: its id or the start of it, `latest` or `previous`."


def compare(
    before: Annotated[str, typer.Argument(metavar="A", help=f"The baseline. {_SIDE}")],
    after: Annotated[str, typer.Argument(metavar="B", help="What is held to it, named in the same ways.")],
    threshold: Annotated[
        str, typer.Option(metavar="SHARE", help="How much slower a problem may get, as in 5% or 0.05.")
    ] = "5%",
    op: Annotated[str | None, typer.Option("--op", metavar="OP", help="Only this operator or kernel.")] = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Show what got faster or slower from A to B beyond the noise, and exit 1 on a regression past the threshold."""
    allowed = _share(threshold)

    from tilefit.dashboards import comparison

    from ..report_inputs import loaded_kernels

    kernels = loaded_kernels(imports)
    found = comparison.compare(*(comparison.timings_named(name, db, kernels, op) for name in (before, after)))
    if as_json:
        print_json([_described(change, allowed) for change in found.changes])
    else:
        moved = [change for change in found.changes if change.verdict != "same"]
        for devices in dict.fromkeys(map(_devices, moved)):
            print_text(devices)
            _print_table([change for change in moved if _devices(change) == devices], allowed)
    (note if as_json else print_text)(_summary(found))
    if regressions := sum(change.regresses(allowed) for change in found.changes):
        raise RuntimeError(f"{regressions} of {len(found.changes)} got slower by more than {allowed * 100:g}%")


def _share(text: str) -> float:
    typed = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(%?)", text.strip())
    if typed is None:
        raise ValueError(f"--threshold must be a share such as 5% or 0.05, got {text!r}")
    number = float(typed[1])
    return number / 100 if typed[2] or number >= 1 else number


def _described(change: "Change", allowed: float) -> dict[str, Any]:
    sides = {
        name: {"device": each.device.name, "triton": each.triton, "run_id": each.run_id, "config": each.config}
        | {"us": each.us, "noise": each.noise, "timing": each.method}
        for name, each in change._asdict().items()
    }
    subject = change.after.subject
    outcome = {"change": change.share, "verdict": change.verdict, "regression": change.regresses(allowed)}
    return {"op": subject.op, "problem": subject.fields, **outcome, **sides}


def _devices(change: "Change") -> str:
    return " → ".join(dict.fromkeys(side.device.name for side in change))


def _print_table(changes: "Sequence[Change]", allowed: float) -> None:
    numeric = "A µs", "B µs", "change"
    rows = (
        (
            *(change.after.subject.op, change.after.subject.label),
            *(microseconds(change.before.us), microseconds(change.after.us), f"{change.share:+.1%}"),
            "regression" if change.regresses(allowed) else change.verdict,
            "same" if change.before.config == change.after.config else "changed",
        )
        for change in changes
    )
    print_table(("operator", "problem", *numeric, "verdict", "config"), rows, numeric=numeric)


def _summary(found: "Comparison") -> str:
    verdicts = Counter(change.verdict for change in found.changes)
    counts = [f"{verdicts['faster']} faster", f"{verdicts['slower']} slower", f"{verdicts['same']} within the noise"]
    counts += [
        f"{count} only in {side}" for side, count in (("A", found.only_before), ("B", found.only_after)) if count
    ]
    if found.by_other_method:
        counts.append(f"{found.by_other_method} not compared because A and B were timed by different methods")
    summary = f"{', '.join(counts)}."
    if mixed := sum(change.before.is_race != change.after.is_race for change in found.changes):
        summary += f" In {mixed}, a time from `tune` meets one from `bench`, and those can differ with nothing changed."
    return summary
