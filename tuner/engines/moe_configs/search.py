"""Puts an engine's layer to the tuner: as a kernel whose heuristics are the engine's own configs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tilefit.db.lookup import Catalog
from tilefit.db.records import Run, Trial, canonical
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.spec import Config, Kernel, Variant

from ...candidates.base import Candidate
from ...measure.measurer import RaceTimes
from ...results import Tuned
from ...run.finals import distinct
from ...run.machine import Machine, SizedJob
from ...run.priors import Priors
from ...run.run_log import RunLog
from ...run.schedule import run_all
from ...run.trials import Trials
from ...run.tuning import Tuning
from ...settings import Settings
from ...workers.compiler import Build
from ...workers.handler import Fault
from ...workers.worker import Future, Task
from ...workloads import Job
from . import layer
from .candidates import EngineConfig, EngineLaunch
from .layer import Problem
from .measurer import EngineMeasurer


class Contest(NamedTuple):
    """What is tried for one batch size."""

    seeded: Sequence[Config]
    """Those that are in the final race if they pass. The first keeps a tie."""
    space: Sequence[Config]


class Outcome(NamedTuple):
    tuned: Tuned
    times: Mapping[str, float]
    """The µs of each config in the final race, by its canonical spelling."""
    failed: Sequence[Trial]

    def us_of(self, config: Config) -> float | None:
        return self.times.get(canonical(config))


@dataclass(frozen=True, kw_only=True, eq=False)
class _EngineLayer(Kernel):
    contests: Mapping[int, Contest]

    def heuristics(self, problem: Problem, device: Device) -> list[Config]:
        return distinct(self.contests[problem.m].seeded)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return [*self.contests[problem.m].seeded, *self.contests[problem.m].space]


def kernel_of(contests: Mapping[int, Contest]) -> Kernel:
    return _EngineLayer(
        name="the MoE kernel",
        summary="An engine's Triton MoE layer",
        operators={},
        problem=Problem,
        batch="m",
        sizes=(),
        min_arch=lambda problem: 89 if problem.is_fp8 else 80,
        # The engine launches its configs, so there is nothing to plan.
        variants=(Variant(name="engine", knobs={}, plan=lambda *_: None, heuristic=lambda *_: None, sources=()),),
        make_args=layer.make_args,
        reference=layer.reference,
        outputs=layer.outputs,
        cost=layer.cost,
        contests=contests,
    )


class _CapturedBuild(Build):
    """A build that starts once the measuring worker has said what to compile."""

    def __init__(self, capture: Future[list[EngineLaunch]], start: Callable[[list[EngineLaunch]], Build]) -> None:
        self._capture = capture
        self._start = start

    @cached_property
    def _build(self) -> Build:
        return Build([], self._capture.fault) if self._capture.fault else self._start(self._capture.value)

    @property
    def done(self) -> bool:
        return self._capture.done and self._build.done

    @property
    def fault(self) -> Fault | None:
        return self._build.fault


class _EngineTrials(Trials):
    def __init__(self, machine: Machine, sized: SizedJob, engine: str, kernels: bytes) -> None:
        super().__init__(machine, sized)
        self._engine = engine
        self._kernels = kernels
        self.final_times: dict[str, float] = {}

    def candidate(self, config: Config) -> EngineConfig:
        return EngineConfig(self._engine, config)

    def build(self, config: Config) -> Build:
        candidate = self.candidate(config)
        return _CapturedBuild(
            self._measurer.call(EngineMeasurer.capture, self._ref, candidate),
            lambda launches: self._compile(replace(candidate, launches=tuple(launches), kernels=self._kernels)),
        )

    def race(
        self, configs: Sequence[Config], peers: Mapping[str, Candidate], *, one_by_one: bool = False
    ) -> Task[RaceTimes | Fault]:
        times = yield from super().race(configs, peers, one_by_one=one_by_one)
        if isinstance(times, RaceTimes):
            self.final_times = {
                canonical(config): us for config, (us, _) in zip(configs, times.candidates, strict=True)
            }
        return times


class _NoStore:
    """The engine's files hold the results. No launch of ours could use them."""

    def catalog(self) -> Catalog:
        return Catalog.of([], shipped=False)

    def add(self, records: Iterable[object]) -> None:
        pass


def search(
    machine: Machine, engine: str, kernels: bytes, problem: Problem, contests: Mapping[int, Contest], settings: Settings
) -> Iterator[tuple[int, Outcome]]:
    """Yields each batch size as it ends. `kernels` is the engine's jitted functions, pickled."""
    kernel, device, store = kernel_of(contests), machine.host.device, _NoStore()
    kernel.require_support(problem, device)
    # Many sizes at once keep the compilers busy. Every other one goes first, and the rest start from their winners.
    sizes = sorted(contests)
    jobs = [machine.sized(Job("MoE", kernel, problem._replace(m=size))) for size in (*sizes[::2], *sizes[1::2])]
    priors = Priors(store.catalog(), device)
    log = RunLog(store, Run(kind="tune", device=device.id, versions=machine.host.versions, ceilings={}))

    def tune(sized: SizedJob) -> Task[Outcome]:
        trials = _EngineTrials(machine, sized, engine, kernels)
        tuned = yield from Tuning(trials, settings, priors, log, math.inf).run()
        return Outcome(tuned, trials.final_times, [trial for trial in trials.ended if not trial.us])

    for sized, outcome in run_all(machine, jobs, tune, keep_order=True):
        assert outcome is not None
        yield sized.job.batch, outcome
