"""Tuning one key. There is no reference, so the largest group of configs whose outputs agree stands in for one."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import triton

from tilefit.db.preference import Match
from tilefit.db.records import Cost, Finalist, Race, Run, SearchLog, Trial, canonical
from tilefit.db.tables import Record
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Config

from ..candidates.captured import CapturedKernel, CapturedLaunch
from ..measure.measurer import Measurer
from ..run import finals
from ..run.finals import TimedConfig
from ..run.machine import Machine, SizedJob
from ..run.schedule import run_all
from ..run.trials import ProblemFailed, Trials
from ..run.tuning import final_race, follow_search
from ..search import Search
from ..settings import Settings
from ..workers.worker import Task
from ..workloads import Job
from .key import Key, NotTuned, digest, knobs_in_words

# A search waits for its own results, so it is the quicker only if trying all takes several rounds of compiles.
_TRIED_IN_FULL, _TRIED_IN_FULL_PER_CORE = 40, 4
_VOTERS = 16
_MAX_GROUPS = 8
_FATAL = "crash", "timeout", "launch_error"


class Outcome(NamedTuple):
    records: Sequence[Record] = ()
    trials: Sequence[Trial] = ()
    race: Race | None = None
    error: NotTuned | None = None


class _Group(Trials):
    """Trials that pass if their outputs agree with those of one config."""

    def __init__(self, machine: Machine, sized: SizedJob, reference: Config) -> None:
        super().__init__(machine, sized)
        self._reference = digest(reference)

    @property
    def members(self) -> list[Trial]:
        return [trial for trial in self.ended if trial.status == "ok"]

    def candidate(self, config: Config) -> CapturedLaunch:
        return CapturedLaunch(digest(config), self._reference)

    def admit(self, configs: Sequence[Config]) -> Task[None]:
        """The first is the reference. If it fails, or disagrees with itself, the others are not tried."""
        for config in configs:
            self.build(config)
        yield from self.finish(configs[:1])
        if self.members:
            yield from self.finish(configs[1:])

    def exclude(self, trial: Trial, groups: Sequence["_Group"]) -> None:
        """For a config that failed before this group was formed, or that belongs to another of `groups`."""
        if self.outcome(dict(trial.config)):
            return
        if trial.status == "ok":
            # Its group came first, and so has tried our reference, and seen where the two differ.
            ours = next(group for group in groups if trial in group.members).outcome(dict(self.members[0].config))
            trial = trial._replace(status="wrong", us=None, reason=ours.reason if ours else None)
        self._ended[canonical(trial.config)] = trial._replace(number=len(self._ended))


class KeyTuning:
    """`match` is the key's own race, whose configs are not tried again if it is fresh, or the nearest key's."""

    def __init__(self, machine: Machine, kernel: CapturedKernel, key: Key, match: Match | None) -> None:
        self._machine = machine
        self._sized = SizedJob(Job(kernel.name, kernel, kernel.problem()), kernel.cost(None), 0)
        self._key = key
        self._match = match
        self._incumbent: Config | None = None
        compilers = 0 if machine.host.device.interprets else len(machine.pool.shared)
        self._tried_in_full = max(_TRIED_IN_FULL, _TRIED_IN_FULL_PER_CORE * compilers)

    def start_compiling(self) -> None:
        """That needs no tensors, so they can be copied meanwhile."""
        kernel, problem = self._sized.job.kernel, self._sized.job.problem
        ref, layout = self._machine.kernels.refer_to(kernel, problem), kernel.make_args(problem, Draw("meta"))
        for name in map(digest, self._voters(self._key.untuned(self._match))):
            self._machine.builds.start(ref, kernel, problem, layout, CapturedLaunch(name, name))

    def run(self) -> Outcome:
        ((_, outcome),) = run_all(self._machine, [self._sized], lambda sized: self._run())
        assert outcome is not None
        self._machine.pool.wait(self._machine.measurer.call(Measurer.release_all))
        return outcome

    def _run(self) -> Task[Outcome]:
        try:
            group, wanted = yield from self._form_group()
            if len(wanted) <= self._tried_in_full:
                yield from group.finish(wanted)
            else:
                leaders = [trial.config for trial in sorted(group.members, key=lambda trial: trial.us or 0)]
                starts = [*self._key.allowed(self._match), *leaders]
                yield from follow_search(group, Search(wanted, trials=Settings.trials, starts=starts), math.inf)
            ranked = yield from final_race(group, list(filter(None, [self._incumbent])), self._incumbent)
            if not ranked:
                raise ProblemFailed(f"no config passed the final race; {_first_failure(group.ended)}")
        except ProblemFailed as failure:
            return Outcome(error=NotTuned(str(failure)))
        except NotTuned as error:
            return Outcome(error=error)
        return self._outcome([trial for trial in group.ended if trial.config != self._incumbent], ranked)

    def _form_group(self) -> Task[tuple[_Group, list[Config]]]:
        """The group that a winner must join, and the configs to choose among."""
        key = self._key
        if key.is_settled_by(self._match):
            incumbent = key.allowed(self._match)[0]
            group = _Group(self._machine, self._sized, incumbent)
            yield from group.admit([incumbent])
            if group.members:
                self._incumbent = incumbent
                return group, key.untuned(self._match)
        wanted = key.untuned(None)
        return (yield from self._vote(self._voters(wanted))), wanted

    def _voters(self, configs: list[Config]) -> list[Config]:
        """A search would favour fast configs, and wrong ones are often fast, so of many a few are drawn at random."""
        return configs if len(configs) <= self._tried_in_full else random.Random(0).sample(configs, _VOTERS)

    def _vote(self, voters: Sequence[Config]) -> Task[_Group]:
        groups: list[_Group] = []
        decided: list[Trial] = []
        left, largest = list(voters), 0
        while left and len(left) >= largest and len(groups) < _MAX_GROUPS:
            group = _Group(self._machine, self._sized, left[0])
            yield from group.admit(left)
            decided += [trial for trial in group.ended if trial.status != "wrong" or not group.members]
            left = [config for config in left if all(config != trial.config for trial in decided)]
            groups += [group] if group.members else []
            largest = max(largest, len(group.members))
        if not groups:
            raise ProblemFailed(f"none of {len(voters)} configs passed on copies; {_first_failure(decided)}")
        winner, *tied = (group for group in groups if len(group.members) == largest)
        if tied or len(left) >= largest:
            fatal = [self._key.configs[digest(trial.config)] for trial in decided if trial.status in _FATAL]
            example = _first_failure([trial for trial in groups[0].ended if trial.status == "wrong"])
            raise NotTuned(f"its configs disagree, and no result has a majority; {example}", fatal)
        for trial in decided:
            winner.exclude(trial, groups)
        return winner

    def _outcome(self, trials: Sequence[Trial], ranked: Sequence[TimedConfig]) -> Outcome:
        key, host = self._key, self._machine.host
        run = Run(kind="tune", device=key.device, versions=host.versions)
        earlier = self._match.race.offered if self._match and self._incumbent else ()
        (source,) = key.facts.fingerprints.values()
        race = Race(
            run_id=run.id,
            kernel=key.facts.name,
            problem=key.problem,
            device=key.device,
            triton=triton.__version__,
            finalists=tuple(Finalist(config, *timing, source) for config, timing in finals.worth_storing(ranked)),
            heuristic_us=None,
            cost=Cost(0),  # How much of its tensors a kernel reads is unknown.
            offered=tuple(sorted({*earlier, *key.configs})),
        )
        search = SearchLog(id=race.id, run_id=run.id, kernel=race.kernel, problem=race.problem, trials=tuple(trials))
        return Outcome([run, race, search], trials, race)


def _first_failure(trials: Sequence[Trial]) -> str:
    trial = next(trial for trial in trials if trial.status != "ok")
    return f"{knobs_in_words([trial.config])}: {trial.reason}"
