"""Users' own Triton kernels, which get the same tuner, database and launch path as ours."""

from tilefit.kernels.custom.loading import load_user_kernels as load_user_kernels
from tilefit.kernels.custom.registration import register

__all__ = ["register"]
