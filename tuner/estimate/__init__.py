"""The time of a model's step in our operators, from stored results. It needs no GPU."""

from .steps import Estimator

__all__ = ["Estimator"]
