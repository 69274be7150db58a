"""An operator's memory of the layouts that it has been called with.

Prefill meets thousands of batch sizes, and a full garbage collection visits every object that they leave behind. So
what is kept is, as far as possible, plain tuples of numbers, which the collector does not track.
"""

import collections
import heapq
import itertools
from typing import Any, NamedTuple

import torch

from tilefit.db.forking import fork_safe_lock

from .program import Program
from .spec import Kernel, Problem

_MAX_RECENT, _MAX_OLDER = 2048, 6144

Key = tuple[Any, ...]

_adding = fork_safe_lock()


class Launched(NamedTuple):
    kernel: Kernel
    problem: Problem
    source: str
    """That of the chosen config, or `reference` for CPU tensors."""
    device: torch.device
    op: str

    @property
    def batch(self) -> int:
        return getattr(self.problem, self.kernel.batch) if self.kernel.batch else 0


class Prepared(NamedTuple):
    program: Program
    returned: int | tuple[int | None, ...] | None
    """Positions among the call's tensors and allocations."""
    launched: tuple[Launched, ...]
    pairs: tuple[tuple[Any, ...], ...]
    """The fields of each `aliasing.Pair`."""
    arguments: tuple[tuple[Any, ...], ...]
    """What `described` gave for each."""
    device: torch.device

    @property
    def batch(self) -> int:
        return max((each.batch for each in self.launched), default=0)


def described(argument: Any) -> tuple[Any, ...]:
    """A stand-in's layout, or any other argument by itself."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, tuple(argument.shape), argument.stride(), argument.storage_offset()
    return (argument,)


def rebuilt(description: tuple[Any, ...]) -> Any:
    if len(description) == 1:
        return description[0]
    dtype, shape, strides, offset = description
    empty = torch.empty(0, dtype=dtype, device="meta")
    return empty.set_(empty.untyped_storage(), offset, shape, strides)


class Layouts:
    """Keeps the newest layouts and, of the others, those of the smallest batches, so prefill never evicts decode.

    A call reads `prepared` and notes nothing, so there is no telling which layouts were used last.
    """

    def __init__(self) -> None:
        self.prepared: dict[Key, Prepared] = {}
        self._recent: collections.deque[tuple[int, int, Key]] = collections.deque()
        self._older: list[tuple[int, int, Key]] = []
        self._serials = itertools.count()

    def add(self, key: Key, prepared: Prepared) -> None:
        key = tuple(tuple(each) if type(each) is torch.Size else each for each in key)  # Equal, but not tracked.
        with _adding:
            self.prepared[key] = prepared
            self._recent.append((-prepared.batch, next(self._serials), key))
            if len(self._recent) > _MAX_RECENT:
                heapq.heappush(self._older, self._recent.popleft())
            if len(self._older) > _MAX_OLDER:
                self.prepared.pop(heapq.heappop(self._older)[-1], None)

    def by_priority(self) -> list[tuple[Key, Prepared]]:
        """One for each shape and power of two, since those launch nearly every binary, then the smallest batches.

        Calls under an override, which a key starts with, are left out.
        """
        plain = [(key, prepared) for key, prepared in self.prepared.copy().items() if not key[0]]
        plain.sort(key=lambda item: item[1].batch)
        samples = {tuple(map(_octave, prepared.launched)): (key, prepared) for key, prepared in plain}
        return list(dict([*samples.values(), *plain]).items())


def _octave(launched: Launched) -> tuple[Any, ...]:
    others = (value for name, value in launched.problem._asdict().items() if name != launched.kernel.batch)
    return launched.kernel.name, launched.device, (launched.batch - 1).bit_length(), *others
