"""A tuning session: one measuring worker and one compile pool, for any number of runs."""

import math
import pkgutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, Self

from tilefit.db.records import Run, canonical
from tilefit.kernels.core.device import Device

from ..engines.peers import locate_engine
from ..results import Benched, Tuned
from ..settings import Settings
from ..workers.crew import Crew
from ..workers.worker import Task
from ..workloads import Job
from ..workloads.jobs import merged
from .benchmarking import Benchmarking
from .ledger import Ledger, ResultStore
from .priors import Priors
from .schedule import run_all
from .station import Berth, Demand, Station
from .tuning import Tuning


class Session:
    """A context manager. Its runs yield each result once it is committed; finish or close one before the next.

    `timeout` is the seconds that one candidate may run. The session takes over a `crew` that was started earlier.
    """

    def __init__(self, *, timeout: float | None = None, crew: Crew | None = None) -> None:
        self._crew = crew or Crew()
        try:
            self._station = Station(self._crew, timeout)
        except BaseException:
            self._crew.close()
            raise
        self._startup_seconds = time.monotonic() - self._crew.started
        self._ceilings: dict[frozenset[str], Mapping[str, float]] = {}
        self._fatal_peers: dict[tuple[str, str], str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._crew.close()
        self._station.parcels.close()

    @property
    def device(self) -> Device:
        return self._station.host.device

    @property
    def binaries(self) -> int:
        """How many it has compiled, or found in Triton's cache."""
        return len(self._station.builds)

    @property
    def seconds(self) -> dict[str, float]:
        """Where the measuring worker's time has gone, largest first."""
        idle = {"starting": self._startup_seconds, "waiting for the compiler": self._crew.starved_seconds}
        return dict(sorted((self._station.seconds | idle).items(), key=lambda each: -each[1]))

    def check(self, job: Job) -> None:
        """Raises ValueError if the problem is too large for this machine."""
        self._station.demand(job)

    def check_engine(self, engine: str) -> str:
        """Raises ValueError if the engine's kernels cannot be timed here. Returns where its `Engine` is."""
        location = locate_engine(engine)
        if self.device.interprets and pkgutil.resolve_name(location).needs_gpu:
            raise ValueError(f"timing the kernels of {engine} needs an NVIDIA GPU, and none is in use here")
        return location

    def tune(self, jobs: Iterable[Job], store: ResultStore, settings: Settings | None = None) -> Iterator[Tuned]:
        """Refuses an absurd job before it starts any. Jobs that share a stored problem give one result."""
        settings = settings or Settings()
        deadline = time.monotonic() + (math.inf if settings.budget is None else settings.budget)
        demands = [self._station.demand(job) for job in distinct_races(jobs)]
        priors = Priors(store.catalog(), self.device)
        ledger = self._ledger(store, "tune", {})
        wanted = []
        for demand in demands:
            if answer := self._without_measuring(demand.job, settings, priors):
                yield answer
            else:
                wanted.append(demand)
        if settings.budget is not None:
            wanted.sort(key=lambda demand: priors.value(demand.job), reverse=True)

        def start(demand: Demand) -> Task[Tuned]:
            return Tuning(Berth(self._station, demand), settings, priors, ledger, deadline).run()

        for demand, result in run_all(self._station, wanted, start, deadline=deadline):
            yield result or Tuned.of(demand.job, self.device.name, status="unfinished")

    def bench(
        self,
        jobs: Iterable[Job],
        store: ResultStore,
        recorded: Mapping[Job, Mapping[str, float]] | None = None,
        *,
        engine: str | None = None,
    ) -> Iterator[Benched]:
        """`recorded` gives the µs that peers took on another occasion, by job and name, to store with the run.

        The kernels of `engine` race as well, and a job for which one is timed drops its recorded times.
        """
        location = None if engine is None else self.check_engine(engine)
        demands = [self._station.demand(job) for job in jobs]
        priors = Priors(store.catalog(), self.device)
        versions = {engine: self._start_engine(engine, location)} if engine and location else {}
        ceilings = self.ceilings({each.cost.unit for each in demands if each.cost.flops})
        ledger = self._ledger(store, "bench", ceilings, **versions)
        wanted = []
        for demand in demands:
            job = demand.job
            if error := self._unsupported(job):
                yield Benched.of(job, self.device.name, run_id=ledger.run.id, error=error)
            else:
                wanted.append(demand)

        def start(demand: Demand) -> Task[Benched]:
            others = (recorded or {}).get(demand.job, {})
            berth = Berth(self._station, demand, location)
            return Benchmarking(berth, priors, others, ledger, self._fatal_peers).run()

        for _, result in run_all(self._station, wanted, start, keep_order=True):
            assert result is not None
            yield result

    def ceilings(self, units: Iterable[str] = ("bf16", "fp8", "int8")) -> Mapping[str, float]:
        """The measured limits of memory, of a launch and of `units`. The interpreter has none."""
        needed = frozenset(units)
        for measured, ceilings in self._ceilings.items():
            if needed <= measured:
                return ceilings
        ticket = self._crew.finish(self._crew.measurer.ask("ceilings", needed).settled())
        if ticket.fault:
            warnings.warn(f"tilefit: the hardware's limits could not be measured: {ticket.fault.reason}", stacklevel=2)
        return self._ceilings.setdefault(needed, ticket.value or {})

    def _start_engine(self, engine: str, location: str) -> str:
        """Its version."""
        ticket = self._crew.finish(self._crew.measurer.ask("start_engine", location).settled())
        if ticket.fault:
            raise RuntimeError(f"{engine} did not start in the measuring worker: {ticket.fault.reason}")
        return ticket.value

    def _ledger(
        self, store: ResultStore, kind: Literal["tune", "bench"], ceilings: Mapping[str, float], **versions: str
    ) -> Ledger:
        versions = {**self._station.host.versions, **versions}
        run = Run(kind=kind, device=self.device.id, versions=versions, ceilings=ceilings)
        return Ledger(store, run)

    def _unsupported(self, job: Job) -> str | None:
        try:
            job.kernel.require_support(job.problem, self.device)
        except NotImplementedError as error:
            return str(error)
        return None

    def _without_measuring(self, job: Job, settings: Settings, priors: Priors) -> Tuned | None:
        if error := self._unsupported(job):
            return Tuned.of(job, self.device.name, status="failed", error=error)
        own = priors.own(job)
        if settings.force or own is None or own.stale or own.source != "user":
            return None
        winner = own.race.finalists[0]
        if config := job.kernel.validated(job.problem, winner.config, self.device):
            times = {"us": winner.us, "heuristic_us": own.race.heuristic_us}
            return Tuned.of(job, self.device.name, status="skipped", config=config, **times)
        return None


def race_key(job: Job) -> tuple[str, str]:
    """Equal for jobs that differ only in what is not stored."""
    return job.kernel.name, canonical(job.kernel.stored(job.problem))


def distinct_races(jobs: Iterable[Job]) -> list[Job]:
    """One job for each stored problem, with the counts added up."""
    return merged(jobs, race_key)
