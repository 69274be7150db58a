"""Chooses which configs to measure."""

from .study import SAMPLERS, Search

__all__ = ["SAMPLERS", "Search"]
