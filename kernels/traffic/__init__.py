"""Counts the problems that a process launches, for `tilefit tune --workload`."""

from .recorder import record, record_if_asked

__all__ = ["record"]

record_if_asked()
