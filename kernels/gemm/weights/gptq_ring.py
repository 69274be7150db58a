"""Shuffled 4-bit GPTQ weights in the ring. Four lanes read each word, and each takes one of its pairs."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.hopper import descriptor
from ..product import Product
from ..ring.pieces import chunk_of
from ..ring.stages import Ring
from ..tile import Tile
from .gptq import by_row, in_channel_order, scale_pairs, zero_position

_STEP = gl.constexpr(64)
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
    """Of the words, and of each chunk's scales and zeros."""
    first = step * _STEP // product.weights.GROUP * product.N + tile.n0
    second = (step * _STEP + _STEP // 2) // product.weights.GROUP * product.N + tile.n0
    return (step * (_STEP // 8), tile.n0), (first,), (first // 8,), (second,), (second // 8,)


@gluon.jit
def _read_group(scales: gl.shared_memory_descriptor, zeros: gl.shared_memory_descriptor, AWQ: gl.constexpr) -> gl.tuple:
    """Zeros and scales, by row of the dot."""
    BLOCK_N: gl.constexpr = scales.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.full((BLOCK_N, 1), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, BLOCK_N, 1)))
    channels = in_channel_order(rows, WARPS).reshape(BLOCK_N)
    NIBBLES: gl.constexpr = channels.reshape(BLOCK_N // 8, 8).type.layout
    shifts = zero_position(gl.arange(0, 8, gl.SliceLayout(0, NIBBLES)), 4, AWQ)
    zero = zeros.slice(0, BLOCK_N // 8).load(gl.SliceLayout(1, NIBBLES))[:, None] >> shifts[None, :] & 15
    scale = scales.load(channels.type.layout)
    return by_row((zero + (0 if AWQ else 1)).reshape(1, BLOCK_N), WARPS), by_row(scale.reshape(1, BLOCK_N), WARPS)


@gluon.jit
def _read(product: Product, ring: Ring, slot: gl.tensor) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    AWQ: gl.constexpr = product.weights.AWQ
    words, scales, zeros = ring.weights[:3]
    rows = gl.full((product.BLOCK_N, 8), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, product.BLOCK_N, 8)))
    codes = by_row(words.index(slot).load(in_channel_order(rows, WARPS).type.layout), WARPS).reshape(product.BLOCK_N, 8)
    first = _read_group(scales.index(slot), zeros.index(slot), AWQ)
    second = first
    if len(ring.weights) > 3:
        scales, zeros = ring.weights[3:]
        second = _read_group(scales.index(slot), zeros.index(slot), AWQ)
    return (chunk_of(codes, 0, 2), first), (chunk_of(codes, 1, 2), second)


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
    return scale_pairs(pairs, zeros, scales, 4).reshape(BLOCK_N, _STEP // 2)


@gluon.jit
def by_token(product: Product, acc: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = _output_layout(gl.num_warps(), acc.shape[1], acc.shape[0])
    return gl.convert_layout(in_channel_order(acc, gl.num_warps()), LAYOUT, assert_trivial=True)


class GptqStages(NamedTuple):
    descriptors: tuple[Any, ...]
    """Of the words, the scales and the zeros. The last two come again if a step's chunks can be in two groups."""
    AWQ: Constant
    GROUP: Constant
    corners: Constant = _corners
    read: Constant = _read
    unpack: Constant = _unpack
    arrange: Constant = by_token


def gptq_stages(
    words: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor, awq: bool, group: int, block_n: int
) -> GptqStages:
    of_group = descriptor(scales.view(-1), block_n), descriptor(zeros.view(-1), _ZERO_WORDS)
    groups = 2 if group % _STEP.value else 1
    return GptqStages((descriptor(words, _STEP.value // 8, block_n), *of_group * groups), awq, group)
