"""Grouped products in plain PyTorch, one group at a time."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from .tiles import SCALE_BLOCK

BLOCK: int = SCALE_BLOCK.value

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda y: y,
    "relu": F.relu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "gelu_sigmoid": lambda y: y * torch.sigmoid(1.702 * y),
    "silu": F.silu,
}


def runs(sizes: torch.Tensor, counts: bool = False) -> list[slice]:
    """Each group's part of the axis, from the groups' ends or counts."""
    ends = (sizes.cumsum(0) if counts else sizes).tolist()
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


def dequantized(codes: torch.Tensor, scales: torch.Tensor, block_rows: int) -> torch.Tensor:
    """An fp32 matrix from fp8 codes and a scale for each block of `block_rows` × 128."""
    rows, columns = codes.shape
    spread = scales.repeat_interleave(BLOCK, 1)[:, :columns].repeat_interleave(block_rows, 0)[:rows]
    return codes.float() * spread
