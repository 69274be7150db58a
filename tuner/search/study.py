"""One problem's search: an in-memory Optuna study that is asked for configs and told their times."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.trial import TrialState

from tilefit.db.records import Fields, words

from ..settings import check_search
from .guided import GuidedSampler
from .samplers import PARAMETER, ExhaustiveSampler, RandomSampler, SpaceSampler, TpeSampler
from .space import Space

SAMPLERS: dict[str, type[SpaceSampler]] = {
    "tilefit": GuidedSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "exhaustive": ExhaustiveSampler,
}


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps Optuna from announcing our studies, and leaves its logging as it was for the user's own."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Search:
    """Looks for the fastest config of `space` in at most `trials` measurements; `exhaustive` takes them all.

    `starts` are guesses, best first. One that is not in the space stands for the config most like it.
    """

    def __init__(
        self, space: Sequence[Fields], *, trials: int, starts: Sequence[Fields], sampler: str = "tilefit", seed: int = 0
    ) -> None:
        check_search(trials, sampler, seed)
        self._space = Space(space)
        size = len(self._space)
        self.is_exhaustive = sampler == "exhaustive"
        self.trials = size if self.is_exhaustive else min(trials, size)
        """How many configs it will ask for."""
        first = list(dict.fromkeys(map(self._space.nearest, starts))) if size else []
        with quietly():
            self._sampler = SAMPLERS[sampler](self._space, first, self.trials, seed)
            self._study = optuna.create_study(sampler=self._sampler)
        self._asked = 0
        self._pending: dict[frozenset[tuple[str, Any]], optuna.Trial] = {}

    @property
    def done(self) -> bool:
        return self._asked == self.trials and not self._pending

    def ask(self, limit: int) -> list[dict[str, Any]]:
        """Up to `limit` new configs to measure. It gives none if the search is over, or needs pending results first."""
        configs: list[dict[str, Any]] = []
        while len(configs) < limit and self._asked < self.trials and self._sampler.ready():
            trial = self._study.ask()
            config = self._space.configs[trial.suggest_int(PARAMETER, 0, len(self._space) - 1)]
            self._pending[frozenset(config.items())] = trial
            self._asked += 1
            configs.append(dict(config))
        return configs

    def tell(self, config: Fields, us: float | None) -> None:
        """Reports the time of a config that `ask` gave, or None if it failed."""
        trial = self._pending.pop(frozenset(config.items()), None)
        if trial is None:
            raise ValueError(f"the search is not waiting for {words(config)}")
        if us is not None and 0 < us < math.inf:
            self._study.tell(trial, us)
        else:
            self._study.tell(trial, state=TrialState.FAIL)
