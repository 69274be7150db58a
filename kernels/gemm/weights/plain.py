"""Weights that the tensor cores take as they are: `[experts, N, K]` of any float type or int8."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix, at
from ...core.overlap import prefetch, prefetch_runs
from ...formats.blockwise import BlockScales, load_block_scales
from ..product import Product
from ..tile import Axis, Tile, channels_of


@triton.jit
def read_rows(
    operand: tl.tuple, slab: tl.tensor, rows: Axis, k0: tl.tensor, k_end: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """`STEP` columns of tokens or weights, with zeros past `k_end`."""
    offs_k = (k0 + tl.arange(0, STEP))[None, :]
    pointers = at(operand.matrix, slab, rows.index[:, None], offs_k)
    return tl.load(pointers, rows.live[:, None] & (offs_k < k_end), other=0.0)


@triton.jit
def _prepare(product: Product, tile: Tile) -> Axis:
    return channels_of(tile, tl.arange(0, product.BLOCK_N))


@triton.jit
def _read(product: Product, tile: Tile, channels: Axis, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    if len(product.weights.descriptors) == 0:
        w = read_rows(product.weights, tile.expert, channels, k0, k_end, product.BLOCK_K)
    elif product.weights.TRANSPOSED:
        w = product.weights.descriptors[0].load([tile.expert, k0, tile.n0]).reshape(product.BLOCK_K, product.BLOCK_N).T
    else:
        w = product.weights.descriptors[0].load([tile.expert, tile.n0, k0]).reshape(product.BLOCK_N, product.BLOCK_K)
    return w


@triton.jit
def _scale(product: Product, tile: Tile, channels: Axis, k: tl.tensor) -> tl.tensor:
    if product.weights.scales.rows_each % product.BLOCK_N == 0:
        scale = load_block_scales(product.weights.scales, tile.expert, tile.n0, k, None)
    else:
        scale = load_block_scales(product.weights.scales, tile.expert, channels.index, k, channels.live)
    return scale


@triton.jit
def transposed(product: Product, acc: tl.tensor) -> tl.tensor:
    return acc.T


@triton.jit
def corner(descriptor: tl.tensor, row: tl.tensor, step: tl.tensor) -> tl.tuple:
    """Where the ring reads a step of tokens or weights: in `[rows, K]`, or with K folded in `[slices, rows, slice]`."""
    if len(descriptor.block_type.shape) == 3:
        coordinates: tl.tuple = (step * descriptor.block_type.shape[0], row, step * 0)
    else:
        coordinates = (row, step * descriptor.block_type.shape[1])
    return coordinates


@triton.jit
def _corners(product: Product, tile: Tile, step: tl.tensor) -> tl.tuple:
    """The descriptor of gated weights is of `[experts · 2, N, K]`, and reads both halves at once."""
    if product.epilogue.GATED:
        coordinates: tl.tuple = (2 * tile.expert, tile.n0, step * product.BLOCK_K)
    else:
        coordinates = corner(product.weights.descriptors[0], tile.expert * product.N + tile.n0, step)
    return (coordinates,)


class Plain(NamedTuple):
    matrix: Matrix
    scales: BlockScales | None = None
    """Their `rows_each` is a constant."""
    descriptors: tuple[Any, ...] = ()
    TRANSPOSED: Constant = False
    """Whether the descriptor is of `[experts, K, N]`."""
    UNPACKS: Constant = False
    prepare: Constant = _prepare
    read: Constant = _read
    scale: Constant = _scale
    arrange: Constant = transposed
    corners: Constant = _corners


@triton.jit
def _prefetched(product: Product, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    """The range of `k` to prefetch."""
    ITEM_BYTES: tl.constexpr = product.weights.matrix.ptr.dtype.element_ty.primitive_bitwidth // 8
    k0 = tile.first * product.BLOCK_K
    return k0, min(min(tile.end * product.BLOCK_K, tile.k_end), k0 + product.prefetch_bytes // ITEM_BYTES)


@triton.jit
def prefetch_lines(product: Product, tile: Tile, thread: tl.tensor, PDL: tl.constexpr) -> None:
    """Starts a tile's weights on their way to L2, without holding up the running kernel's own TMA loads."""
    ITEM_BYTES: tl.constexpr = product.weights.matrix.ptr.dtype.element_ty.primitive_bitwidth // 8
    k0, k_end = _prefetched(product, tile)
    for k in range(k0, k_end, 1024 // ITEM_BYTES):
        columns = tl.minimum(k + thread % 16 * (64 // ITEM_BYTES), k_end - 1)
        for first in range(tile.n0, tile.n0 + product.BLOCK_N, thread.shape[0] // 16):
            rows = tl.minimum(first + thread // 16, tile.n_end - 1)
            prefetch(at(product.weights.matrix, tile.expert, rows, columns), PDL)


@triton.jit
def prefetch_rows(product: Product, tile: Tile, thread: tl.tensor, PDL: tl.constexpr) -> None:
    """The same in one bulk request a row, which takes fewer instructions. There must be a thread for each."""
    ITEM_BYTES: tl.constexpr = product.weights.matrix.ptr.dtype.element_ty.primitive_bitwidth // 8
    k0, k_end = _prefetched(product, tile)
    wanted = thread < min(product.BLOCK_N, tile.n_end - tile.n0)
    pointers = at(product.weights.matrix, tile.expert, tile.n0 + thread, k0)
    prefetch_runs(pointers, tl.where(wanted, (k_end - k0) * ITEM_BYTES, 0), PDL)
