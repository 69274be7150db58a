"""The scheduler of dense products: a grid of tiles, each in one or more ranges of K. Such a range is a *unit*."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.overlap import admit_kernel_behind, await_kernel_ahead
from ..core.plan import Plan
from .epilogue import evaluate, fetch, store
from .product import Product, Splits, named_by_parts
from .split_k import COUNTERS_PER_TILE, partials_of, sum_partials
from .tile import Tile, channels_of, rows_of, steps_of, tile_origin

_JOINED = tl.constexpr(1024)  # The most outputs for each program of a join apart.


@triton.jit
def grid_tile(product: Product, unit: tl.tensor) -> Tile:
    unit = tl.cast(unit, tl.int32)  # The interpreter's loops count in Python's integers.
    number, split = unit // product.splits.ranges, unit % product.splits.ranges
    slab, within = number * 0, number
    if product.tiles.BATCHED:
        count = tl.cdiv(product.M, product.BLOCK_M) * tl.cdiv(product.N, product.BLOCK_N)
        slab, within = number // count, number % count
    if product.tiles.band is None:
        m0, n0 = number * 0, within * product.BLOCK_N
    else:
        m0, n0 = tile_origin(within, product.M, product.N, product.tiles.band, product.BLOCK_M, product.BLOCK_N)
    first, end = steps_of(split, product.tiles.steps, product.splits.longer)
    return Tile(m0, n0, product.N, product.M, slab, slab, first, end, 0, product.K, number, split)


@triton.jit
def _survey(product: Product) -> tuple[tl.tensor, tl.tensor]:
    return product.tiles.units, 0


@triton.jit
def _locate(product: Product, survey: tl.tensor, unit: tl.tensor) -> Tile:
    return grid_tile(product, unit)


class Grid(NamedTuple):
    units: Varying
    steps: Varying
    """In each range of K."""
    band: Varying
    """None where one tile holds all rows, which spares the divisions."""
    BATCHED: Constant
    SETTLED: Constant = True
    """The tiles are known before the kernel ahead has ended."""
    SHARES_WEIGHTS: Constant = True
    """Tiles above each other do, so only the top ones prefetch."""
    survey: Constant = _survey
    locate: Constant = _locate


def on_grid(
    plan: Plan, product: Product, steps: int, band: int | None, splits: int = 1, join: str = "last", spare: bool = False
) -> Product:
    """The product with its scheduler and workspace. With `spare`, an unsplit one shares a split one's binary."""
    out = product.out.matrix.ptr
    tiles = out.shape[:-2].numel() * triton.cdiv(product.M, product.BLOCK_M) * triton.cdiv(product.N, product.BLOCK_N)
    product = product._replace(tiles=Grid(tiles * splits, steps // splits, band, out.dim() == 3))
    if not tiles or (splits == 1 and not spare):
        return product
    dtype = torch.int32 if product.tokens.matrix.ptr.dtype == torch.int8 and not product.SEGMENT else torch.float32
    if splits == 1:
        return product._replace(splits=Splits(1, 0, plan.counters(1).view(dtype), plan.counters(1)))
    partials = plan.empty((tiles, splits, product.BLOCK_M * product.BLOCK_N), dtype)
    counters = plan.counters(tiles * COUNTERS_PER_TILE) if join == "last" else None
    return product._replace(splits=Splits(splits, steps % splits, partials, counters))


@triton.jit(repr=named_by_parts("join"))
def _join_kernel(product: Product, PDL: tl.constexpr) -> None:
    ROWS: tl.constexpr = min(_JOINED // product.BLOCK_N, product.BLOCK_M)
    PROGRAMS: tl.constexpr = product.BLOCK_M // ROWS
    SIZE: tl.constexpr = product.BLOCK_M * product.BLOCK_N
    tile = grid_tile(product, tl.program_id(0) // PROGRAMS * product.splits.ranges)
    offs_m = (tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS))[:, None]
    offs_n = tl.arange(0, product.BLOCK_N)[None, :]
    rows, channels = rows_of(tile, offs_m), channels_of(tile, offs_n)
    partials = partials_of(product.splits, tile.number, SIZE) + (offs_m * product.BLOCK_N + offs_n)
    admit_kernel_behind(PDL)
    await_kernel_ahead(PDL)
    values = fetch(product, tile, rows, channels)
    total = sum_partials(partials, rows.live & channels.live, product.splits.ranges, SIZE)
    store(product, tile, evaluate(product, total, values), rows, channels)


def plan_join(plan: Plan, product: Product) -> None:
    """Adds up the partial sums that have no counters in a launch of its own, so that every SM takes a share."""
    splits = product.splits
    if splits.partials is not None and splits.counters is None:
        sums_alone = product._replace(tokens=None, weights=None, BLOCK_K=0)
        tiles, _, size = splits.partials.shape
        plan.launch(_join_kernel, (tiles * triton.cdiv(size, _JOINED.value),), sums_alone)
