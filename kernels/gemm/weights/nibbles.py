"""Reading 4-bit weights whose rows run along K, `[experts, N, K / 2]` bytes, and their scales.

Each tensor is read in *items* of up to 32 bits: a word of codes, or what scales a *span* of 32 weights. Triton
pipelines no load of under 4 bytes, and a row of scales may start at any byte, so an item is cut from an aligned word.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...core.matrix import Matrix, at, matrix
from ...core.numerics import INTERPRETED
from ..product import Product
from ..reorder import reordered
from ..tile import Axis, Tile
from .gptq import opaque
from .qserve import as_words

SPAN = tl.constexpr(32)


def as_items(tensor: torch.Tensor | None) -> Any:
    """A matrix, or a stack of them, as `_load_items` takes it. Only a contiguous, aligned one is read in words."""
    if tensor is None:
        return None
    integers = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    size = tensor.shape[-2:].numel() * tensor.element_size()
    return as_words(integers) if size % 4 == 0 and size < 2**31 else matrix(integers)


@triton.jit
def _load_items(
    m: Matrix, expert: tl.tensor, rows: tl.tensor, columns: Axis, width: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The int32 that hold the items `[rows, columns]` of a matrix with `width` items a row."""
    STORED: tl.constexpr = m.ptr.dtype.element_ty.primitive_bitwidth
    row, column, live = rows[:, None], columns.index[None, :], columns.live[None, :]
    if STORED == 32:
        words = tl.load(at(m, expert, 0, row * width + column >> 16 // BITS), live, other=0)
    else:
        words = tl.zeros((rows.numel, column.numel), tl.int32)
        for i in tl.static_range(BITS // STORED):
            part = tl.load(at(m, expert, row, column * (BITS // STORED) + i), live, other=0)
            words |= (part.to(tl.int32) & 2**STORED - 1) << STORED * i
    return words


@triton.jit
def tile_channels(product: Product, tile: Tile) -> tl.tensor:
    """Those past the edge repeat the last, which spares each load a mask. Their sums are never stored."""
    return tl.minimum(tile.n0 + tl.arange(0, product.BLOCK_N), tile.n_end - 1)


@triton.jit
def read_spans(
    product: Product, tile: Tile, m: Matrix, channels: tl.tensor, k0: tl.tensor, GROUP: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A step's items, `[channels, spans]` under junk, where `GROUP` weights share one.

    Items of 4 bits share each byte between two channels.
    """
    SHARING: tl.constexpr = 2 if BITS == 4 else 1
    WIDE: tl.constexpr = BITS * SHARING
    SPANS: tl.constexpr = product.BLOCK_K // SPAN
    offs_k, width = tl.arange(0, SPANS) * SPAN, product.weights.K // GROUP
    groups = Axis(((k0 + offs_k).to(tl.uint32) // GROUP).to(tl.int32), k0 + offs_k < product.weights.K)
    words = _load_items(m, tile.expert, channels // SHARING, groups, width, WIDE)

    # An item's place in its word repeats every 8 channels. An `opaque` with a value for each channel would be large
    # enough to impose its own layout, and so send the unpacked tile through shared memory after all.
    channel = tl.arange(0, 8)[:, None]
    starts = channel % SHARING * BITS + tl.zeros((8, SPANS), tl.int32)
    if m.ptr.dtype.element_ty == tl.int32:
        # Where a step takes whole words, it is the same at every step too.
        columns = groups.index if product.BLOCK_K // GROUP * WIDE % 32 else offs_k // GROUP
        starts += (channel // SHARING * width + columns[None, :]) * WIDE & 31
    starts = opaque(starts, m.ptr.to(tl.pointer_type(tl.int32)), product.N)
    return (words.reshape(product.BLOCK_N // 8, 8, SPANS) >> starts.reshape(1, 8, SPANS)).reshape(words.shape)


@triton.jit
def read_words(product: Product, tile: Tile, channels: tl.tensor, k0: tl.tensor) -> tl.tensor:
    """A step's codes, `[channels, BLOCK_K / 8]`."""
    # Counted in spans, so that Triton sees that a span's four words are one aligned load.
    width = product.weights.K // SPAN * 4
    index = k0 // SPAN * 4 + tl.arange(0, product.BLOCK_K // 8)
    return _load_items(product.weights.codes, tile.expert, channels, Axis(index, index < width), width, 32)


@triton.jit
def as_operand(product: Product, pairs: tl.tuple) -> tl.tensor:
    """`[channels, BLOCK_K]` from the values of each word's four pairs, each `[..., words, 2]`."""
    weights = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    weights = weights.reshape(product.BLOCK_N, product.BLOCK_K)
    if product.weights.REORDERED:
        weights = reordered(weights)
    if product.weights.codes.ptr.dtype.element_ty != tl.int32 and not INTERPRETED:
        # For sm_100, Triton 3.6 would fold the reordering of codes read in bytes into a shared layout, and crash.
        weights = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [weights], weights.dtype, is_pure=True, pack=1)
    return weights
