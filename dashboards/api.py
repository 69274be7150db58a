"""The public functions."""

import pandas as pd

from tilefit.db.location import Where, uses_shipped

from . import frames
from .gaps import needs
from .results import Results


def winners(
    db: Where = None, *, device: str | None = None, op: str | None = None, shipped: bool | None = None
) -> pd.DataFrame:
    """One row for each tuned problem on each device: the winning config, its time in µs and its gain.

    `db` is a path or a URL, which is read alone unless `shipped` is true. Without one, the results are those that
    launches see: your database and the shipped one. `device` is part of a device's name, as in "h100". Races are
    stored by kernel, so `op` is a kernel's name, or that of a benchmarked operator, which stands for its whole kernel.
    """
    return frames.winners(_results(db, device, op, shipped))


def trials(
    db: Where = None, *, device: str | None = None, op: str | None = None, shipped: bool | None = None
) -> pd.DataFrame:
    """One row for each config that a search tried, with its time or why it failed. The arguments are `winners`'."""
    return frames.trials(_results(db, device, op, shipped))


def benchmarks(
    db: Where = None, *, device: str | None = None, op: str | None = None, shipped: bool | None = None
) -> pd.DataFrame:
    """One row for each contender on each problem of each `bench` run. The arguments are `winners`'."""
    return frames.benchmarks(_results(db, device, op, shipped))


def coverage(
    db: Where = None, *, device: str | None = None, op: str | None = None, shipped: bool | None = None
) -> pd.DataFrame:
    """Whether each device has tuned its own problems and the other GPUs', with the command for those that it has not.

    The arguments are `winners`'.
    """
    results = _results(db, device, op, shipped)
    return frames.coverage(results, needs(results, results.raced_on_gpus()))


def _results(db: Where, device: str | None, op: str | None, shipped: bool | None) -> Results:
    if shipped is None:
        shipped = db is None and uses_shipped()
    return Results(db, shipped=shipped, device=device, op=getattr(op, "__name__", op))
