"""`tilefit bench`."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from tilefit.cli.options import AsJson, Database, Imports, Timeout
from tilefit.cli.output import microseconds, note, print_json, print_table, speed_up
from tilefit.cli.progress import exit_on_trouble, follow, note_time
from tilefit.cli.selection import BatchSizes, Dp, Ep, Model, Op, Quant, Suite, Tp, Words, Workload
from tilefit.db.settings import seconds
from tilefit.tuner.request import Request, Selectors
from tilefit.tuner.results import Benched, in_order_of

if TYPE_CHECKING:
    from tilefit.tuner.suite import Score

_REASON_WIDTH = 120


def bench(
    op: Op = None,
    fields: Words = None,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    suite: Suite = False,
    timeout: Timeout = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Time the config that launches get against the heuristic, PyTorch and the hardware's limit."""
    request = Request(
        op=op,
        words=fields or (),
        selectors=Selectors(model, tp, ep, dp, batch_sizes, quant, workload),
        suite=suite,
        imports=imports or (),
        db=db,
        timeout=seconds("--timeout", timeout),
    )
    with request.open() as (session, store, jobs):
        from tilefit.tuner.suite import RECORDED_ON, entries, recorded_times, scores

        listed = [entry for entry in entries() if entry.job in jobs] if suite else []
        timed = session.bench(jobs, store, recorded_times(listed, session.device))
        results = in_order_of(jobs, follow([session.device], "Benchmarking", timed, len(jobs), _line))
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        _print_tables(results)
        if suite and (found := scores(listed, results)):
            _print_scores(found)
    if suite and session.device.name != RECORDED_ON:
        note(f"The suite's peers were recorded on {RECORDED_ON}, so they are not compared with this card.")
    _note_refusals(results)
    if not store.advice and any(result.us for result in results):
        note(f"Run {results[0].run_id} is stored in {store.location}.")
    note_time(session, request.made)
    exit_on_trouble(results, store.advice)


def _line(result: Benched) -> str:
    return f"{microseconds(result.us)} µs" if result.us else "failed"


def _print_tables(results: Sequence[Benched]) -> None:
    for number, op in enumerate(dict.fromkeys(result.op for result in results)):
        if number:
            print()
        _print_table(op, [result for result in results if result.op == op])


def _print_table(op: str, results: Sequence[Benched]) -> None:
    """Peers are named below the table, so that it fits a terminal."""
    marks: dict[str, str] = {}

    def best(peers: Mapping[str, float], occasion: str, us: float | None) -> tuple[str | None, ...]:
        if not peers:
            return None, None
        name = min(peers, key=peers.__getitem__)
        mark = marks.setdefault(f"{name}, {occasion}", f"[{len(marks) + 1}]")
        return f"{microseconds(peers[name])}{mark}", speed_up(peers[name], us)

    has_recorded = any(result.recorded for result in results)
    headers = ["problem", "source", "µs", "heuristic", "gain", "peer", "vs peer"]
    headers += ["recorded", "vs recorded"] * has_recorded + ["TB/s", "TFLOP/s", "of limit"]
    rows = [
        (
            *(result.label, result.source, microseconds(result.us)),
            *(microseconds(result.heuristic_us), speed_up(result.heuristic_us, result.us)),
            *best(result.peers, "in this run", result.us),
            *(best(result.recorded, "recorded earlier", result.us) if has_recorded else ()),
            *(_rate(result.tb_per_s), _rate(result.tflop_per_s)),
            f"{result.share_of_limit:.0%}" if result.share_of_limit else None,
        )
        for result in results
    ]
    print(op)
    print_table(headers, rows, numeric=headers[2:])
    for peer, mark in marks.items():
        print(mark, peer)


def _print_scores(found: "Sequence[Score]") -> None:
    numeric = "problems", "least", "geometric mean"
    rows = ((each.family, each.problems, f"{each.least:.2f}×", f"{each.mean:.2f}×") for each in found)
    print()
    print_table(("against recorded peers", *numeric), rows, numeric=numeric)


def _rate(rate: float | None) -> str | None:
    return f"{rate:{'.3g' if rate < 100 else ',.0f'}}" if rate else None


def _note_refusals(results: Sequence[Benched]) -> None:
    refusals: dict[tuple[str, str], list[Benched]] = {}
    for result in results:
        for peer in result.refused:
            refusals.setdefault((peer, result.op), []).append(result)
    for (peer, op), (first, *others) in refusals.items():
        more = f" and {len(others)} more" if others else ""
        note(f"{peer} refused {op} {first.label}{more}: {textwrap.shorten(first.refused[peer], _REASON_WIDTH)}")


COMMANDS = [bench]
