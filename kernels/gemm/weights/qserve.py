"""Unpacking QServe weights in Triton.

A 512-byte tile is laid out as an int8 tensor-core operand already. With 32 channels to a warp, low nibbles in the upper
half of the dot's rows and high nibbles in the lower, each thread unpacks the 16 bytes that it read and no value moves.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix, at, matrix
from ...core.numerics import INTERPRETED
from ...core.plan import misalignment
from ...formats.qserve import QSERVE_GROUP
from ..product import Product
from ..tile import Tile

_GROUP = tl.constexpr(QSERVE_GROUP)


def as_words(tensor: torch.Tensor | None) -> Any:
    """An int8 matrix, or a stack of them, as `_load_words` takes it. If it can be, each is one row of int32."""
    if tensor is not None and tensor.numel() and tensor.is_contiguous() and misalignment(tensor) == 0:
        return matrix(tensor.flatten(-2).view(torch.int32).unsqueeze(-2))
    return matrix(tensor)


@triton.jit
def _load_words(m: Matrix, expert: tl.tensor, index: tl.tensor, live: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Words of an int8 matrix of `width` columns, read as one flat run."""
    if m.ptr.dtype.element_ty == tl.int32:
        words = tl.load(at(m, expert, 0, index), live, other=0)
    else:
        words = tl.zeros(index.shape, tl.int32)
        for i in tl.static_range(4):
            byte = tl.load(at(m, expert, index * 4 // width, index * 4 % width + i), live, other=0)
            words |= (byte.to(tl.int32) & 255) << 8 * i
    return words


@triton.jit
def nibbles_by_row(words: tl.tensor) -> tl.tensor:
    """`[runs of 32 channels, 4·BLOCK_K]` to `[rows, BLOCK_K/4]`, with four codes in the low nibbles of each word."""
    RUNS: tl.constexpr = words.shape[0]
    TILES: tl.constexpr = words.shape[1] // 128
    words = words.reshape(RUNS, TILES, 8, 4, 2, 2).permute(0, 5, 2, 1, 4, 3)
    return tl.join(words, words >> 4).permute(6, 0, 1, 2, 3, 4, 5).reshape(RUNS * 32, TILES * 8)


@triton.jit
def bytes_by_row(words: tl.tensor) -> tl.tensor:
    """Group scales or zeros, `[groups, BLOCK_N/4]`, to unsigned values `[rows, groups, 1]`."""
    GROUPS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 8
    spread = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    return spread.reshape(GROUPS, RUNS, 8, 2, 2).permute(3, 1, 4, 2, 0).reshape(RUNS * 32, GROUPS, 1) & 255


@triton.jit
def per_row(words: tl.tensor) -> tl.tensor:
    """One group's scales or zeros, in any shape, to `[rows]`."""
    return bytes_by_row(words.reshape(1, words.numel)).reshape(4 * words.numel)


@triton.jit
def in_channel_order(rows: tl.tensor) -> tl.tensor:
    return rows.reshape(2, rows.shape[0] // 32, 16, rows.shape[1]).permute(1, 0, 2, 3).reshape(rows.shape)


@triton.jit
def scale_bytes(codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """`code · scale + zero` in each byte. Even and odd bytes go apart, so that each carries into an unused one."""
    even = (codes & 0x000F000F) * scales + zeros * 0x00010001
    odd = (codes & 0x0F000F00) * scales + zeros * 0x01000100
    if INTERPRETED:
        words = (even & 0x00FF00FF) | (odd & ~0x00FF00FF)
    else:
        words = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7250;", "=r,r,r", [even, odd], tl.int32, True, 1)
    return words


@triton.jit
def low_nibbles(codes: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        words = codes & 0x0F0F0F0F
    else:
        # In assembly, or the compiler would mask each byte apart and then put the word together again.
        words = tl.inline_asm_elementwise("and.b32 $0, $1, 0x0f0f0f0f;", "=r,r", [codes], tl.int32, True, 1)
    return words


@triton.jit
def as_int8(words: tl.tensor) -> tl.tensor:
    """Each word's bytes, along two new axes."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd)


@triton.jit
def _prepare(product: Product, tile: Tile) -> tl.tensor:
    """The tile's runs of 32 channels."""
    return (tile.n0 // 32 + tl.arange(0, product.BLOCK_N // 32))[:, None]


@triton.jit
def _read(product: Product, tile: Tile, runs: tl.tensor, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    along = (k0 * 4 + tl.arange(0, product.BLOCK_K * 4))[None, :]
    live = runs < tile.n_end // 32
    if not product.weights.EVEN_K:
        live &= along < k_end * 4
    index = runs.to(tl.int64) * product.K * 4 + along
    codes = nibbles_by_row(_load_words(product.weights.words, tile.expert, index, live, product.K // 2))
    if product.weights.scales is None:
        words = low_nibbles(codes)
    else:
        GROUPS: tl.constexpr = (product.BLOCK_K + _GROUP - 1) // _GROUP
        groups = (tl.arange(0, GROUPS) + k0 // _GROUP)[:, None]
        columns = (tile.n0 // 4 + tl.arange(0, product.BLOCK_N // 4))[None, :]
        width = product.weights.channels
        index = groups.to(tl.int64) * (width // 32 * 8) + columns
        present = columns < tile.n_end // 32 * 8
        if not product.weights.EVEN_K:
            present &= groups < k_end // _GROUP
        scale = bytes_by_row(_load_words(product.weights.scales, tile.expert, index, present, width))
        zero = bytes_by_row(_load_words(product.weights.zeros, tile.expert, index, present, width))
        words = scale_bytes(codes.reshape(product.BLOCK_N, GROUPS, product.BLOCK_K // GROUPS // 4), scale, zero)
    return as_int8(words).reshape(product.BLOCK_N, product.BLOCK_K)


@triton.jit
def _arrange(product: Product, acc: tl.tensor) -> tl.tensor:
    return in_channel_order(acc).T


class QServe(NamedTuple):
    """The format for the portable pipeline, from `as_words`. Weights with scales per channel have only `words`."""

    words: Matrix
    zeros: Matrix | None
    scales: Matrix | None
    channels: Any
    EVEN_K: Constant
    UNPACKS: Constant = True
    prepare: Constant = _prepare
    read: Constant = _read
    arrange: Constant = _arrange
