"""What is known about a problem before it is measured."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tilefit.db.lookup import Catalog
from tilefit.db.preference import Match
from tilefit.db.records import Race
from tilefit.kernels.core.choice import Choice, ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.spec import Config

from ..measure.estimates import rough_us
from ..workloads import Job

_NEIGHBOURS = 3
# The share of a launch's time that tuning tends to save, by where its config comes from now.
_LIKELY_GAIN = {"heuristic": 0.2, "nearest": 0.05, "stale": 0.03, "shipped": 0.01, "user": 0.01}


class Priors:
    """The stored races, and those that this run has added."""

    def __init__(self, catalog: Catalog, device: Device) -> None:
        self._catalog = catalog
        self._device = device
        self._added: dict[tuple[Any, ...], list[Race]] = defaultdict(list)

    def add(self, job: Job, race: Race) -> None:
        self._added[_family(job)].append(race)

    def own(self, job: Job) -> Match | None:
        """The preferred race of this very problem."""
        match = next(iter(self._stored(job, 1)), None)
        return match if match and match.source != "nearest" else None

    def choices(self, job: Job) -> list[Choice]:
        """What a launch tries, in order."""
        return [each for each in ranked(job.kernel, job.problem, self._device, self._catalog) if not each.locked]

    def starts(self, job: Job) -> list[Config]:
        """The nearest problems' winners, the heuristics, and the nearest problem's other finalists."""
        sizes = _log_sizes(job, job.problem._asdict())
        races = [*self._added[_family(job)], *(match.race for match in self._stored(job, _NEIGHBOURS))]
        races.sort(key=lambda race: math.dist(sizes, _log_sizes(job, race.problem)))
        winners = [race.finalists[0].config for race in races[:_NEIGHBOURS]]
        others = [finalist.config for race in races[:1] for finalist in race.finalists[1:]]
        heuristics = job.kernel.heuristics(job.problem, self._device)
        return [dict(config) for config in (*winners[:1], *heuristics, *winners[1:], *others)]

    def value(self, job: Job) -> float:
        """Count × time × likely gain."""
        match = next(iter(self._stored(job, 1)), None)
        source: str = "heuristic" if match is None else match.source
        if match and match.stale and source != "nearest":
            source = "stale"
        return job.count * rough_us(job.kernel.cost(job.problem)) * _LIKELY_GAIN[source]

    def _stored(self, job: Job, count: int) -> list[Match]:
        matches = self._catalog.matches(job.kernel.facts, job.kernel.stored(job.problem), self._device.id)
        return list(itertools.islice(matches, count))


def _family(job: Job) -> tuple[Any, ...]:
    """Equal for problems that differ only in their sizes."""
    kernel = job.kernel
    exact = (value for key, value in kernel.stored(job.problem).items() if key not in (kernel.batch, *kernel.sizes))
    return kernel, *exact


def _log_sizes(job: Job, problem: Mapping[str, Any]) -> list[float]:
    fields = {**job.kernel.facts.defaults, **problem}
    return [math.log2(max(fields[key], 1)) for key in (job.kernel.batch, *job.kernel.sizes) if key]
