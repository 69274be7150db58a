"""The tuner for Python. Kernels run in worker processes, which leaves the caller's CUDA state alone."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilefit.db.settings import seconds

from .results import Benched, Tuned, in_order_of, troubles
from .run.request import Request, Selectors
from .settings import Settings
from .workers.pool import Pool

if TYPE_CHECKING:
    import optuna

    from .warming.sweep import Warmed

Path = str | os.PathLike[str]


def tune(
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
    engine: str | None = None,
    stale: bool = False,
    trials: int = Settings.trials,
    sampler: str = Settings.sampler,
    seed: int = Settings.seed,
    budget: str | float | None = None,
    timeout: str | float | None = None,
    force: bool = False,
    db: Path | None = None,
    **fields: Any,
) -> list[Tuned]:
    """Tunes problems and stores their winners, which this process's next launches then use.

    As in `tune("fp8_scaled_mm", m=[1, 16], n=4096, k=7168)`: lists are crossed, and a key that shares its name with an
    option goes in the mapping `problem`. The options are those of `tilefit tune`. Bad input raises ValueError; a
    problem that fails gives a result with its `error`, and a warning.
    """
    limit = seconds("budget", budget)
    settings = Settings(trials=trials, sampler=sampler, seed=seed, force=force, recheck=stale, budget=limit)
    request = Request(
        op=op,
        fields={**(problem or {}), **fields},
        selectors=Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine),
        stale=stale,
        db=db,
        timeout=seconds("timeout", timeout),
    )
    with request.open() as (session, store, jobs):
        from tilefit.kernels import reload

        try:
            results = list(session.tune(jobs, store, request.remaining(settings)))
        finally:
            reload()
    _warn(troubles(results, store.advice))
    return results if budget else in_order_of(jobs, results)


def bench(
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
    engine: str | None = None,
    timeout: str | float | None = None,
    db: Path | None = None,
    **fields: Any,
) -> list[Benched]:
    """Times the config that each problem's launches get, the heuristic and the peers, and stores the run.

    Problems are chosen as for `tune`. A config that does not match the reference gets an `error` instead of a time.
    """
    request = Request(
        op=op,
        fields={**(problem or {}), **fields},
        selectors=Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine),
        db=db,
        timeout=seconds("timeout", timeout),
    )
    with request.open() as (session, store, jobs):
        results = in_order_of(jobs, session.bench(jobs, store))
    _warn(troubles(results, store.advice))
    return results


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
    engine: str | None = None,
    out: Path | None = None,
    device: str | None = None,
    db: Path | None = None,
    **fields: Any,
) -> "Warmed":
    """Compiles every binary that the problems launch, at each batch size from 1 to their largest.

    Problems are chosen as for `tune`, and the options are those of `tilefit warmup`. Bad input raises ValueError, and
    a problem that no config can launch RuntimeError.
    """
    request = Request(
        op=op,
        fields={**(problem or {}), **fields},
        selectors=Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine),
    )
    with Pool.for_warmup() as pool:
        from .warming.sweep import warm

        warmed = warm(pool, request.jobs(), out=out, device=device, db=db)
    _warn(warmed.notes)
    return warmed


def study(
    op: str | Callable[..., Any],
    problem: Mapping[str, Any] | None = None,
    /,
    *,
    device: str | None = None,
    run: str | None = None,
    db: Path | None = None,
    **fields: Any,
) -> "optuna.Study":
    """One problem's latest stored search, with the knobs as parameters and µs a call as the value.

    As in `study("fp8_scaled_mm", m=16, n=7168, k=2048)`. `device` and `run`, an id or the start of one, choose among
    several searches. The study is a copy in memory. Raises ValueError if no trials are stored.
    """
    from .search.stored import stored_study

    return stored_study(Request(op=op, fields={**(problem or {}), **fields}, db=db), device, run)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(f"tilefit: {message}", stacklevel=3)
