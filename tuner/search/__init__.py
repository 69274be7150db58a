"""Chooses which configs to measure."""

from tilefit.tuner.search.study import SAMPLERS, Search

__all__ = ["SAMPLERS", "Search"]
