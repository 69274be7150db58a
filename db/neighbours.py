"""The tuned problems of one kernel on one device, arranged to find those nearest to a problem."""

import bisect
import collections
import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

from . import rows
from .records import Fields, KernelFacts, canonical

_BATCH_REACH = 2

_Sizes = tuple[int, ...]


class _Shape:
    """Problems that differ only in their batch size."""

    def __init__(self, kernel: KernelFacts) -> None:
        self._kernel = kernel
        self.problems: list[str] = []

    @functools.cached_property
    def by_batch(self) -> dict[int, set[str]]:
        """A problem has a second spelling if it was also stored before one of its fields existed."""
        grouped = collections.defaultdict(set)
        for problem in self.problems:
            with contextlib.suppress(*rows.MALFORMED):
                grouped[_split(self._kernel, rows.fields_from(problem))[2]].add(problem)
        return dict(grouped)

    @functools.cached_property
    def batches(self) -> list[int]:
        return sorted(self.by_batch)

    @property
    def largest(self) -> int:
        return max(self.batches[-1:], default=0)

    def near(self, batch: int) -> list[int]:
        """Tuned batch sizes within reach. Those at or above come first, since their tiles fit."""
        low = bisect.bisect_left(self.batches, batch / _BATCH_REACH)
        middle = bisect.bisect_left(self.batches, batch)
        high = bisect.bisect_right(self.batches, batch * _BATCH_REACH)
        return self.batches[middle:high] + self.batches[low:middle][::-1]


class _Family:
    """The shapes that agree in every exact field."""

    def __init__(self, kernel: KernelFacts) -> None:
        self.shapes: dict[_Sizes, _Shape] = collections.defaultdict(lambda: _Shape(kernel))
        self.by_distance = functools.lru_cache(64)(self._by_distance)

    def capped(self, batch: int) -> int:
        """The batch size, or the largest tuned of any shape if that is smaller."""
        is_reached = any(shape.largest >= batch for shape in self.shapes.values())
        return batch if is_reached else max(shape.largest for shape in self.shapes.values())

    @functools.cached_property
    def _points(self) -> list[tuple[tuple[float, ...], _Sizes]]:
        return [(_logs(sizes), sizes) for sizes in sorted(self.shapes, reverse=True)]

    def _by_distance(self, wanted: _Sizes) -> list[_Shape]:
        """The other shapes, by the log ratios of their sizes. The larger wins a tie."""
        here = _logs(wanted)
        ordered = sorted(self._points, key=lambda point: int(math.dist(point[0], here) * 1e9 + 0.5))
        return [self.shapes[sizes] for _, sizes in ordered if sizes != wanted]


class Neighbourhood:
    def __init__(self, kernel: KernelFacts, problems: str) -> None:
        """`problems` has the canonical JSON of one on each line."""
        self._kernel = kernel
        self._families: dict[frozenset[Any], _Family] = collections.defaultdict(lambda: _Family(kernel))
        # With the batch sizes blanked in the text, each shape's JSON is parsed only once.
        field = f"{canonical(kernel.batch)}:"
        shapes = re.sub(re.escape(field) + r"\d+", field.replace("\\", "\\\\") + "0", problems)
        grouped = collections.defaultdict(list)
        for shape, problem in zip(shapes.split("\n"), problems.split("\n"), strict=True):
            grouped[shape].append(problem)
        for shape, members in grouped.items():
            try:
                exact, sizes, _ = _split(kernel, rows.fields_from(shape))
            except rows.MALFORMED:
                continue
            self._families[exact].shapes[sizes].problems += members

    def around(self, problem: Fields) -> Iterator[tuple[bool, set[str]]]:
        """The tuned problems within reach, nearest first: whether each is this very one, and its spellings."""
        exact, sizes, batch = _split(self._kernel, problem)
        family = self._families.get(exact)
        if family is None:
            return
        if shape := family.shapes.get(sizes):
            for tuned in shape.near(min(batch, shape.largest)):
                yield tuned == batch, shape.by_batch[tuned]
        # Not each shape's own largest, or one that was tuned for decoding alone would answer for a prefill.
        capped = family.capped(batch)
        for shape in family.by_distance(sizes):
            for tuned in shape.near(capped):
                yield False, shape.by_batch[tuned]


def _split(kernel: KernelFacts, problem: Fields) -> tuple[frozenset[Any], _Sizes, int]:
    """Its exact fields, sizes and batch size."""
    fields = {**kernel.defaults, **problem}
    batch = operator.index(fields.pop(kernel.batch)) if kernel.batch else 0
    sizes = tuple(map(operator.index, map(fields.pop, kernel.sizes)))
    return frozenset(fields.items()), sizes, batch


def _logs(sizes: _Sizes) -> tuple[float, ...]:
    return tuple([math.log2(max(size, 1)) for size in sizes])
