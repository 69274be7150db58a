"""fp8 values with a scale for each row, or for each block of 128."""

import torch
import triton.language as tl

BLOCK = 128
"""How many values along an axis share a blockwise scale."""

SCALE_BLOCK = tl.constexpr(BLOCK)  # The same, for kernels.
FP8_MAX = tl.constexpr(448.0)


def dequantized(codes: torch.Tensor, scales: torch.Tensor, block_rows: int, block_columns: int = BLOCK) -> torch.Tensor:
    """A matrix in fp32 or wider, from its codes and a scale for each block."""
    row, column = (torch.arange(size, device=codes.device) for size in codes.shape)
    wide = codes if codes.dtype == torch.float64 else codes.float()
    return wide * scales[:, column // block_columns][row // block_rows]
