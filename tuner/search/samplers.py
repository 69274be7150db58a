"""Optuna samplers over a list of valid configs. None suggests an invalid config, or the same one twice."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study, create_study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from .space import Space

PARAMETER = "config"
"""A trial's one parameter: a position in the space. Knob by knob, most suggestions would be invalid or repeats."""


class SpaceSampler(BaseSampler):
    """Suggests the starts, and then whatever `choose` picks."""

    def __init__(self, space: Space, starts: Sequence[int], trials: int, seed: int) -> None:
        self.space = space
        self.trials = trials
        self.starts = list(starts)
        self.random = np.random.default_rng(seed)
        self.untried = np.ones(len(space), dtype=bool)
        self.pending: list[int] = []
        self.speeds: dict[int, float] = {}
        """The inverse of each measured time, and 0 for a failure."""

    @abstractmethod
    def choose(self) -> int:
        """An untried config."""

    def ready(self) -> bool:
        """Whether another suggestion is worth making before more results are in."""
        return True

    def observe(self, index: int, us: float | None) -> None:
        self.pending.remove(index)
        self.speeds[index] = 0 if us is None else 1 / us

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        index = self.starts.pop(0) if self.starts else self.choose()
        self.untried[index] = False
        self.pending.append(index)
        return index

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if self.pending:  # Optuna fills in the only config of a space without asking the sampler.
            self.observe(trial.params[PARAMETER], values[0] if values else None)


class ExhaustiveSampler(SpaceSampler):
    def choose(self) -> int:
        return int(self.untried.argmax())


class RandomSampler(SpaceSampler):
    def choose(self) -> int:
        return int(self.random.choice(np.flatnonzero(self.untried)))


class TpeSampler(SpaceSampler):
    """Optuna's TPE over the knobs, with each suggestion moved to the nearest untried config."""

    def __init__(self, space: Space, starts: Sequence[int], trials: int, seed: int) -> None:
        super().__init__(space, starts, trials, seed)
        self._study = create_study(direction="maximize", sampler=TPESampler(seed=int(self.random.integers(2**32))))
        self._knobs: dict[str, BaseDistribution] = {
            knob.name: IntDistribution(0, len(knob.levels) - 1)
            if knob.ordered
            else CategoricalDistribution(range(len(knob.levels)))
            for knob in space.knobs
        }

    def choose(self) -> int:
        wish = self._study.ask(self._knobs)
        point = [wish.params[name] for name in self._knobs]
        # TPE learns from the config that is measured instead, which `observe` adds.
        self._study.tell(wish, state=TrialState.FAIL)
        distances = self.space.distances(point) + self.random.random(len(self.space))
        return int(np.where(self.untried, distances, np.inf).argmin())

    def observe(self, index: int, us: float | None) -> None:
        super().observe(index, us)
        levels = dict(zip(self._knobs, self.space.levels[:, index].tolist(), strict=True))
        self._study.add_trial(create_trial(params=levels, distributions=self._knobs, value=self.speeds[index]))
