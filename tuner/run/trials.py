"""One problem on the workers, from making its inputs to dropping them: its compiles, trials and races."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilefit.db.records import Trial, canonical, words
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Config

from ..candidates.base import Candidate
from ..candidates.planned import PlannedConfig
from ..measure.measurer import Measurer, RaceTimes
from ..workers.compiler import Build
from ..workers.handler import Fault, reason_of
from ..workers.worker import Future, Task
from .machine import Machine, SizedJob


class ProblemFailed(Exception):
    """Nothing more can be learnt about this problem. The others go on."""


@contextlib.contextmanager
def failing_alone(activity: str) -> Iterator[None]:
    """For calls of a kernel's own functions, which may be a user's and may raise anything."""
    try:
        yield
    except Exception as error:
        raise ProblemFailed(f"{activity} failed: {reason_of(error)}") from error


@dataclass
class _OpenTrial:
    config: Config
    build: Build
    measurement: Future[float] | None = None


class Trials:
    """No config is tried twice. With an `engine`, the inputs hold only values that its kernels can take."""

    def __init__(self, machine: Machine, sized: SizedJob, engine: str | None = None) -> None:
        self.job, self.cost, _ = sized
        self.device = machine.host.device
        self._machine = machine
        self._measurer = machine.measurer
        self._ref = machine.kernels.refer_to(self.job.kernel, self.job.problem)._replace(engine=engine)
        self._layout = self.job.kernel.make_args(self.job.problem, Draw("meta"))
        self._seconds = machine.launch_seconds(self.cost)
        self._prepared = self._measurer.call(Measurer.prepare, self._ref)
        self._open: dict[str, _OpenTrial] = {}
        self._ended: dict[str, Trial] = {}

    @property
    def ended(self) -> list[Trial]:
        return list(self._ended.values())

    @property
    def open(self) -> int:
        return len(self._open)

    @property
    def compiling(self) -> int:
        return sum(each.measurement is None for each in self._open.values())

    def outcome(self, config: Config) -> Trial | None:
        return self._ended.get(canonical(config))

    def candidate(self, config: Config) -> Candidate:
        return PlannedConfig(config)

    def build(self, config: Config) -> Build:
        return self._compile(self.candidate(config))

    def start(self, configs: Iterable[Config]) -> None:
        for config in configs:
            key = canonical(config)
            if key not in self._open and key not in self._ended:
                self._open[key] = _OpenTrial(config, self.build(config))

    def finish(self, configs: Iterable[Config]) -> Task[None]:
        """Starts these too, and waits until no trial is open."""
        self.start(configs)
        while self.advance() or self.open:
            if self.open:
                yield

    def advance(self) -> bool:
        """Moves each trial on as far as it can go, and says whether any ended."""
        _require_inputs(self._prepared.fault)
        before = len(self._ended)
        for key, each in list(self._open.items()):
            if each.measurement is None and each.build.done:
                if fault := each.build.fault:
                    self._end(key, None, fault)
                else:
                    best = min((trial.us for trial in self._ended.values() if trial.us), default=math.inf)
                    candidate = self.candidate(each.config)
                    each.measurement = self._measurer.call(Measurer.trial, self._ref, candidate, best, self._seconds)
            elif each.measurement is not None and each.measurement.done:
                _require_inputs(each.measurement.fault)
                self._end(key, each.measurement.value, each.measurement.fault)
        return len(self._ended) > before

    def race(
        self, configs: Sequence[Config], peers: Mapping[str, Candidate], *, one_by_one: bool = False
    ) -> Task[RaceTimes | Fault]:
        """A fault names its culprit: a config by its position, or a peer."""
        yield from self._prepared.awaited()
        _require_inputs(self._prepared.fault)
        candidates = [self.candidate(config) for config in configs]
        race = self._measurer.call(Measurer.race, self._ref, candidates, peers, one_by_one, self._seconds)
        yield from race.awaited()
        if race.fault and race.fault.culprit is None:
            if one_by_one:
                raise ProblemFailed(f"timing {'; '.join(map(words, configs))} failed: {race.fault.reason}")
            return (yield from self.race(configs, peers, one_by_one=True))
        return race.fault or race.value

    def disqualify(self, config: Config, fault: Fault) -> None:
        key = canonical(config)
        reason = f"in the final race: {fault.reason}"
        self._ended[key] = self._ended[key]._replace(status=fault.status, us=None, reason=reason)

    def until_measurer_is_idle(self) -> Task[None]:
        while self._measurer.busy:
            yield

    def release(self) -> Task[None]:
        released = self._measurer.call(Measurer.release, self._ref)
        yield from released.awaited()
        for activity, seconds in (released.value or {}).items():
            self._machine.seconds[activity] += seconds

    def _compile(self, candidate: Candidate) -> Build:
        return self._machine.builds.start(self._ref, self.job.kernel, self.job.problem, self._layout, candidate)

    def _end(self, key: str, us: float | None, fault: Fault | None) -> None:
        trial = Trial(len(self._ended), self._open.pop(key).config, "ok", us)
        self._ended[key] = trial._replace(status=fault.status, reason=fault.reason) if fault else trial


def _require_inputs(fault: Fault | None) -> None:
    """A fault that blames no candidate happened while the inputs were made."""
    if fault and fault.culprit is None:
        raise ProblemFailed(f"making its inputs and reference failed: {fault.reason}")
