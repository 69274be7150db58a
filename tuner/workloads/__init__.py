"""What to tune: the problems named by `key=value` words, run by a model, or listed in a workload file."""

from ..parsing.values import parse_words
from .jobs import Job
from .selection import select

__all__ = ["Job", "parse_words", "select"]
