"""Jobs, and how an operator's name and loosely written fields become them."""

import contextlib
import itertools
import math
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tilefit.db.records import words
from tilefit.kernels.core.registry import Target
from tilefit.kernels.core.spec import Kernel, Problem

from ..parsing.values import as_list, converted, shown

MAX_PROBLEMS = 10_000
MAX_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Job:
    op: str
    kernel: Kernel
    problem: Problem
    count: float = 1
    """How often it runs: in one forward pass of a model, or in all of a workload. 0 on a model's alternative path."""
    missed: float = 0
    """How many of a recording's launches found no race for this exact problem."""
    count_by_tokens: tuple[tuple[int, float], ...] = field(default=(), compare=False)
    """For a model's problem: the batch sizes whose steps make up `count`, each with its calls."""

    @property
    def batch(self) -> int:
        """The batch size, or 1 for a kernel that has none."""
        return getattr(self.problem, self.kernel.batch) if self.kernel.batch else 1

    @property
    def shape(self) -> Hashable:
        """Equal for problems that differ only in their batch size."""
        return self.kernel, *(value for key, value in self.problem._asdict().items() if key != self.kernel.batch)

    def __str__(self) -> str:
        return f"{self.op} {words(self.problem._asdict())}"


def require_few(problems: int) -> None:
    if problems > MAX_PROBLEMS:
        raise ValueError(
            f"it comes to at least {problems:,} problems, above the limit of {MAX_PROBLEMS:,}; "
            "a tuned batch size also serves those within 2× of it, so list fewer"
        )


def merged(jobs: Iterable[Job], key_of: Callable[[Job], Hashable] = lambda job: (job.kernel, job.problem)) -> list[Job]:
    """One job for each problem, in order of first appearance, with the counts added up."""
    found: dict[Hashable, Job] = {}
    for job in jobs:
        key = key_of(job)
        if old := found.get(key):
            by_tokens = old.count_by_tokens + job.count_by_tokens
            job = replace(old, count=old.count + job.count, missed=old.missed + job.missed, count_by_tokens=by_tokens)
        found[key] = job
    return list(found.values())


def belongs(kernel: Kernel, problem: Problem, target: Target) -> bool:
    return kernel is target.kernel and all(getattr(problem, key) == value for key, value in target.fixed.items())


def crossed(target: Target, fields: Mapping[str, Any], count: float = 1) -> list[Job]:
    """A job for each combination of the fields' values. Keys that are left out take their defaults."""
    kernel = target.kernel
    given = _by_key(target, fields)
    require_few(math.prod(map(len, given.values())))
    axes = {key: list(dict.fromkeys(_checked(target, key, each) for each in given[key])) for key in given}
    axes |= {key: [value] for key, value in target.fixed.items()}
    if missing := [key for key in kernel.problem._fields if key not in {*axes, *kernel.problem._field_defaults}]:
        raise ValueError(f"{target.op} needs {', '.join(missing)}{_example(target)}")

    jobs = []
    for values in itertools.product(*axes.values()):
        job = Job(target.op, kernel, kernel.problem(**dict(zip(axes, values, strict=True))), count)
        try:
            kernel.check_problem(job.problem)
        except ValueError as error:
            raise ValueError(f"{job}: {error}") from None
        jobs.append(job)
    return jobs


def usual(target: Target) -> list[Job]:
    """The operator's problems from real models. One that has none of its own borrows its kernel's sizes."""
    kernel = target.kernel
    problems = [problem for problem in kernel.usual if belongs(kernel, problem, target)]
    if not problems:
        sizes = [key for key in kernel.problem._fields if key not in kernel.problem._field_defaults]
        for problem in kernel.usual:
            with contextlib.suppress(ValueError):
                borrowed = kernel.problem(**{key: getattr(problem, key) for key in sizes} | dict(target.fixed))
                kernel.check_problem(borrowed)
                problems.append(borrowed)
    return [Job(target.op, kernel, problem) for problem in dict.fromkeys(problems)]


def _by_key(target: Target, fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    keys = target.kernel.problem._fields
    spellings = {key.lower(): key for key in keys} | {key: key for key in keys}
    given: dict[str, list[Any]] = {}
    for typed, values in fields.items():
        key = spellings.get(typed) or spellings.get(str(typed).strip().lower())
        if key is None:
            free = ", ".join(key for key in keys if key not in target.fixed)
            raise ValueError(f"{target.op} has no key {shown(typed)}; its keys are {free}")
        if key in given:
            raise ValueError(f"{key} is given twice; list its values once, as in {key}=1,16")
        given[key] = as_list(key, values)
    return given


def _checked(target: Target, key: str, typed: Any) -> Any:
    kernel = target.kernel
    choices = kernel.choices.get(key, ())
    value = converted(key, typed, _kinds(kernel)[key], choices)
    if key in target.fixed and value != target.fixed[key]:
        raise ValueError(f"{target.op} always has {words({key: target.fixed[key]})}, got {shown(typed)}")
    if choices and value not in choices:
        raise ValueError(f"{key} must be one of {', '.join(map(str, choices))}; got {shown(typed)}")
    if type(value) is int and not choices:
        # A default below 1 stands for "none", as a group size of 0 does.
        least = min(1, kernel.problem._field_defaults.get(key, 1)) if key in (kernel.batch, *kernel.sizes) else -1
        if value < least:
            raise ValueError(f"{key} must be at least {least}, got {value}")
        if value > MAX_SIZE:
            raise ValueError(f"{key}={shown(value)} is above the limit of {MAX_SIZE:,}")
    return value


@cache
def _kinds(kernel: Kernel) -> dict[str, type]:
    """Each field's type. Those of a plain `namedtuple` follow from its defaults and choices."""
    samples = {key: values[0] for key, values in kernel.choices.items()} | kernel.problem._field_defaults
    inferred = {key: type(samples.get(key, 0)) for key in kernel.problem._fields}
    hints = typing.get_type_hints(kernel.problem)
    return inferred | {key: hint for key, hint in hints.items() if hint in (int, bool, str)}


def _example(target: Target) -> str:
    for job in usual(target):
        optional = {*target.fixed, *target.kernel.problem._field_defaults}
        needed = {key: value for key, value in job.problem._asdict().items() if key not in optional}
        return f", as in `{target.op} {words(needed)}`"
    return ""
