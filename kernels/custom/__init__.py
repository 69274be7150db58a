"""Users' own Triton kernels, which get the same tuner, database and launch path as ours."""

from .loading import load_user_kernels as load_user_kernels
from .registration import register

__all__ = ["register"]
