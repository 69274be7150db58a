"""What `bench` prints of the problems that it has timed."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tilefit.tuner.results import Benched

from .output import microseconds, note, print_table, speed_up

if TYPE_CHECKING:
    from tilefit.tuner.workloads import Job
    from tilefit.tuner.workloads.suite import Score

_REASON_WIDTH = 120
_RECORDED = "recorded earlier, back to back"

_Calls = list[tuple[Benched, float]]
"""Results, each with how often it runs."""


def print_tables(results: Sequence[Benched]) -> None:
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

    def in_this_run(result: Benched, *, engines: bool) -> dict[str, float]:
        return {name: us for name, us in result.peers.items() if (name in result.engine_peers) == engines}

    has_engine = any(result.engine_peers for result in results)
    has_recorded = any(result.recorded for result in results)
    has_counts = any(result.count != 1 for result in results)
    headers = ["problem", "source", *["count"] * has_counts, "µs", "heuristic", "gain", "peer", "vs peer"]
    headers += ["engine", "vs engine"] * has_engine
    headers += ["recorded", "vs recorded"] * has_recorded + ["TB/s", "TFLOP/s", "of limit"]
    rows = [
        (
            *(result.label, result.source, *[_count(result.count)] * has_counts, microseconds(result.us)),
            *(microseconds(result.heuristic_us), speed_up(result.heuristic_us, result.us)),
            *best(in_this_run(result, engines=False), "in this run", result.us),
            *(best(in_this_run(result, engines=True), "in this run, checked", result.us) if has_engine else ()),
            *(best(result.recorded, _RECORDED, result.us) if has_recorded else ()),
            *(_rate(result.tb_per_s), _rate(result.tflop_per_s)),
            f"{result.share_of_limit:.0%}" if result.share_of_limit else None,
        )
        for result in results
    ]
    print(op)
    print_table(headers, rows, numeric=headers[2:])
    for peer, mark in marks.items():
        print(mark, peer)


def print_totals(jobs: "Sequence[Job]", results: Sequence[Benched]) -> None:
    """Count × time, for each of a model's batch sizes and in all."""
    steps: dict[int, _Calls] = defaultdict(list)
    for job, result in zip(jobs, results, strict=True):
        for tokens, count in job.count_by_tokens:
            steps[tokens].append((result, count))
    # What runs at load time is part of no step.
    calls = [call for step in steps.values() for call in step] or [(result, result.count) for result in results]
    totals = {f"{tokens:,} token{'s' * (tokens != 1)}": steps[tokens] for tokens in sorted(steps) if len(steps) > 1}

    headers = ["count × time", "calls", "µs", "heuristic", "gain"]
    headers += ["engine", "vs engine", "compared"] * any(result.engine_peers for result in results)
    rows = ([name, *_total(each)][: len(headers)] for name, each in (totals | {"total": calls}).items())
    print()
    print_table(headers, rows, numeric=headers[1:])
    if failed := sum(1 for result in results if result.count and not result.us):
        print(f"The total leaves out {failed} problem{'s' * (failed != 1)} that failed.")


def _total(calls: _Calls) -> list[str | None]:
    """Where no kernel of the engine ran, our own time stands on both sides."""

    def summed(us_of: Callable[[Benched], float | None]) -> float:
        return sum(count * (us_of(result) or 0) for result, count in calls if result.us)

    us, heuristic = summed(lambda each: each.us), summed(lambda each: each.heuristic_us)
    engine = summed(lambda each: min((each.peers[name] for name in each.engine_peers), default=each.us))
    compared = summed(lambda each: each.us if each.engine_peers else 0)
    return [
        *(_count(summed(lambda each: 1)), microseconds(us or None), microseconds(heuristic or None)),
        *(speed_up(heuristic, us), microseconds(engine or None), speed_up(engine, us)),
        f"{compared / us:.0%}" if us else None,
    ]


def _count(count: float) -> str:
    return f"{count:,.10g}"


def print_scores(found: "Sequence[Score]") -> None:
    numeric = "problems", "in overall", "least", "geometric mean"
    rows = (
        (each.family, each.peers, each.problems, each.counted, f"{each.least:.2f}×", f"{each.mean:.2f}×")
        for each in found
    )
    print()
    print_table(("family", "peers", *numeric), rows, numeric=numeric)
    meanings = {
        "live": "the engine's fastest kernel in this run",
        "recorded": f"{_RECORDED}, while ours are timed between other kernels",
    }
    for peers in dict.fromkeys(each.peers for each in found):
        print(f"{peers}: {meanings[peers]}")
    if any(each.counted < each.problems for each in found):
        print("Overall leaves out operators that no engine calls, and AWQ's recorded times, which are GPTQ's.")


def _rate(rate: float | None) -> str | None:
    return f"{rate:{'.3g' if rate < 100 else ',.0f'}}" if rate else None


def note_refusals(results: Sequence[Benched], *, in_full: bool) -> None:
    refusals: dict[tuple[str, str], list[Benched]] = {}
    for result in results:
        for peer in result.refused:
            refusals.setdefault((peer, result.op), []).append(result)
    for (peer, op), (first, *others) in refusals.items():
        more = f" and {len(others)} more" if others else ""
        reason = first.refused[peer] if in_full else textwrap.shorten(first.refused[peer], _REASON_WIDTH)
        note(f"{peer} refused {op} {first.label}{more}: {reason}")
