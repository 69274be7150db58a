"""Data movement."""

from .mla_cache import concat_and_cache_mla
from .shuffle import shuffle_rows

__all__ = ["concat_and_cache_mla", "shuffle_rows"]
