"""Data movement."""

from tilefit.kernels.movement.mla_cache import concat_and_cache_mla
from tilefit.kernels.movement.shuffle import shuffle_rows

__all__ = ["concat_and_cache_mla", "shuffle_rows"]
