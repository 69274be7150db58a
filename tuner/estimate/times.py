"""A call's time on one device: as it was measured, or scaled from the most similar problems that were."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tilefit.db.neighbours import BATCH_REACH
from tilefit.db.preference import holds_under
from tilefit.db.records import SEPARATED, Benchmark, Cost, Fields, Finalist, Race, Run, recency
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Config, Kernel

from ..measure.estimates import rough_us
from ..workloads import Job

Source = Literal["measured", "borrowed", "estimated"]

_NEIGHBOURS = 2
_SIZE_WEIGHT = 0.5  # The sizes also show in a problem's cost, so they count for less than the batch size.


class Stored(NamedTuple):
    record: Race | Benchmark
    run: Run
    shipped: bool


class _Time(NamedTuple):
    config: Fields
    us: float
    stale: bool
    """Taken under another Triton release, or before the kernel's source changed."""
    record: Race | Benchmark
    preference: tuple[Any, ...]
    """The greatest is preferred: fresh, then timed between other kernels, then the newest, then the fastest."""


class _Place(NamedTuple):
    """Where a problem lies among the others."""

    kernel: str
    options: frozenset[tuple[str, Any]]
    sizes: tuple[int, ...]
    batch: int

    @classmethod
    def of(cls, kernel: Kernel, problem: Fields) -> "_Place":
        fields = {**kernel.facts.defaults, **problem}
        batch, sizes = fields.pop(kernel.batch or "", 1), tuple(map(fields.pop, kernel.sizes))
        return cls(kernel.name, frozenset(fields.items()), sizes, batch)

    def point(self, cost: Cost) -> list[float]:
        batch, *sizes = (math.log2(max(each, 1)) for each in (self.batch, *self.sizes))
        return [batch, math.log2(_effort(cost)), *(_SIZE_WEIGHT * size for size in sizes)]


class Times:
    """One device's races and benchmarks."""

    def __init__(self, results: Iterable[Stored]) -> None:
        self._ours: dict[_Place, list[_Time]] = defaultdict(list)
        self._peers: dict[_Place, list[tuple[Benchmark, Run]]] = defaultdict(list)
        for stored in results:
            record = stored.record
            kernel = KERNELS.get(record.kernel)
            if kernel is None or not _has_whole_sizes(kernel, record.problem):
                continue
            place = _Place.of(kernel, record.problem)
            if isinstance(record, Benchmark) and record.role in ("peer", "recorded"):
                self._peers[place].append((record, stored.run))
            elif times := list(_times_in(stored, kernel)):
                self._ours[place] += times
        self._points = {place: place.point(times[0].record.cost) for place, times in self._ours.items()}

    def __bool__(self) -> bool:
        return bool(self._ours)

    def __contains__(self, job: Job) -> bool:
        return _place_of(job) in self._ours

    def of(self, job: Job, config: Config) -> tuple[float, Source]:
        """The µs of one call with this config."""
        place, cost = _place_of(job), job.kernel.cost(job.problem)
        if own := [time for time in self._ours.get(place, ()) if time.config == config]:
            time = max(own, key=lambda time: (_is_for(job, time.record), time.preference))
            return time.us, "borrowed" if time.stale else "measured"

        relatives = [each for each in self._ours if each.kernel == place.kernel]
        family = [each for each in relatives if each.options == place.options]
        reach = range(math.ceil(place.batch / BATCH_REACH), place.batch * BATCH_REACH + 1)
        neighbours = [each for each in family if each.sizes == place.sizes and each.batch in reach]
        us = self._scaled(place.point(cost), cost, config, neighbours or family or relatives or list(self._ours))
        return us, "borrowed" if neighbours and place not in neighbours else "estimated"

    def peer(self, job: Job) -> Benchmark | None:
        """The fastest, each at its latest time. One that was recorded elsewhere counts only in the latest run."""
        found = [(each, run) for each, run in self._peers.get(_place_of(job), ()) if each.us and _is_for(job, each)]
        found.sort(key=lambda pair: recency(pair[1].created))
        latest = {(each.role, each.name): each for each, run in found if each.role == "peer" or run == found[-1][1]}
        return min(latest.values(), key=lambda each: each.us, default=None)

    def _scaled(self, point: list[float], cost: Cost, config: Config, among: Sequence[_Place]) -> float:
        """The problem's effort, times what the nearest of `among` took for theirs."""

        def distance(place: _Place) -> float:
            # Another kernel may have fewer sizes.
            return math.hypot(*(a - b for a, b in zip(point, self._points[place], strict=False)))

        nearest = heapq.nsmallest(_NEIGHBOURS, among, key=distance)
        times = (
            max(self._ours[place], key=lambda time: (time.config.get("variant") == config["variant"], time.preference))
            for place in nearest
        )
        ratios = [math.log(time.us / _effort(time.record.cost)) for time in times]
        weights = [1 / max(distance(place), 1e-6) for place in nearest]
        return _effort(cost) * math.exp(statistics.fmean(ratios, weights))


def _effort(cost: Cost) -> float:
    """Roughly proportional to time. Where memory and arithmetic take about as long, neither hides the other."""
    launch = rough_us(Cost(0))
    return launch + math.hypot(rough_us(Cost(cost.bytes)) - launch, rough_us(cost._replace(bytes=0)) - launch)


def _place_of(job: Job) -> _Place:
    return _Place.of(job.kernel, job.kernel.stored(job.problem))


def _has_whole_sizes(kernel: Kernel, problem: Fields) -> bool:
    fields = {**kernel.facts.defaults, **problem}
    return all(isinstance(fields.get(key), int) for key in (kernel.batch, *kernel.sizes) if key)


def _times_in(stored: Stored, kernel: Kernel) -> Iterator[_Time]:
    record, run, shipped = stored
    if isinstance(record, Race):
        finalists, triton, created = record.finalists, record.triton, record.created
    else:
        # A benchmark does not say which source it timed, so it is taken to be the present one.
        config = record.config or {}
        present = kernel.facts.fingerprints.get(config.get("variant", ""), "")
        finalists = (Finalist(config, record.us, record.spread, present),)
        triton, created = run.versions.get("triton", ""), run.created
    holds = holds_under(triton, kernel.facts.triton, shipped=shipped)
    absent = {variant.name: variant.absent_knobs for variant in kernel.variants}
    for config, us, _, fingerprint in finalists:
        variant = config.get("variant", "")
        stale = not holds or fingerprint != kernel.facts.fingerprints.get(variant)
        if us:
            preference = not stale, run.timing == SEPARATED, recency(created), -us
            yield _Time({**absent.get(variant, {}), **config}, us, stale, record, preference)


def _is_for(job: Job, record: Race | Benchmark) -> bool:
    """Problems that share their races may differ in what is not stored, which a benchmark's operator and cost tell."""
    if isinstance(record, Race):
        return True
    fixed = job.kernel.operators.get(record.op, {})
    return fixed.items() <= job.problem._asdict().items() and record.cost == job.kernel.cost(job.problem)
