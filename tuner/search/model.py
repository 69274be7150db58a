"""A Gaussian process that predicts the speed of configs from those measured so far.

Two configs are correlated by `exp(-decay · steps)`, where `steps` is how far apart they are along each knob. The
decays are learnt, so a knob that makes no difference soon costs no trials.
"""

import numpy as np

USUAL_DECAY = 0.3

_NOISE = 0.003
_SELECTION_BIAS = 0.7
"""In standard deviations: measured configs were chosen to be fast, so an unknown one is likely to be slower."""
_FITTING_ROUNDS = 3
_MAX_LOG_STEP = 0.7
_LOGISTIC_SLOPE = 1.7  # Brings the logistic function within 0.01 of the normal distribution's.


class Forecast:
    """How fast each candidate may be.

    `steps` is [measured config, knob, candidate], and the candidates begin with the measured configs.
    """

    def __init__(self, steps: np.ndarray, speeds: np.ndarray, decay: np.ndarray) -> None:
        # Unlike times, speeds keep one dreadful config from swamping the differences among the good ones.
        scores = speeds / speeds.max()
        scores = (scores - scores.mean()) / (scores.std() or 1) + _SELECTION_BIAS
        measured = slice(len(scores))
        self.decay = _refit(decay, steps[:, :, measured], scores)
        correlation = self._correlation(steps)
        whiten = np.linalg.inv(np.linalg.cholesky(correlation[:, measured] + _NOISE * np.eye(len(scores))))
        whitened = whiten @ scores
        self._explained = whiten @ correlation
        self._gain = whitened @ self._explained - scores.max()
        self._scale = np.square(whitened).mean() or 1
        self._variance = 1 - np.square(self._explained).sum(axis=0)

    def expect(self, candidate: int, steps: np.ndarray) -> None:
        """Takes a measurement that is under way to come out as predicted, so that a batch spreads out."""
        covariance = self._correlation(steps) - self._explained[:, candidate] @ self._explained
        row = covariance / np.sqrt(covariance[candidate] + _NOISE)
        self._explained = np.vstack([self._explained, row])
        self._variance -= np.square(row)

    def improvement(self) -> np.ndarray:
        """Proportional to how much each candidate is expected to beat the best by."""
        deviation = np.sqrt(self._scale * np.maximum(self._variance, 1e-9))
        return deviation * np.logaddexp(0, _LOGISTIC_SLOPE * self._gain / deviation)

    def _correlation(self, steps: np.ndarray) -> np.ndarray:
        return np.exp(-(self.decay.astype(steps.dtype) @ steps)).astype(float)


def _refit(decay: np.ndarray, steps: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A few steps up the marginal likelihood, under a log-normal prior around the usual decay."""
    count = len(scores)
    for _ in range(_FITTING_ROUNDS):
        correlation = np.exp(-(decay @ steps))
        inverse = np.linalg.inv(correlation + _NOISE * np.eye(count))
        weights = inverse @ scores
        scale = weights @ scores / count or 1
        pull = (np.outer(weights, weights) / scale - inverse) * correlation
        gradient = -decay / 2 * np.einsum("ikj,ij->k", steps, pull) - np.log(decay / USUAL_DECAY)
        decay = decay * np.exp(np.clip(gradient / (1 + count / 8), -_MAX_LOG_STEP, _MAX_LOG_STEP))
    return decay
