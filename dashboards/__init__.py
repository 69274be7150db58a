"""Results as pandas frames. `tilefit report` and `tilefit compare` are built on this package."""

from .api import benchmarks, coverage, trials, winners

__all__ = ["benchmarks", "coverage", "trials", "winners"]
