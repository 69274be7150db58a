"""A Gaussian process that predicts the speed of configs from those measured so far."""

import numpy as np

_NOISE = 0.01
_PRIOR_DECAY = 0.2
"""How fast correlation falls with each step along a knob, before any evidence."""


class Forecast:
    """The mean and variance of the speed of each candidate, in standard deviations of the speeds seen."""

    def __init__(self, steps: np.ndarray, seen: np.ndarray, speeds: np.ndarray) -> None:
        self.decay = np.full(steps.shape[1], _PRIOR_DECAY, dtype=np.float32)
        cross = np.exp(-(self.decay @ steps))
        whiten = np.linalg.inv(np.linalg.cholesky(cross[:, seen] + _NOISE * np.eye(len(seen))))
        scores = (speeds - speeds.mean()) / (speeds.std() or 1)
        self._explained = whiten @ cross
        self.mean = (whiten @ scores) @ self._explained
        self.variance = 1 - np.square(self._explained).sum(axis=0)
        self.best = scores.max()

    def expect(self, index: int, steps: np.ndarray) -> None:
        """Takes a measurement that is under way to come out as predicted, so that a batch spreads out."""
        covariance = np.exp(-(self.decay @ steps)) - self._explained[:, index] @ self._explained
        row = covariance / np.sqrt(covariance[index] + _NOISE)
        self._explained = np.vstack([self._explained, row])
        self.variance -= np.square(row)

    def promise(self) -> np.ndarray:
        return self.mean + np.sqrt(np.maximum(self.variance, 0))
