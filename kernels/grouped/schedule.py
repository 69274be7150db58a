"""The schedulers of grouped products. Only live tiles are numbered, so dead rows and empty groups cost nothing."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import at, matrix
from ..gemm.product import Product
from ..gemm.tile import Tile, steps_of, tile_origin


def padded(groups: int) -> int:
    """The length of the vectors that hold a value for each group."""
    return max(128, triton.next_power_of_2(groups))


@triton.jit
def group_bounds(product: Product, index: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the groups in `index` start and end, on an axis of length `limit`. Those past the last are empty."""
    known = index < product.tiles.groups
    starts = index * 0
    CACHE: tl.constexpr = ".cg" if product.tiles.SETTLED else ""  # Until the wait, L1 may hold an earlier call's.
    if product.tiles.sizes is None:
        ends = tl.where(known, limit, 0)
    else:
        ends = tl.load(at(product.tiles.sizes, 0, 0, index), known, 0, cache_modifier=CACHE).to(tl.int32)
        if product.tiles.SIZES == "ends":
            before = at(product.tiles.sizes, 0, 0, index - 1)
            starts = tl.load(before, known & (index > 0), 0, cache_modifier=CACHE).to(tl.int32)
        elif product.tiles.SIZES == "counts":
            starts = tl.cumsum(ends, 0) - ends
            ends += starts
    ends = tl.minimum(ends, limit)
    return tl.minimum(starts, ends), ends


@triton.jit
def pick(values: tl.tensor, index: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(index == group, values, 0), 0)


@triton.jit
def group_tile(
    product: Product, group: tl.tensor, m0: tl.tensor, m_end: tl.tensor, n0: tl.tensor, split: tl.tensor
) -> Tile:
    """Each split's sum goes to its own slab of the output."""
    slab = group * (product.tiles.SIZES == "masks") + split
    first, end = steps_of(
        split, product.tiles.steps // product.tiles.SPLITS, product.tiles.steps % product.tiles.SPLITS
    )
    return Tile(m0, n0, product.N, m_end, slab, group - product.tiles.skipped, first, end, 0, product.K, 0, 0)


@triton.jit
def _height(product: Product, rows: tl.tensor) -> tl.tensor:
    """In tiles. The last may have a tail, whose few rows would read all weights again in a tile of their own."""
    return tl.maximum((rows + (product.BLOCK_M - product.TAIL_M - 1)) // product.BLOCK_M, tl.minimum(rows, 1))


@triton.jit
def _survey_rows(product: Product) -> tl.tuple:
    index = tl.arange(0, product.tiles.PADDED)
    starts, ends = group_bounds(product, index, product.M)
    running_height = tl.cumsum(tl.where(index < product.tiles.skipped, 0, _height(product, ends - starts)), 0)
    columns = tl.cdiv(product.N, product.BLOCK_N) * product.tiles.SPLITS
    return tl.max(running_height, 0) * columns, (index, starts, ends, running_height, columns)


@triton.jit
def _locate_rows(product: Product, survey: tl.tuple, unit: tl.tensor) -> Tile:
    index, starts, ends, running_height, columns = survey
    earlier = running_height <= unit // columns
    group = tl.sum(earlier.to(tl.int32), 0)
    within = unit - tl.max(tl.where(earlier, running_height, 0), 0) * columns
    start, end = pick(starts, index, group), pick(ends, index, group)
    row, column = tile_origin(within, _height(product, end - start), columns, product.tiles.band, 1, 1)
    n0, split = column // product.tiles.SPLITS * product.BLOCK_N, column % product.tiles.SPLITS
    return group_tile(product, group, start + row * product.BLOCK_M, end, n0, split)


@triton.jit
def _survey_depths(product: Product) -> tl.tuple:
    index = tl.arange(0, product.tiles.PADDED)
    starts, ends = group_bounds(product, index, product.K)
    columns = tl.cdiv(product.N, product.BLOCK_N)
    each = tl.cdiv(product.M, product.BLOCK_M) * columns
    return product.tiles.groups * each, (index, starts, ends, each, columns)


@triton.jit
def _locate_depths(product: Product, survey: tl.tuple, unit: tl.tensor) -> Tile:
    index, starts, ends, each, columns = survey
    group = unit // each
    m0, n0 = unit % each // columns * product.BLOCK_M, unit % columns * product.BLOCK_N
    k0, k_end = pick(starts, index, group), pick(ends, index, group)
    steps = tl.cdiv(k_end - k0, product.BLOCK_K)
    return Tile(m0, n0, product.N, product.tiles.M, group, group, 0, steps, k0, k_end, 0, 0)


class Groups(NamedTuple):
    """Groups are runs of rows, each with its own weights."""

    sizes: Varying
    groups: Varying
    skipped: Varying
    """How many of the first groups have no weights here."""
    steps: Varying
    SIZES: Constant
    PADDED: Constant
    SPLITS: Constant = 1
    band: Varying = tl.constexpr(8)
    SETTLED: Constant = False
    """Whether the sizes and weights may be read before the wait, because the kernel ahead has waited for them."""
    PIECE: Constant = 0
    """Rows, in the ring."""
    tickets: Any = None
    """The counter from which the ring's programs take their tiles."""
    SHARES_WEIGHTS: Constant = False
    survey: Constant = _survey_rows
    locate: Constant = _locate_rows

    @classmethod
    def of(cls, sizes: torch.Tensor | None, sizes_are: str, experts: int, steps: int) -> "Groups":
        groups = experts if sizes is None else len(sizes)
        return cls(matrix(sizes), groups, groups - experts, steps, sizes_are, padded(groups))


class Depths(NamedTuple):
    """Groups are runs of K, each with its own slab of the output: the form of a weight gradient."""

    sizes: Varying
    groups: Varying
    SIZES: Constant
    PADDED: Constant
    M: Any
    """Specialized, unlike the product's, since these tokens are usually contiguous along it."""
    SETTLED: Constant = False
    survey: Constant = _survey_depths
    locate: Constant = _locate_depths
