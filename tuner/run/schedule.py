"""Keeps several problems in flight, so that one compiles while another is measured."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..workers.worker import Task
from ..workloads import Job
from .station import Demand, Station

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
    station: Station,
    demands: Sequence[Demand],
    start: Callable[[Demand], Task[Result]],
    *,
    deadline: float = math.inf,
    keep_order: bool = False,
) -> Iterator[tuple[Demand, Result | None]]:
    """Yields each problem as it ends, and with None those that the deadline left unfinished."""
    waiting = list(demands)
    flying: dict[Task[Result], Demand] = {}

    def next_position() -> int | None:
        if not waiting or time.monotonic() >= deadline:
            return None
        if len(flying) >= (1 if station.host.device.interprets else _MAX_IN_FLIGHT):
            return None
        room = station.host.memory * _MEMORY_SHARE_IN_FLIGHT - sum(each.memory for each in flying.values())
        for position, demand in enumerate(itertools.islice(waiting, _LOOK_AHEAD)):
            if keep_order or not any(are_neighbours(demand.job, each.job) for each in flying.values()):
                # Smaller problems do not overtake a large one, or it would wait until the end.
                return position if not flying or demand.memory <= room else None
        return None

    try:
        while time.monotonic() < deadline + _GRACE_SECONDS:
            # One at a time, since enumerating a space takes a while and the workers must be fed meanwhile.
            if (position := next_position()) is not None:
                demand = waiting.pop(position)
                flying[start(demand)] = demand
            elif not flying:
                break
            changed = position is not None
            for task in list(flying):
                try:
                    next(task)
                except StopIteration as end:
                    changed = True
                    yield flying.pop(task), end.value
            station.crew.exchange(wait=not changed)
    finally:
        if flying:
            station.abandon()
    for demand in (*flying.values(), *waiting):
        yield demand, None
