"""Keeps several problems in flight, so that one compiles while another is measured."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..workers.worker import Task
from ..workloads import Job
from .machine import Machine, SizedJob

Result = TypeVar("Result")

_MAX_IN_FLIGHT = 8
_LOOK_AHEAD = 128
_MEMORY_SHARE_IN_FLIGHT = 1 / 4
_FAR_APART = 4
_SMALLEST_TILE = 16  # Batches up to this size want much the same config.
_GRACE_SECONDS = 3


def stored_shape(job: Job) -> tuple[Any, ...]:
    """Equal for problems whose races differ only in their batch size."""
    return job.kernel, *(value for key, value in job.kernel.stored(job.problem).items() if key != job.kernel.batch)


def are_neighbours(one: Job, other: Job) -> bool:
    """Whether one's winner would be a good start for the other, which is then worth waiting for."""
    if one.kernel.batch is None or stored_shape(one) != stored_shape(other):
        return False
    small, large = sorted(max(job.batch, _SMALLEST_TILE) for job in (one, other))
    return large < small * _FAR_APART


def run_all(
    machine: Machine,
    jobs: Sequence[SizedJob],
    start: Callable[[SizedJob], Task[Result]],
    *,
    deadline: float = math.inf,
    keep_order: bool = False,
) -> Iterator[tuple[SizedJob, Result | None]]:
    """Yields each problem as it ends, and with None those that the deadline left unfinished."""
    waiting = list(jobs)
    running: dict[Task[Result], SizedJob] = {}

    def next_position() -> int | None:
        if not waiting or time.monotonic() >= deadline:
            return None
        if len(running) >= (1 if machine.host.device.interprets else _MAX_IN_FLIGHT):
            return None
        room = machine.host.memory * _MEMORY_SHARE_IN_FLIGHT - sum(each.memory for each in running.values())
        for position, sized in enumerate(itertools.islice(waiting, _LOOK_AHEAD)):
            if keep_order or not any(are_neighbours(sized.job, each.job) for each in running.values()):
                # Smaller problems do not overtake a large one, or it would wait until the end.
                return position if not running or sized.memory <= room else None
        return None

    try:
        while time.monotonic() < deadline + _GRACE_SECONDS:
            # One at a time, since enumerating a space takes a while and the workers must be fed meanwhile.
            if (position := next_position()) is not None:
                sized = waiting.pop(position)
                running[start(sized)] = sized
            elif not running:
                break
            changed = position is not None
            for task in list(running):
                try:
                    next(task)
                except StopIteration as end:
                    changed = True
                    yield running.pop(task), end.value
            _poll(machine, block=not changed)
    finally:
        if running:
            machine.pool.abandon()
            machine.builds.forget_unfinished()
    for sized in (*running.values(), *waiting):
        yield sized, None


def _poll(machine: Machine, *, block: bool) -> None:
    starved = not machine.measurer.busy and any(each.busy for each in machine.pool.shared)
    began = time.monotonic()
    machine.pool.poll(block=block)
    if starved:
        machine.seconds["waiting for the compiler"] += time.monotonic() - began
