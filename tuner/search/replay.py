"""The real search, run against recorded timings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilefit.db.records import Fields

from .recording import Frozen, Timings
from .space import is_number
from .study import Search

_BATCH = 8
"""How many configs the live tuner asks for at once, to compile them side by side."""
_MAX_NEIGHBOURS = 32
_UNLIKE = math.log(4)
"""A field that differs, and is not a size, sets two problems as far apart as a size does that differs fourfold."""


class Replayed(NamedTuple):
    """One problem's outcome. What depends on a working config is None if the search found none."""

    problem: dict[str, Any]
    regret: float | None
    """The best time found, over the optimum."""
    measured: int
    configs: int
    config: dict[str, Any] | None
    us: float | None
    optimum_us: float | None


def replay(recording: Mapping[Frozen, Timings], *, trials: int, sampler: str, seed: int) -> Iterator[Replayed]:
    """Searches each problem in turn, starting from what was found for the nearest of the earlier ones."""
    winners: list[tuple[Fields, Fields]] = []
    for key, timings in recording.items():
        problem = dict(key)
        nearest = sorted(winners, key=lambda earlier: _distance(problem, earlier[0]))
        starts = [config for _, config in nearest[:_MAX_NEIGHBOURS]]
        search = Search(list(map(dict, timings)), trials=trials, starts=starts, sampler=sampler, seed=seed)
        found: list[tuple[float, dict[str, Any]]] = []
        while not search.done:
            for config in search.ask(_BATCH):
                us = timings[tuple(config.items())]
                search.tell(config, us)
                if us is not None:
                    found.append((us, config))
        optimum = min(filter(None, timings.values()), default=None)
        if found and optimum:
            us, config = min(found, key=lambda each: each[0])
            winners.insert(0, (problem, config))
            yield Replayed(problem, us / optimum, search.trials, len(timings), config, us, optimum)
        else:
            yield Replayed(problem, None, search.trials, len(timings), None, None, optimum)


def _distance(one: Fields, other: Fields) -> float:
    pairs = ((one.get(key), other.get(key)) for key in {**one, **other})
    return sum(
        abs(math.asinh(a) - math.asinh(b)) if is_number(a) and is_number(b) else _UNLIKE * (a != b) for a, b in pairs
    )
