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
        yield from self._trials.finish(self._always_raced)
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
        if (yield from follow_search(trials, search, self._deadline)):
            return True
        passed = any(trial.us for trial in trials.ended)
        return passed and len(trials.ended) >= search.trials * _LEAST_SHARE_OF_TRIALS

    def _final_race(self) -> Task[list[TimedConfig]]:
        return final_race(self._trials, self._always_raced, self._incumbent)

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


def follow_search(trials: Trials, search: Search, deadline: float) -> Task[bool]:
    """Tries what the search asks for, and says whether it ended before the deadline."""
    asked: list[Config] = []
    while time.monotonic() < deadline:
        progressed = trials.advance()
        for config in list(asked):
            if trial := trials.outcome(config):
                search.tell(config, trial.us)
                asked.remove(config)
                progressed = True
        if search.done and not trials.open:
            return True
        fresh = search.ask(max(_width(trials, search) - trials.open, 0))
        trials.start(fresh)
        asked += fresh
        if not fresh and not progressed:
            yield
    return False


def _width(trials: Trials, search: Search) -> int:
    if trials.device.interprets:
        return 1
    return _OPEN_EXHAUSTIVE if search.is_exhaustive else min(_OPEN_TRIALS + trials.compiling, _OPEN_WHILE_COMPILING)


def final_race(trials: Trials, always_raced: Sequence[Config], incumbent: Config | None) -> Task[list[TimedConfig]]:
    """The ranking, best first. It is empty if every config has failed."""
    while configs := finals.entrants(trials.ended, always_raced):
        outcome = yield from trials.race(configs, {})
        if not isinstance(outcome, Fault):
            return finals.ranking(map(TimedConfig, configs, outcome.candidates), incumbent)
        assert isinstance(outcome.culprit, int)
        trials.disqualify(configs[outcome.culprit], outcome)
    return []
