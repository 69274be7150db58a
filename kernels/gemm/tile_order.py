"""Which tile of the output a program takes, and which way round it is multiplied."""

import triton
import triton.language as tl

SWAP_BELOW = tl.constexpr(64)
"""Tiles of fewer rows put the weights on the left of the dot, since wgmma needs 64 rows there."""


@triton.jit
def tile_origin(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, band: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles run down bands of `band` tile rows, so that those in flight share their operands in L2.

    The lowest tiles move up to end at row `M`, because TMA is slow on rows past the edge. The rows that two tiles
    then share get the same bits from both.
    """
    tiles_in_band = band * ((N + BLOCK_N - 1) // BLOCK_N)
    top = tile // tiles_in_band * band
    within = tile % tiles_in_band
    # Both divisors are the same for every tile, so the slow half of each division leaves a persistent loop.
    last_height = ((M + BLOCK_M - 1) // BLOCK_M - 1) % band + 1
    is_last = (top + band) * BLOCK_M >= M
    column = tl.where(is_last, within // last_height, within // band)
    row = top + within - column * tl.where(is_last, last_height, band)
    return tl.minimum(row * BLOCK_M, tl.maximum(M - BLOCK_M, 0)), column * BLOCK_N
