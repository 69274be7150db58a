"""A tile of the output, as a scheduler hands it to a pipeline."""

from typing import NamedTuple

import triton
import triton.language as tl

SWAP_BELOW = tl.constexpr(64)
"""Tiles of fewer rows put the weights on the left of the dot, since wgmma needs 64 rows there."""


class Tile(NamedTuple):
    m0: tl.tensor
    n0: tl.tensor
    n_end: tl.tensor
    m_end: tl.tensor
    """Rows from here on are not this tile's to read or write."""
    slab: tl.tensor
    """Of the tokens and the output."""
    expert: tl.tensor
    """The slab of the weights."""
    first: tl.tensor
    end: tl.tensor
    """Its steps along K, which are counted from `k0`."""
    k0: tl.tensor
    k_end: tl.tensor
    number: tl.tensor
    split: tl.tensor
    """Which of the programs that share tile `number` this is."""


class Axis(NamedTuple):
    """Rows or channels, in any shape."""

    index: tl.tensor
    live: tl.tensor


@triton.jit
def rows_of(tile: Tile, offsets: tl.tensor) -> Axis:
    return Axis(tile.m0 + offsets, tile.m0 + offsets < tile.m_end)


@triton.jit
def channels_of(tile: Tile, offsets: tl.tensor) -> Axis:
    return Axis(tile.n0 + offsets, tile.n0 + offsets < tile.n_end)


@triton.jit
def moved(tile: Tile, rows: tl.tensor, channels: tl.tensor) -> Tile:
    """The part of a tile that starts so far in."""
    return Tile(tile.m0 + rows, tile.n0 + channels, *tile[2:])


@triton.jit
def steps_of(split: tl.tensor, each: tl.tensor, longer: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a range of K starts and ends, if all have `each` steps but the first `longer`, which have one more."""
    return split * each + tl.minimum(split, longer), (split + 1) * each + tl.minimum(split + 1, longer)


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
