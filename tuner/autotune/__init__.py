"""Tunes kernels that are under `triton.autotune` where they stand, on the arguments of a program's own calls."""
