"""Shuffled 4-bit GPTQ weights in the ring. Four lanes read each word, and each takes one of its pairs.

Where the weights are two `HALVES`, gates and then ups, channels count as if those were interleaved. A stage holds each
half's apart.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.hopper import descriptor
from ...core.overlap import prefetch
from ..product import Product
from ..ring.pieces import chunk_of
from ..ring.stages import Ring, by_thread
from ..tile import Tile
from .gptq import by_row, in_channel_order, scale_pairs, zero_position

_CHUNK = gl.constexpr(32)
_ZERO_WORDS = 32  # More than a tile needs, since TMA wants each stage at a multiple of 128 bytes.


@gluon.constexpr_function
def _pairs_layout(warps: int, channels: int, words: int) -> Any:
    """For `[rows of the dot, words, 4 pairs]`."""
    registers = [[8, 0, 0], *([0, 1 << i, 0] for i in range(words.bit_length() - 1))]
    registers += [[16 * warps, 0, 0]] * (channels > 16 * warps)
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    by_warp = [[16 << i, 0, 0] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [channels, words, 4])


@gluon.constexpr_function
def _output_layout(warps: int, tokens: int, channels: int) -> Any:
    """The sums where they are, with a thread's adjacent channels in adjacent registers, so that stores are wide."""
    width = channels // (8 * warps)
    registers = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    registers += [[1, 0], *([1 << i, 0] for i in range(3, tokens.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], *([0, width << i] for i in range(3))]
    by_warp = [[0, 8 * width << i] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [tokens, channels])


@gluon.jit
def _corners(product: Product, tile: Tile, step: gl.tensor) -> gl.tuple:
    """Of the words, and of each group's scales and zeros."""
    GROUPS: gl.constexpr = len(product.weights.descriptors) // 2
    HALVES: gl.constexpr = product.weights.HALVES
    column = tile.n0 // HALVES
    corners: gl.tuple = ((step * (product.BLOCK_K // 8), step * 0, column),)
    for i in gl.static_range(GROUPS):
        row = (step * product.BLOCK_K + i * _CHUNK) // product.weights.GROUP * HALVES
        corners += ((row, column), (row, column // 8))
    return corners


@gluon.jit
def _by_half(channels: gl.tensor, HALVES: gl.constexpr) -> gl.tensor:
    """`[any, channels]` to `[any, halves, channels of a half]`."""
    return channels.reshape(channels.shape[0], channels.shape[1] // HALVES, HALVES).permute(0, 2, 1)


@gluon.jit
def _interleaved(halves: gl.tensor) -> gl.tensor:
    """Undoes `_by_half`."""
    return halves.permute(0, 2, 1).reshape(halves.shape[0], halves.shape[1] * halves.shape[2])


@gluon.jit
def _read_group(scales: gl.shared_memory_descriptor, zeros: gl.shared_memory_descriptor, AWQ: gl.constexpr) -> gl.tuple:
    """Zeros and scales, by row of the dot."""
    HALVES: gl.constexpr = scales.shape[0]
    WIDTH: gl.constexpr = scales.shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.full((HALVES * WIDTH, 1), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, HALVES * WIDTH, 1)))
    channels = _by_half(in_channel_order(rows, WARPS), HALVES).reshape(HALVES, WIDTH)
    NIBBLES: gl.constexpr = channels.reshape(HALVES, WIDTH // 8, 8).type.layout
    shifts = zero_position(gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, NIBBLES))), 4, AWQ)
    words = zeros.slice(0, WIDTH // 8, 1).load(gl.SliceLayout(2, NIBBLES))
    zero = (words[:, :, None] >> shifts[None, :][:, None, :] & 15) + (0 if AWQ else 1)
    scale = scales.load(channels.type.layout).reshape(1, HALVES, WIDTH)
    return by_row(_interleaved(zero.reshape(1, HALVES, WIDTH)), WARPS), by_row(_interleaved(scale), WARPS)


@gluon.jit
def _read(product: Product, ring: Ring, slot: gl.tensor) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    WORDS: gl.constexpr = product.BLOCK_K // 8
    CHUNKS: gl.constexpr = product.BLOCK_K // _CHUNK
    rows = gl.full(
        (product.BLOCK_N, WORDS), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, product.BLOCK_N, WORDS))
    )
    words = (
        ring.weights[0].index(slot).load(_by_half(in_channel_order(rows, WARPS), product.weights.HALVES).type.layout)
    )
    codes = by_row(_interleaved(words), WARPS).reshape(product.BLOCK_N, WORDS)
    groups: gl.tuple = ()
    for i in gl.static_range(1, len(ring.weights), 2):
        groups += (_read_group(ring.weights[i].index(slot), ring.weights[i + 1].index(slot), product.weights.AWQ),)
    chunks: gl.tuple = ()
    for i in gl.static_range(CHUNKS):
        chunks += ((chunk_of(codes, i, CHUNKS), groups[i % len(groups)]),)
    return chunks


@gluon.jit
def _unpack(product: Product, chunk: gl.tuple) -> gl.tensor:
    words, group = chunk
    BLOCK_N: gl.constexpr = words.shape[0]
    PAIRS: gl.constexpr = _pairs_layout(gl.num_warps(), BLOCK_N, 4)
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, PAIRS))
    shifts = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, :][:, None, :] * 4
    pairs = gl.convert_layout(words, gl.SliceLayout(2, PAIRS), assert_trivial=True)[:, :, None] >> shifts
    zeros = gl.convert_layout(group[0].reshape(BLOCK_N), ROWS, assert_trivial=True)[:, None][:, :, None]
    scales = gl.convert_layout(group[1].reshape(BLOCK_N), ROWS, assert_trivial=True)[:, None][:, :, None]
    return scale_pairs(pairs, zeros, scales, 4).reshape(BLOCK_N, _CHUNK)


@gluon.jit
def by_token(product: Product, acc: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = _output_layout(gl.num_warps(), acc.shape[1], acc.shape[0])
    return gl.convert_layout(in_channel_order(acc, gl.num_warps()), LAYOUT, assert_trivial=True)


@gluon.jit
def _prefetch_columns(
    product: Product, tile: Tile, ptr: gl.tensor, K_EACH: gl.constexpr, N_EACH: gl.constexpr, PDL: gl.constexpr
) -> None:
    """A tile's first rows, of a matrix whose elements each serve `K_EACH` values of `k` and `N_EACH` channels."""
    HALVES: gl.constexpr = product.weights.HALVES
    THREADS: gl.constexpr = 32 * gl.num_warps()
    LINE: gl.constexpr = 512 // ptr.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = max(product.BLOCK_N // HALVES // N_EACH // LINE, 1)
    width = product.N // (HALVES * N_EACH)
    k0 = tile.first * product.BLOCK_K
    k_end = min(min(tile.end * product.BLOCK_K, product.K), k0 + 2 * product.prefetch_bytes)
    end = gl.cdiv(k_end, K_EACH) * HALVES
    columns = gl.minimum(tile.n0 // (HALVES * N_EACH) + by_thread(THREADS) % LINES * LINE, width - 1)
    for first in range(k0 // K_EACH * HALVES, end, THREADS // LINES):
        rows = gl.minimum(first + by_thread(THREADS) // LINES, end - 1)
        prefetch(ptr + rows.to(gl.int64) * width + columns, PDL)


@gluon.jit
def _prefetch(product: Product, tile: Tile, PDL: gl.constexpr) -> None:
    words, scales, zeros = product.weights.tensors
    _prefetch_columns(product, tile, scales, product.weights.GROUP, 1, PDL)
    _prefetch_columns(product, tile, zeros, product.weights.GROUP, 8, PDL)
    _prefetch_columns(product, tile, words, 8, 1, PDL)


class GptqStages(NamedTuple):
    descriptors: tuple[Any, ...]
    """Of the words, the scales and the zeros. The last two come for each chunk if a step can span groups."""
    AWQ: Constant
    GROUP: Constant
    HALVES: Constant
    tensors: tuple[Any, ...] = ()
    """The same three by address, for a product that prefetches."""
    prefetch: Constant = _prefetch
    corners: Constant = _corners
    read: Constant = _read
    unpack: Constant = _unpack
    arrange: Constant = by_token


def gptq_stages(
    words: torch.Tensor,
    zeros: torch.Tensor,
    scales: torch.Tensor,
    awq: bool,
    group: int,
    halves: int,
    block_n: int,
    block_k: int,
) -> GptqStages:
    """Nothing is swizzled, since a warp reads adjacent words, and TMA then takes a whole tile in one request."""
    by_half = zeros.view(halves * len(zeros), -1), scales.view(halves * len(scales), -1)
    of_group = (
        descriptor(by_half[1], halves, block_n // halves, swizzled=False),
        descriptor(by_half[0], halves, _ZERO_WORDS // halves, swizzled=False),
    )
    of_words = descriptor(words.unflatten(1, (halves, -1)), block_k // 8, halves, block_n // halves, swizzled=False)
    groups = block_k // _CHUNK.value if group % block_k else 1
    return GptqStages((of_words, *of_group * groups), awq, group, halves)
