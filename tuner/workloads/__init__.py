"""What to tune: the problems named by `key=value` words, run by a model, or listed in a workload file."""

from tilefit.tuner.workloads.jobs import Job
from tilefit.tuner.workloads.selection import select
from tilefit.tuner.workloads.values import parse_words

__all__ = ["Job", "parse_words", "select"]
