"""`tilefit bench`."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from tilefit.cli.output import AsJson, Database, Imports, note, print_json, print_table
from tilefit.cli.progress import Timeout, exit_on_trouble, follow, microseconds, note_time, speed_up
from tilefit.cli.selection import BatchSizes, Dp, Ep, Model, Op, Quant, Tp, Words, Workload
from tilefit.tuner.request import Request, Selectors
from tilefit.tuner.results import Benched, in_order_of
from tilefit.tuner.settings import seconds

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
        imports=imports or (),
        db=db,
        timeout=seconds("--timeout", timeout),
    )
    with request.open() as (session, store, jobs):
        results = in_order_of(jobs, follow(session, "Benchmarking", session.bench(jobs, store), len(jobs), _line))
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        _print_table(results)
    _note_refusals(results)
    if not store.advice and any(result.us for result in results):
        note(f"Run {results[0].run_id} is stored in {store.location}.")
    note_time(session, request.made)
    exit_on_trouble(results, store.advice)


def _line(result: Benched) -> str:
    return f"{microseconds(result.us)} µs" if result.us else "failed"


def _print_table(results: Sequence[Benched]) -> None:
    headers = ["operator", "problem", "config from", "µs", "heuristic", "gain", "best peer", "peer µs", "vs peer"]
    headers += ["TB/s", "TFLOP/s", "of limit"]
    print_table(headers, map(_row, results), numeric=set(headers[3:]) - {"best peer"})


def _row(result: Benched) -> tuple[str | None, ...]:
    peers = {**result.peers, **{f"{name} (recorded)": us for name, us in result.recorded.items()}}
    peer = min(peers, key=peers.__getitem__, default=None)
    peer_us = peers[peer] if peer else None
    return (
        *(result.op, result.label, result.source, microseconds(result.us)),
        *(microseconds(result.heuristic_us), speed_up(result.heuristic_us, result.us)),
        *(peer, microseconds(peer_us), speed_up(peer_us, result.us)),
        *(_rate(result.tb_per_s), _rate(result.tflop_per_s)),
        f"{result.share_of_limit:.0%}" if result.share_of_limit else None,
    )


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
