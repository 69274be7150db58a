"""Tuning and benchmarking from Python. Importing this is quick: PyTorch and Optuna load when they are needed."""

from .api import bench, tune, warmup

__all__ = ["bench", "tune", "warmup"]
