"""The selectors that `tune`, `bench`, `warmup` and `shapes` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilefit.kernels.core.registry import Target, find

from ..parsing.values import as_list, positive
from .files import read_workload
from .jobs import Job, belongs, crossed, merged, require_few, usual
from .models import ForwardPass
from .models.parts import Split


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
    engine: str | None = None,
) -> list[Job]:
    """The distinct problems of an operator, a model or a workload file.

    `fields` maps the operator's keys to a value or a list of values, which are crossed; without any, it has its usual
    problems. Beside a model or a workload, `op` keeps only its own problems. `engine` lists what
    that engine's plugin launches for the model.
    """
    if isinstance(op, str) and "=" in op:
        raise ValueError(f"name the operator before {op}; for a model's batch sizes, use --batch-sizes")
    target = None if op is None else find(op)
    sizes = batch_sizes_of(batch_sizes)
    if model is None and ((tp, ep, dp) != (1, 1, 1) or quant is not None):
        raise ValueError("--tp, --ep, --dp and --quant need a --model")
    if model is None and engine is not None:
        raise ValueError("--engine needs a --model")
    if model is not None and workload is not None:
        raise ValueError("give either --model or --workload, not both")
    if fields and (model is not None or workload is not None):
        raise ValueError("key=value words do not go with --model or --workload, which give the sizes themselves")

    if model is not None:
        return _only(target, ForwardPass(model, Split.of(tp, ep, dp), quant, engine).jobs(sizes), model)
    if workload is not None:
        jobs = _only(target, read_workload(Path(workload).expanduser(), target), workload)
        return _at_batch_sizes(jobs, sizes) if sizes else jobs
    if target is None:
        raise ValueError("name an operator, a --model or a --workload")
    return _of_operator(target, dict(fields or {}), sizes)


def batch_sizes_of(given: Sequence[int] | str | None) -> list[int] | None:
    if given is None:
        return None
    values = as_list("--batch-sizes", given)
    require_few(len(values))
    return list(dict.fromkeys(positive("each of --batch-sizes", each) for each in values))


def _only(target: Target | None, jobs: list[Job], source: str | Path) -> list[Job]:
    if target is None:
        return jobs
    if kept := [job for job in jobs if belongs(job.kernel, job.problem, target)]:
        return kept
    raise ValueError(f"{source} does not run {target.op}; it runs {', '.join(dict.fromkeys(job.op for job in jobs))}")


def _of_operator(target: Target, fields: dict[str, Any], sizes: list[int] | None) -> list[Job]:
    batch = target.kernel.batch
    if sizes and batch is None:
        raise ValueError(f"{target.op} has no batch size, so --batch-sizes does not apply")
    if sizes and batch in fields:
        raise ValueError(f"give either {batch}= or --batch-sizes, not both")
    if not fields and (jobs := usual(target)):
        return _at_batch_sizes(jobs, sizes) if sizes else jobs
    return crossed(target, fields | ({batch: sizes} if batch and sizes else {}))


def _at_batch_sizes(jobs: list[Job], sizes: list[int]) -> list[Job]:
    """The jobs' shapes, at these batch sizes instead of their own."""

    def resized(job: Job, sizes: list[int]) -> list[Job]:
        batches = {job.kernel.batch: sizes} if job.kernel.batch else {}
        return crossed(find(job.op), job.problem._asdict() | batches, job.count)

    shapes = merged(shape for job in jobs for shape in resized(job, sizes[:1]))
    require_few(len(shapes) * len(sizes))
    return [job for shape in shapes for job in resized(shape, sizes)]
