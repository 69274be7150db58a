"""fp8 values with a scale for each row, or for each block of 128."""

import torch
import triton
import triton.language as tl

from ..core.numerics import cast

BLOCK = 128
"""How many values along an axis share a blockwise scale."""

SCALE_BLOCK = tl.constexpr(BLOCK)  # The same, for kernels.
FP8_MAX = tl.constexpr(448.0)
LEAST_AMAX = tl.constexpr(1e-10)


def dequantized(codes: torch.Tensor, scales: torch.Tensor, block_rows: int) -> torch.Tensor:
    """An fp32 matrix from fp8 codes and a scale for each block of `block_rows` × 128."""
    rows, columns = codes.shape
    spread = scales.repeat_interleave(BLOCK, 1)[:, :columns].repeat_interleave(block_rows, 0)[:rows]
    return codes.float() * spread


@triton.jit
def quantize(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp8 codes and a scale for each row of an fp32 tile."""
    amax = tl.maximum(tl.max(tl.abs(x), 1), LEAST_AMAX)
    factor = tl.div_rn(tl.full(amax.shape, FP8_MAX, tl.float32), amax)
    return cast(x * factor[:, None], tl.float8e4nv), amax * (1 / FP8_MAX)
