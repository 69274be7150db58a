"""Compiling before serving. Importing this is quick: PyTorch loads when it is needed."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilefit.tuner.api import Path
from tilefit.tuner.request import Selectors
from tilefit.tuner.warming.pool import Pool

if TYPE_CHECKING:
    from tilefit.tuner.warming.sweep import Warmed


def warmup(
    op: str | Callable[..., Any] | None = None,
    problem: Mapping[str, Any] | None = None,
    /,
    *,
    model: Path | None = None,
    tp: int = 1,
    ep: int = 1,
    dp: int = 1,
    batch_sizes: Sequence[int] | None = None,
    quant: str | None = None,
    workload: Path | None = None,
    out: Path | None = None,
    device: str | None = None,
    db: Path | None = None,
    **fields: Any,
) -> "Warmed":
    """Compiles every binary that the problems launch, at each batch size from 1 to their largest.

    Problems are chosen as for `tune`, and the options are those of `tilefit warmup`. Bad input raises ValueError, and
    a problem that no config can launch RuntimeError.
    """
    with Pool() as pool:
        from tilefit.kernels.custom import load_user_kernels
        from tilefit.tuner.warming.sweep import warm
        from tilefit.tuner.workloads import select

        load_user_kernels()
        selectors = Selectors(model, tp, ep, dp, batch_sizes, quant, workload)
        name: Any = getattr(op, "__name__", op)
        jobs = select(name, {**(problem or {}), **fields}, **selectors._asdict())
        warmed = warm(pool, jobs, out=out, device=device, db=db)
    for note in warmed.notes:
        warnings.warn(f"tilefit: {note}", stacklevel=2)
    return warmed
