"""The selectors that `tune`, `bench`, `warmup` and `shapes` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilefit.kernels.core.registry import Target, find
from tilefit.tuner.workloads.jobs import Job, crossed, merged, require_few, usual
from tilefit.tuner.workloads.values import as_list, positive


def select(
    op: str | None = None,
    fields: Mapping[str, Any] | None = None,
    *,
    model: str | Path | None = None,
    tp: int = 1,
    ep: int = 1,
    dp: int = 1,
    batch_sizes: Sequence[int] | str | None = None,
    quant: str | None = None,
    workload: str | Path | None = None,
) -> list[Job]:
    """The distinct problems of an operator. `fields` maps keys to a value or a list of values, which are crossed."""
    if model is not None or workload is not None:
        raise ValueError("models and workloads cannot be read yet")
    if op is None:
        raise ValueError("name an operator, a --model or a --workload")
    return _of_operator(find(getattr(op, "__name__", op)), dict(fields or {}), _batch_sizes(batch_sizes))


def _batch_sizes(given: Sequence[int] | str | None) -> list[int] | None:
    if given is None:
        return None
    values = as_list("--batch-sizes", given)
    require_few(len(values))
    return list(dict.fromkeys(positive("each of --batch-sizes", each) for each in values))


def _of_operator(target: Target, fields: dict[str, Any], batch_sizes: list[int] | None) -> list[Job]:
    batch = target.kernel.batch
    if batch_sizes and batch is None:
        raise ValueError(f"{target.op} has no batch size, so --batch-sizes does not apply")
    batches = {batch: batch_sizes} if batch and batch_sizes else {}
    if batches.keys() & fields.keys():
        raise ValueError(f"give either {batch}= or --batch-sizes, not both")
    if fields or not usual(target):
        return crossed(target, fields | batches)
    if not batches:
        return usual(target)
    shapes = merged(crossed(target, job.problem._asdict() | dict.fromkeys(batches, 1))[0] for job in usual(target))
    require_few(len(shapes) * len(batch_sizes or ()))
    return [job for shape in shapes for job in crossed(target, shape.problem._asdict() | batches)]
