"""Our sampler: the best starts, and then by turns a step near the best config and a look at the whole space."""

from collections.abc import Sequence

import numpy as np

from .model import USUAL_DECAY, Forecast
from .samplers import RandomSampler
from .space import Space

_LOCAL_STEPS = 2  # A tile that grows one way often has to shrink another.
_FIRST_BATCH = 4
_LEAST_BATCH = 3
_LEAST_STARTS = 5
_MAX_MODELLED = 64
_MAX_CANDIDATES = 1024


class GuidedSampler(RandomSampler):
    def __init__(self, space: Space, starts: Sequence[int], trials: int, seed: int) -> None:
        super().__init__(space, starts[: max(_LEAST_STARTS, trials // 4)], trials, seed)
        self._decay = np.full(len(space.knobs), USUAL_DECAY)
        self._round: _Round | None = None
        self._stays_near = True

    def ready(self) -> bool:
        # Each batch learns from the one before, so batches shrink as the trials run out.
        most = max(_LEAST_BATCH, (self.trials - len(self.speeds)) // 3) if self.speeds else _FIRST_BATCH
        return bool(self.starts) or len(self.pending) < most

    def observe(self, index: int, us: float | None) -> None:
        super().observe(index, us)
        self._round = None

    def choose(self) -> int:
        if not any(self.speeds.values()) or self.trials == len(self.space):
            return super().choose()
        if self._round is None or not self.untried[self._round.candidates].any():
            self._round = self._plan_round()
            self._decay = self._round.forecast.decay
        self._stays_near = not self._stays_near
        return self._round.pick(self.untried, near_best=self._stays_near)

    def _plan_round(self) -> "_Round":
        """The caps keep a suggestion cheap in a huge space or a long search."""
        fastest = sorted(self.speeds, key=self.speeds.__getitem__, reverse=True)
        modelled = list(dict.fromkeys([*fastest[: _MAX_MODELLED // 2], *reversed(self.speeds)]))[:_MAX_MODELLED]
        untried = np.flatnonzero(self.untried)
        if len(untried) > _MAX_CANDIDATES:
            half = _MAX_CANDIDATES // 2
            by_distance = untried[self.space.steps(fastest[:1], untried)[0].sum(axis=0).argpartition(half)]
            untried = np.concatenate([by_distance[:half], self.random.choice(by_distance[half:], half, replace=False)])
        speeds = np.array([self.speeds[index] for index in modelled])
        return _Round(self.space, modelled, speeds, self.pending, self.random.permutation(untried), self._decay)


class _Round:
    """The choices that are made between one result and the next. `modelled` begins with the best config."""

    def __init__(
        self,
        space: Space,
        modelled: list[int],
        speeds: np.ndarray,
        pending: list[int],
        untried: np.ndarray,
        decay: np.ndarray,
    ) -> None:
        self._space = space
        known = [*modelled, *pending]
        self.candidates = np.concatenate([known, untried])
        steps = space.steps(known, self.candidates)
        self._from_best = steps[0].sum(axis=0)
        self.forecast = Forecast(steps[: len(modelled)], speeds, decay)
        for position in range(len(modelled), len(known)):
            self.forecast.expect(position, steps[position])

    def pick(self, untried: np.ndarray, *, near_best: bool) -> int:
        allowed = untried[self.candidates]
        if near_best:
            allowed &= self._from_best <= max(_LOCAL_STEPS, self._from_best[allowed].min())
        position = int(np.where(allowed, self.forecast.improvement(), -1).argmax())
        index = int(self.candidates[position])
        self.forecast.expect(position, self._space.steps([index], self.candidates)[0])
        return index
