"""From a tile's sums to the output.

An epilogue names vectors along the rows or the channels, and an elementwise function of a sum and of those. It knows
nothing of layouts: each pipeline fetches the vectors when, and into which threads, suits it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import at, matrix
from ..core.numerics import cast, widen
from ..formats.scaling import quantize
from .activations import activate, silu
from .product import Product
from .split_k import join, store_partial
from .tile import Axis, Tile, channels_of, rows_of


class Vector(NamedTuple):
    matrix: Varying
    """`[slabs, M]` or `[experts, N]`. A missing one is `()`, since Triton 3.6 cannot count a tuple that holds None."""
    BY_ROW: Constant


def by_row(values: torch.Tensor | None) -> Vector:
    """None counts as ones."""
    return Vector(matrix(values) or (), True)


def by_channel(values: torch.Tensor | None) -> Vector:
    return Vector(matrix(values) or (), False)


class Epilogue(NamedTuple):
    vectors: tuple[Vector, ...]
    function: Constant
    """Takes the sum and each vector's values, which are fp32 or int32, and gives fp32."""
    ACTIVATION: Constant = "none"
    GATED: Constant = False
    """The weights have 2N rows, and the second half's result multiplies the activated first half's."""
    INTERLEAVED: Constant = False
    """The channels are gates and ups in turn. `N` counts both, and the output has SiLU-and-multiply of each pair."""


@triton.jit
def _fetch_one(vector: Vector, slab: tl.tensor, axis: Axis) -> tl.tensor:
    if len(vector.matrix) == 0:
        values = tl.cast(1.0, tl.float32)
    else:
        values = tl.load(at(vector.matrix, 0, slab, axis.index), axis.live)
    return values


@triton.jit
def fetch(product: Product, tile: Tile, rows: Axis, channels: Axis) -> tl.tuple:
    """Starts loading the vectors. Nothing waits for them before `evaluate`, so this may precede the main loop."""
    values: tl.tuple = ()
    for i in tl.static_range(len(product.epilogue.vectors)):
        if product.epilogue.vectors[i].BY_ROW:
            values += (_fetch_one(product.epilogue.vectors[i], tile.slab, rows),)
        else:
            values += (_fetch_one(product.epilogue.vectors[i], tile.expert, channels),)
    return values


@triton.jit
def evaluate(product: Product, total: tl.tensor, values: tl.tuple, ACTIVATED: tl.constexpr = True) -> tl.tensor:
    widened: tl.tuple = ()
    for i in tl.static_range(len(values)):
        widened += (values[i] if values[i].dtype == tl.int32 else widen(values[i]),)
    return activate(product.epilogue.function(total, *widened), product.epilogue.ACTIVATION if ACTIVATED else "none")


@triton.jit
def _pairs(values: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns, in the shape of `like`."""
    return tl.split(tl.broadcast(values, like)[0].reshape(like.shape[0], like.shape[1] // 2, 2))


@triton.jit
def store(product: Product, tile: Tile, result: tl.tensor, rows: Axis, channels: Axis) -> None:
    if product.epilogue.INTERLEAVED:
        gates, ups = _pairs(result, result)
        rows = Axis(_pairs(rows.index, result)[0], _pairs(rows.live, result)[0])
        channels = Axis(_pairs(channels.index, result)[0] >> 1, _pairs(channels.live, result)[0])
        result = silu(gates) * ups
    if product.out.scales is None:
        rounded = cast(result, product.out.matrix.ptr.dtype.element_ty)
    else:
        rounded, scales = quantize(widen(cast(result, product.out.ROUNDING)))
        tl.store(at(product.out.scales, 0, rows.index, tile.n0 // product.BLOCK_N), scales[:, None], rows.live)
    tl.store(at(product.out.matrix, tile.slab, rows.index, channels.index), rounded, rows.live & channels.live)


@triton.jit
def finish(
    product: Product, tile: Tile, total: tl.tensor, values: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor
) -> None:
    """Joins a tile's splits and stores it from registers. The offsets broadcast to the shape of `total`."""
    rows, channels = rows_of(tile, offs_m), channels_of(tile, offs_n)
    place = tile.number, tile.split, offs_m * product.BLOCK_N + offs_n, rows.live & channels.live
    if product.splits.partials is not None and product.splits.counters is None:
        store_partial(product.splits, total, *place)
    else:
        total, is_whole = join(product.splits, total, *place)
        if is_whole:
            store(product, tile, evaluate(product, total, values), rows, channels)
