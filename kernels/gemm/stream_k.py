"""The scheduler that gives every program the same number of steps, where whole tiles would leave SMs idle at the end.

The tiles' steps are laid end to end, and cut into a run for each program. No run is shorter than a tile, so at most two
programs share one: the first sums its head, and the second goes on from that sum. The bits are an unsplit tile's.

A program takes its tiles backwards. So it sums a head first, which is then ready when the next program wants it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.plan import Plan
from .grid import grid_tile
from .product import Product
from .tile import Tile, steps_of


@triton.jit
def _survey(product: Product) -> tuple[tl.tensor, tl.tuple]:
    """A program's units are numbered as in a grid, from its own number in strides of all the programs."""
    first, end = steps_of(tl.program_id(0), product.tiles.each, product.tiles.longer)
    last_tile = (end - 1) // product.tiles.steps
    turns = last_tile - first // product.tiles.steps + 1
    return turns * tl.num_programs(0), (first, end, last_tile)


@triton.jit
def _locate(product: Product, survey: tl.tuple, unit: tl.tensor) -> Tile:
    first, end, last_tile = survey
    tile = grid_tile(product, last_tile - unit // tl.num_programs(0))
    before = tile.number * product.tiles.steps
    first, end = tl.maximum(first - before, 0), tl.minimum(end - before, tile.end)
    return Tile(tile.m0, tile.n0, product.N, product.M, tile.slab, tile.slab, first, end, 0, product.K, tile.number, 0)


class StreamK(NamedTuple):
    steps: Varying
    """In each tile."""
    each: Varying
    longer: Varying
    """A run has `each` steps, and the first `longer` have one more."""
    heads: torch.Tensor
    """For each program, the sums that it leaves to the next."""
    ready: torch.Tensor
    """Whether those are there."""
    band: Constant = 1
    """Tiles run along the rows, so that programs a row apart read the same weights at about the same time."""
    BATCHED: Constant = False
    survey: Constant = _survey
    locate: Constant = _locate


def in_equal_runs(plan: Plan, product: Product, programs: int) -> Product:
    """From a product on a grid of unsplit tiles, of which there are at least as many as `programs`."""
    tiles, steps = product.tiles.units, product.tiles.steps
    dtype = torch.int32 if product.tokens.matrix.ptr.dtype == torch.int8 else torch.float32
    heads = plan.empty((programs, product.BLOCK_M * product.BLOCK_N), dtype)
    each, longer = divmod(tiles * steps, programs)
    return product._replace(tiles=StreamK(steps, each, longer, heads, plan.counters(programs)))
