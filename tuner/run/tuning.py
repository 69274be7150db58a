"""Tuning one problem: search, final race, commit."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton

from tilefit.db.records import Finalist, Race, SearchLog
from tilefit.kernels.core.spec import Config

from ..results import Tuned
from ..search import Search
from ..settings import Settings
from ..workers.handler import Fault
from ..workers.worker import Task
from . import finals
from .finals import TimedConfig
from .priors import Priors
from .run_log import RunLog
from .trials import ProblemFailed, Trials, failing_alone

# A search learns best from few open trials, and the pool is busiest with many. So it widens only to wait for compiles.
_OPEN_TRIALS, _OPEN_WHILE_COMPILING, _OPEN_EXHAUSTIVE = 3, 8, 32
_LEAST_SHARE_OF_TRIALS = 1 / 3


class Tuning:
    def __init__(self, trials: Trials, settings: Settings, priors: Priors, log: RunLog, deadline: float) -> None:
        self._trials = trials
        self._job = trials.job
        self._settings = settings
        self._priors = priors
        self._log = log
        self._deadline = deadline

    def run(self) -> Task[Tuned]:
        try:
            result = yield from self._tune()
        except ProblemFailed as failure:
            self._commit(None)
            result = self._result(status="failed", error=str(failure))
        yield from self._trials.release()
        return result

    def _tune(self) -> Task[Tuned]:
        job = self._job
        with failing_alone("looking its config up"):
            self._incumbent = self._priors.choices(job)[0].config
            self._heuristics = job.kernel.heuristics(job.problem, self._trials.device)
            self._always_raced = [self._incumbent, *self._heuristics]
        own = self._priors.own(job)
        if self._settings.recheck and own and not self._settings.force:
            if ranked := (yield from self._recheck(own.race)):
                return self._win("rechecked", ranked)
        if not (yield from self._search()):
            return self._result(status="unfinished")
        if ranked := (yield from self._final_race()):
            return self._win("tuned", ranked)
        first = self._trials.ended[0]
        raise ProblemFailed(f"none of {len(self._trials.ended)} configs passed; first, {first.status}: {first.reason}")

    def _recheck(self, old: Race) -> Task[list[TimedConfig]]:
        """The old finalists' new ranking, or nothing if a search is called for."""
        kernel, problem = self._job.kernel, self._job.problem
        finalists = [kernel.validated(problem, each.config, self._trials.device) for each in old.finalists]
        self._always_raced += filter(None, finalists)
        self._trials.start(self._always_raced)
        while self._trials.advance() or self._trials.open:
            if self._trials.open:
                yield
        ranked = yield from self._final_race()
        return [] if finals.lost_ground(old, finalists[0], ranked) else ranked

    def _search(self) -> Task[bool]:
        """Whether it got far enough that a later run may skip the problem."""
        job, settings, trials = self._job, self._settings, self._trials
        trials.start(self._always_raced)
        with failing_alone("listing its configs"):
            space = job.kernel.space(job.problem, self._trials.device)
        starts = self._priors.starts(job)
        search = Search(space, trials=settings.trials, starts=starts, sampler=settings.sampler, seed=settings.seed)
        asked: list[Config] = []
        while time.monotonic() < self._deadline:
            progressed = trials.advance()
            for config in list(asked):
                if trial := trials.outcome(config):
                    search.tell(config, trial.us)
                    asked.remove(config)
                    progressed = True
            if search.done and not trials.open:
                return True
            fresh = search.ask(max(self._width() - trials.open, 0))
            trials.start(fresh)
            asked += fresh
            if not fresh and not progressed:
                yield
        passed = any(trial.us for trial in trials.ended)
        return passed and len(trials.ended) >= search.trials * _LEAST_SHARE_OF_TRIALS

    def _width(self) -> int:
        if self._trials.device.interprets:
            return 1
        if self._settings.sampler == "exhaustive":
            return _OPEN_EXHAUSTIVE
        return min(_OPEN_TRIALS + self._trials.compiling, _OPEN_WHILE_COMPILING)

    def _final_race(self) -> Task[list[TimedConfig]]:
        while configs := finals.entrants(self._trials.ended, self._always_raced):
            outcome = yield from self._trials.race(configs, {})
            if not isinstance(outcome, Fault):
                return finals.ranking(map(TimedConfig, configs, outcome.candidates), self._incumbent)
            assert isinstance(outcome.culprit, int)
            self._trials.disqualify(configs[outcome.culprit], outcome)
        return []

    def _win(self, status: str, ranked: Sequence[TimedConfig]) -> Tuned:
        def us_of(config: Config) -> float | None:
            return next((timed.timing.us for timed in ranked if timed.config == config), None)

        kernel = self._job.kernel
        race = Race(
            run_id=self._log.run.id,
            kernel=kernel.name,
            problem=kernel.stored(self._job.problem),
            device=self._trials.device.id,
            triton=triton.__version__,
            finalists=tuple(
                Finalist(config, *timing, kernel.variant(config["variant"]).fingerprint)
                for config, timing in finals.worth_storing(ranked)
            ),
            # The first that passed, even if its variant was locked: this race unlocks it.
            heuristic_us=next(filter(None, map(us_of, self._heuristics)), None),
            cost=self._trials.cost,
        )
        self._commit(race)
        self._priors.add(self._job, race)
        config, timing = ranked[0]
        times = {"us": timing.us, "heuristic_us": race.heuristic_us, "previous_us": us_of(self._incumbent)}
        return self._result(status=status, config=config, **times)

    def _commit(self, race: Race | None) -> None:
        kernel, trials = self._job.kernel, tuple(self._trials.ended)
        problem = kernel.stored(self._job.problem)
        search = SearchLog(run_id=self._log.run.id, kernel=kernel.name, problem=problem, trials=trials)
        if race:
            self._log.add([race, replace(search, id=race.id)])
        elif trials:
            self._log.add([search])

    def _result(self, **fields: Any) -> Tuned:
        ended = self._trials.ended
        failures = dict(Counter(trial.status for trial in ended if trial.status != "ok"))
        return Tuned.of(self._job, self._trials.device.name, trials=len(ended), failures=failures, **fields)
