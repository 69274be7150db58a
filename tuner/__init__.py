"""Tuning and benchmarking from Python. Importing this is quick: PyTorch and Optuna load when they are needed."""

from .api import bench, study, tune, warmup
from .autotune.startup import patch_triton

__all__ = ["bench", "patch_triton", "study", "tune", "warmup"]
