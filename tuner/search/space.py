"""The geometry of a list of configs. It reads knob values only, never their names."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from tilefit.db.records import Fields

Indices = Sequence[int] | np.ndarray
"""Positions in a space's list of configs."""

_ABSENT = object()


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Knob:
    """The values that one knob takes. Numbers lie on a line, a step apart; any other value is a step from the rest."""

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        distinct = dict.fromkeys(values)
        numbers = sorted(filter(is_number, distinct))
        self.name = name
        self.numbers = numbers
        self.levels = {value: level for level, value in enumerate(dict.fromkeys([*numbers, *distinct]))}
        self.ordered = len(numbers) == len(distinct)

    def steps(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """How far apart two arrays of levels are."""
        gaps = np.abs(these - those)
        if self.ordered:
            return gaps
        count = len(self.numbers)
        return np.where((these < count) & (those < count), gaps, np.minimum(gaps, 1))

    def level(self, value: Any) -> int:
        """The level of a value or, for one that the knob never takes, of the closest number. -1 if there is none."""
        if value in self.levels:
            return self.levels[value]
        if is_number(value) and self.numbers:
            return self.levels[min(self.numbers, key=lambda number: abs(math.asinh(number) - math.asinh(value)))]
        return -1


class Space:
    """Distinct configs as rows of levels, with a column for each knob that varies."""

    def __init__(self, configs: Sequence[Fields]) -> None:
        self.configs = list({frozenset(config.items()): config for config in configs}.values())
        self.knobs: list[Knob] = []
        columns = []
        for name in dict.fromkeys(name for config in self.configs for name in config):
            values = [config.get(name, _ABSENT) for config in self.configs]
            knob = Knob(name, values)
            if len(knob.levels) > 1:
                self.knobs.append(knob)
                columns.append([knob.levels[value] for value in values])
        self.levels = np.array(columns, dtype=np.int32).reshape(len(columns), len(self.configs))
        """[knob, config]"""

    def __len__(self) -> int:
        return len(self.configs)

    def steps(self, these: Indices, those: Indices) -> np.ndarray:
        """[one of these, knob, one of those]: how far apart configs are."""
        return self._steps(self.levels[:, these], self.levels[:, those])

    def distances(self, point: Sequence[int]) -> np.ndarray:
        """How many steps every config is from a point, which is given as a level for each knob."""
        return self._steps(np.array(point)[:, None], self.levels)[0].sum(axis=0)

    def nearest(self, config: Fields) -> int:
        """The config itself if it is in the space, or else the one most like it."""
        return int(self.distances([knob.level(config.get(knob.name, _ABSENT)) for knob in self.knobs]).argmin())

    def _steps(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        steps = np.empty((these.shape[1], len(self.knobs), those.shape[1]), dtype=np.float32)
        for row, knob in enumerate(self.knobs):
            steps[:, row] = knob.steps(these[row, :, None], those[row])
        return steps
