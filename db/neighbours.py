"""One kernel's races on one device, arranged to find a problem and those nearest to it."""

import bisect
import collections
import functools
import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from tilefit.db import rows
from tilefit.db.preference import Match, is_stale, preference
from tilefit.db.records import DeviceId, Fields, KernelFacts
from tilefit.db.snapshot import race_on

Origin = Literal["user", "shipped"]

_BATCH_REACH = 2

_Sizes = tuple[int, ...]
_Entry = tuple[int, Origin, str]
"""A race's batch size, origin and line."""


class _Shape:
    """The races of problems that differ only in their batch size."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    @functools.cached_property
    def by_batch(self) -> dict[int, list[_Entry]]:
        grouped = collections.defaultdict(list)
        for entry in self.entries:
            grouped[entry[0]].append(entry)
        return dict(grouped)

    @functools.cached_property
    def batches(self) -> list[int]:
        return sorted({entry[0] for entry in self.entries})

    def near(self, batch: int) -> list[int]:
        """Tuned batch sizes within reach. Those at or above come first, since their tiles fit."""
        low = bisect.bisect_left(self.batches, batch / _BATCH_REACH)
        middle = bisect.bisect_left(self.batches, batch)
        high = bisect.bisect_right(self.batches, batch * _BATCH_REACH)
        return self.batches[middle:high] + self.batches[low:middle][::-1]


class _Family:
    """The shapes that agree in every exact field."""

    def __init__(self) -> None:
        self.shapes: dict[_Sizes, _Shape] = collections.defaultdict(_Shape)
        self.by_distance = functools.lru_cache(64)(self._by_distance)

    @functools.cached_property
    def largest_batch(self) -> int:
        return max(entry[0] for shape in self.shapes.values() for entry in shape.entries)

    @functools.cached_property
    def _points(self) -> list[tuple[tuple[float, ...], _Sizes]]:
        return [(_logs(sizes), sizes) for sizes in sorted(self.shapes, reverse=True)]

    def _by_distance(self, wanted: _Sizes) -> list[_Shape]:
        """The other shapes, by the log ratios of their sizes. The larger wins a tie."""
        here = _logs(wanted)
        ordered = sorted(self._points, key=lambda point: round(math.dist(point[0], here), 9))
        return [self.shapes[sizes] for _, sizes in ordered if sizes != wanted]


class Neighbourhood:
    def __init__(self, kernel: KernelFacts, device: DeviceId, texts: Mapping[Origin, str]) -> None:
        self._kernel = kernel
        self._device = device
        self._families: dict[frozenset[tuple[str, Any]], _Family] = collections.defaultdict(_Family)
        for problem, entries in self._by_shape(texts).items():
            try:
                exact, sizes, _ = self._split(rows.fields_from(problem))
            except rows.MALFORMED:
                continue
            self._families[exact].shapes[sizes].entries += entries

    def exact(self, kernel: KernelFacts, problem: Fields) -> list[Match]:
        """Every race for this very problem, preferred first."""
        exact, sizes, batch = self._split(problem)
        shape = self._families[exact].shapes.get(sizes) if exact in self._families else None
        return self._ranked(kernel, shape, batch) if shape else []

    def nearest(self, kernel: KernelFacts, problem: Fields) -> Iterator[Match]:
        """The preferred race of each other problem within reach, nearest first."""
        exact, sizes, batch = self._split(problem)
        family = self._families.get(exact)
        if family is None:
            return
        if shape := family.shapes.get(sizes):
            for tuned in shape.near(min(batch, shape.batches[-1])):
                if tuned != batch:
                    yield from self._ranked(kernel, shape, tuned)[:1]
        # Against all shapes' largest, or a shape that was tuned for decoding alone would answer for a prefill.
        capped = min(batch, family.largest_batch)
        for shape in family.by_distance(sizes):
            for tuned in shape.near(capped):
                yield from self._ranked(kernel, shape, tuned)[:1]

    def _by_shape(self, texts: Mapping[Origin, str]) -> dict[str, list[_Entry]]:
        """Cuts the batch size out of each problem's text, so that a shape's JSON is parsed only once."""
        name = self._kernel.batch
        field = f"{rows.to_json(name)}:"
        split = re.compile(re.escape(field) + r"(\d{1,18})(?=[,}])").split
        grouped: dict[str, list[_Entry]] = collections.defaultdict(list)
        for origin, text in texts.items():
            for line in text.split("\n"):
                problem = line[: line.find("\t")]
                parts = split(problem, 1)
                if len(parts) == 3:
                    grouped[f"{parts[0]}{field}0{parts[2]}"].append((int(parts[1]), origin, line))
                elif name is None:
                    grouped[problem].append((0, origin, line))
                elif field not in problem and name in self._kernel.defaults:
                    grouped[problem].append((self._kernel.defaults[name], origin, line))
        return grouped

    def _split(self, problem: Fields) -> tuple[frozenset[tuple[str, Any]], _Sizes, int]:
        fields = {**self._kernel.defaults, **problem}
        batch = fields.pop(self._kernel.batch) if self._kernel.batch else 0
        sizes = tuple(map(operator.index, map(fields.pop, self._kernel.sizes)))
        return frozenset(fields.items()), sizes, batch

    def _ranked(self, kernel: KernelFacts, shape: _Shape, batch: int) -> list[Match]:
        matches = {}
        for _, origin, line in shape.by_batch.get(batch, ()):
            race = race_on(line, kernel.name, self._device)
            if race and (origin == "user" or race.id not in matches):
                matches[race.id] = Match(race, origin, is_stale(race, kernel))
        return sorted(matches.values(), key=preference, reverse=True)


def _logs(sizes: _Sizes) -> tuple[float, ...]:
    return tuple([math.log2(max(size, 1)) for size in sizes])
