"""Finding a tile's group on the device. Only live tiles are numbered, so dead rows and empty groups cost nothing."""

import triton
import triton.language as tl

from ..gemm.tile_order import tile_origin

BAND = tl.constexpr(8)
"""A group's tiles run down bands of this many tile rows, so that those in flight share their operands in L2."""

_LEAST_PADDED_GROUPS = 128


def padded_groups(groups: int) -> int:
    """The length of the vectors that hold a value for each group."""
    return max(_LEAST_PADDED_GROUPS, triton.next_power_of_2(groups))


@triton.jit
def group_bounds(
    sizes_ptr: tl.tensor, stride: tl.tensor, index: tl.tensor, groups: tl.tensor, limit: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the groups in `index` start and end, on an axis of length `limit`. Those past `groups` are empty."""
    known = index < groups
    starts = index * 0
    if sizes_ptr is None:
        ends = tl.where(known, limit, 0)
    else:
        ends = tl.load(sizes_ptr + index * stride, known, other=0).to(tl.int32)
        if SIZES == "ends":
            starts = tl.load(sizes_ptr + (index - 1) * stride, known & (index > 0), other=0).to(tl.int32)
        elif SIZES == "counts":
            starts = tl.cumsum(ends, 0) - ends
            ends += starts
    ends = tl.minimum(ends, limit)
    return tl.minimum(starts, ends), ends


@triton.jit
def tile_rows(rows: tl.tensor, BLOCK_M: tl.constexpr, TAIL_M: tl.constexpr) -> tl.tensor:
    """How many tiles high a group is. Its last may have a tail of up to `TAIL_M` more rows.

    A tail shares its tile's weights. In a tile of their own, so few rows would read them all again.
    """
    return tl.maximum((rows + (BLOCK_M - TAIL_M - 1)) // BLOCK_M, tl.minimum(rows, 1))


@triton.jit
def has_tail(rows_left: tl.tensor, BLOCK_M: tl.constexpr, TAIL_M: tl.constexpr) -> tl.tensor:
    return (rows_left > BLOCK_M) & (rows_left <= BLOCK_M + TAIL_M)


@triton.jit
def pick(values: tl.tensor, index: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(index == group, values, 0), 0)


@triton.jit
def locate(
    tile: tl.tensor,
    index: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    running_tiles: tl.tensor,
    columns: tl.tensor,
    BLOCK_M: tl.constexpr,
    TAIL_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, first row and tile column, and the group's end.

    `running_tiles` is the running total of the groups' tile rows, and `columns` counts the tiles in one such row.
    """
    earlier = running_tiles <= tile // columns
    group = tl.sum(earlier.to(tl.int32), 0)
    local = tile - tl.max(tl.where(earlier, running_tiles, 0), 0) * columns
    start, end = pick(starts, index, group), pick(ends, index, group)
    row, column = tile_origin(local, tile_rows(end - start, BLOCK_M, TAIL_M), columns, BAND, 1, 1)
    return group, start + row * BLOCK_M, column, end
