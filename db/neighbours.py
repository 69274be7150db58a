"""The tuned problems of one kernel on one device, arranged to find those nearest to a problem."""

import bisect
import collections
import functools
import itertools
import json
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from . import rows
from .records import Fields, KernelFacts

BATCH_REACH = 2
"""The ratio within which two batch sizes are neighbours."""

_LEAST_PREFILL = 512

_Sizes = tuple[int, ...]
_Shape = tuple[tuple[int, str], ...]
"""Problems that differ only in their batch size: that size and the problem's JSON, in ascending order."""

_batch_of = operator.itemgetter(0)


class _Family:
    """The shapes that agree in every exact field."""

    def __init__(self, shapes: dict[_Sizes, _Shape]) -> None:
        self.shapes = shapes
        self.largest = max(map(_largest, shapes.values()))
        self.by_distance = functools.lru_cache(64)(self._by_distance)
        self._points = [(_logs(sizes), sizes) for sizes in sorted(shapes, reverse=True)]

    def _by_distance(self, wanted: _Sizes) -> tuple[_Shape, ...]:
        """The other shapes, by the log ratios of their sizes. The larger wins a tie."""
        here = _logs(wanted)
        ordered = sorted(self._points, key=lambda point: int(math.dist(point[0], here) * 1e9 + 0.5))
        return tuple(self.shapes[sizes] for _, sizes in ordered if sizes != wanted)


class Neighbourhood:
    def __init__(self, kernel: KernelFacts, problems: Iterable[str]) -> None:
        """`problems` are JSON, as stored. Malformed ones are passed over."""
        self._kernel = kernel
        families: dict[frozenset[Any], dict[_Sizes, _Shape]] = collections.defaultdict(dict)
        for fields, members in _by_shape(kernel, problems).items():
            try:
                exact, sizes = _split(kernel, dict(fields))
            except rows.MALFORMED:
                continue
            families[exact][sizes] = tuple(sorted({*families[exact].get(sizes, ()), *members}))
        self._families = {exact: _Family(shapes) for exact, shapes in families.items()}

    def around(self, problem: Fields) -> Iterator[tuple[bool, list[str]]]:
        """The tuned problems within reach, nearest first: whether each is this very one, and its spellings.

        A problem has a second spelling if it was also stored before one of its fields existed.
        """
        exact, sizes = _split(self._kernel, problem)
        batch = {**self._kernel.defaults, **problem}[self._kernel.batch] if self._kernel.batch else 0
        family = self._families.get(exact)
        if family is None:
            return
        if shape := family.shapes.get(sizes):
            for tuned, spellings in _near(shape, _capped(batch, _largest(shape))):
                yield tuned == batch, spellings
        # Capped by the family's largest, so that shapes which were tuned further up are preferred.
        for shape in family.by_distance(sizes):
            for _, spellings in _near(shape, _capped(batch, family.largest)):
                yield False, spellings


def _by_shape(kernel: KernelFacts, problems: Iterable[str]) -> dict[tuple[Any, ...], list[tuple[int, str]]]:
    """Groups problems by all their fields but the batch size. A first launch waits for this loop, so it does little."""
    grouped = collections.defaultdict(list)
    absent = kernel.defaults.get(kernel.batch) if kernel.batch else 0
    decode = json.JSONDecoder().raw_decode  # Half the time of `json.loads`.
    for problem in problems:
        try:
            fields, _ = decode(problem)
            batch = operator.index(fields.pop(kernel.batch, absent))
            grouped[tuple(fields.items())].append((batch, problem))
        except rows.MALFORMED:
            continue
    return grouped


def _capped(batch: int, largest: int) -> int:
    """The largest tuned batch size stands for those above it, but a decode's never stands for a prefill's."""
    return batch if largest < _LEAST_PREFILL <= batch else min(batch, largest)


def _near(shape: _Shape, batch: int) -> Iterator[tuple[int, list[str]]]:
    """Tuned batch sizes within reach, with their problems. Those at or above come first, since their tiles fit."""
    low = bisect.bisect_left(shape, batch / BATCH_REACH, key=_batch_of)
    middle = bisect.bisect_left(shape, batch, key=_batch_of)
    high = bisect.bisect_right(shape, batch * BATCH_REACH, key=_batch_of)
    for tuned, members in itertools.groupby(shape[middle:high] + shape[low:middle][::-1], _batch_of):
        yield tuned, [problem for _, problem in members]


def _largest(shape: _Shape) -> int:
    return _batch_of(shape[-1])


def _split(kernel: KernelFacts, problem: Fields) -> tuple[frozenset[Any], _Sizes]:
    """Its exact fields and its sizes."""
    fields = {**kernel.defaults, **problem}
    fields.pop(kernel.batch or "", None)
    sizes = tuple(map(operator.index, map(fields.pop, kernel.sizes)))
    return frozenset(fields.items()), sizes


def _logs(sizes: _Sizes) -> tuple[float, ...]:
    return tuple([math.log2(max(size, 1)) for size in sizes])
