"""A tuning session: one measuring worker and the compiling ones, for any number of runs."""

import math
import pkgutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, Self

from tilefit.db.records import Run, canonical
from tilefit.kernels.core.device import Device

from ..engines.peers import locate_engine
from ..measure.measurer import Measurer
from ..results import Benched, Tuned
from ..settings import Settings
from ..workers.pool import Pool
from ..workers.worker import Task
from ..workloads import Job
from ..workloads.jobs import merged
from .benchmarking import Benchmarking
from .machine import Machine, SizedJob
from .priors import Priors
from .run_log import ResultStore, RunLog
from .schedule import run_all
from .trials import Trials
from .tuning import Tuning


class Session:
    """A context manager. Its runs yield each result once it is committed; finish or close one before the next.

    `timeout` is the seconds that one candidate may run. The session takes over a `pool` that was started earlier.
    """

    def __init__(self, *, timeout: float | None = None, pool: Pool | None = None) -> None:
        self._pool = pool or Pool.for_tuning()
        try:
            self._machine = Machine(self._pool, timeout)
        except BaseException:
            self._pool.close()
            raise
        self._machine.seconds["starting"] = time.monotonic() - self._pool.started
        self._ceilings: dict[frozenset[str], Mapping[str, float]] = {}
        self._fatal_peers: dict[tuple[str, str], str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()
        self._machine.kernels.close()

    @property
    def device(self) -> Device:
        return self._machine.host.device

    @property
    def binaries(self) -> int:
        """How many it has compiled, or found in Triton's cache."""
        return len(self._machine.builds)

    @property
    def seconds(self) -> dict[str, float]:
        """Where the measuring worker's time has gone, largest first."""
        return dict(sorted(self._machine.seconds.items(), key=lambda each: -each[1]))

    def check(self, job: Job) -> None:
        """Raises ValueError if the problem is too large for this machine."""
        self._machine.sized(job)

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
        sized_jobs = [self._machine.sized(job) for job in distinct_races(jobs)]
        priors = Priors(store.catalog(), self.device)
        log = self._new_log(store, "tune", {})
        wanted = []
        for sized in sized_jobs:
            if answer := self._without_measuring(sized.job, settings, priors):
                yield answer
            else:
                wanted.append(sized)
        if settings.budget is not None:
            wanted.sort(key=lambda sized: priors.value(sized.job), reverse=True)

        def start(sized: SizedJob) -> Task[Tuned]:
            return Tuning(Trials(self._machine, sized), settings, priors, log, deadline).run()

        for sized, result in run_all(self._machine, wanted, start, deadline=deadline):
            yield result or Tuned.of(sized.job, self.device.name, status="unfinished")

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
        sized_jobs = [self._machine.sized(job) for job in jobs]
        priors = Priors(store.catalog(), self.device)
        versions = {engine: self._start_engine(engine, location)} if engine and location else {}
        ceilings = self.ceilings({each.cost.unit for each in sized_jobs if each.cost.flops})
        log = self._new_log(store, "bench", ceilings, **versions)
        wanted = []
        for sized in sized_jobs:
            job = sized.job
            if error := self._unsupported(job):
                yield Benched.of(job, self.device.name, run_id=log.run.id, error=error)
            else:
                wanted.append(sized)

        def start(sized: SizedJob) -> Task[Benched]:
            others = (recorded or {}).get(sized.job, {})
            trials = Trials(self._machine, sized, location)
            return Benchmarking(trials, location, priors, others, log, self._fatal_peers).run()

        for _, result in run_all(self._machine, wanted, start, keep_order=True):
            assert result is not None
            yield result

    def ceilings(self, units: Iterable[str] = ("bf16", "fp8", "int8")) -> Mapping[str, float]:
        """The measured limits of memory, of a launch and of `units`. The interpreter has none."""
        needed = frozenset(units)
        for measured, ceilings in self._ceilings.items():
            if needed <= measured:
                return ceilings
        future = self._pool.wait(self._machine.measurer.call(Measurer.ceilings, needed))
        if future.fault:
            warnings.warn(f"tilefit: the hardware's limits could not be measured: {future.fault.reason}", stacklevel=2)
        return self._ceilings.setdefault(needed, future.value or {})

    def _start_engine(self, engine: str, location: str) -> str:
        """Its version."""
        future = self._pool.wait(self._machine.measurer.call(Measurer.start_engine, location))
        if future.fault:
            raise RuntimeError(f"{engine} did not start in the measuring worker: {future.fault.reason}")
        return future.value

    def _new_log(
        self, store: ResultStore, kind: Literal["tune", "bench"], ceilings: Mapping[str, float], **versions: str
    ) -> RunLog:
        versions = {**self._machine.host.versions, **versions}
        run = Run(kind=kind, device=self.device.id, versions=versions, ceilings=ceilings)
        return RunLog(store, run)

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
