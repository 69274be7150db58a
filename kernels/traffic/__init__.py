"""What a serving process may opt into: recording its launches, reporting its misses and picking up new winners."""

from .background import start_if_asked
from .recorder import record, record_if_asked

__all__ = ["record"]

record_if_asked()
start_if_asked()
