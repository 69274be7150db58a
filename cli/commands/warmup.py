"""`tilefit warmup`."""

import sys
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from tilefit.tuner.run.request import Request, Selectors
from tilefit.tuner.workers.pool import Pool

from ..options import AsJson, Database, Imports, TargetDevice
from ..output import note, print_json
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Op, Quant, Tp, Words, Workload

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also write a cache that can be moved. Serve with TILEFIT_CACHE set to it."),
]


def warmup(
    op: Op = None,
    fields: Words = None,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    engine: Engine = None,
    out: Out = None,
    device: TargetDevice = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Compile all that will launch, at every batch size up to the largest, so that no request waits."""
    selectors = Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine)
    request = Request(op=op, words=fields or (), selectors=selectors, imports=imports or ())
    with Pool.for_warmup() as pool:
        from tilefit.tuner.warming.sweep import warm

        warmed = warm(pool, request.jobs(), out=out, device=device, db=db, track=_track)
    for remark in warmed.notes:
        note(f"note: {remark}")
    if as_json:
        print_json(asdict(warmed))
    elif warmed.problems:
        print(
            f"Ready for {warmed.device} in {time.monotonic() - request.made:.1f} s. "
            f"Shapes: {warmed.shapes:,}. Problems: {warmed.problems:,}. Binaries: {warmed.binaries:,}."
        )
    if warmed.out:
        note(f"Serve with TILEFIT_CACHE={warmed.out}, or wherever you copy it, and the same database.")


def _track(items: Iterable[Any], total: int, description: str) -> Iterable[Any]:
    if not sys.stderr.isatty():
        note(f"{description}...")
        return items
    return track(items, description, total, console=Console(stderr=True), transient=True)
