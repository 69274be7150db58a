"""4-bit weights whose rows run along K, `[experts, N, K / 2]` bytes, in the portable pipeline.

Scales and zeros are *items* of up to 16 bits. Triton pipelines no load of under 4 bytes, so where their layout allows,
each item is cut from an aligned word.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix, at, matrix
from ...core.numerics import INTERPRETED, widen
from ...core.plan import misalignment
from ..product import Product
from ..reorder import RUN, reordered
from ..tile import Tile
from .gptq import opaque
from .qserve import as_words

STEP = 128
"""The shortest that gives each thread a word of scales to load."""


class Coding(NamedTuple):
    """What a format's codes and scales mean."""

    factors: Constant
    """`factors(stored, DTYPE)`: what multiplies the codes, from the scales as integers."""
    pairs: Constant
    """`pairs(words, factors, *zeros)`: the values of nibbles `i` and `i + 4`, along a new last axis, for each `i`."""
    SHORTFALL: Constant = 1.0
    """The factor by which those are too small, which the sums make up."""


class _Items(NamedTuple):
    matrix: Matrix
    words: Any
    """The same memory, with each expert's as one row, or `()`."""


def as_integers(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.uint8 if scales.element_size() == 1 else torch.int16)


def _fits_words(tensor: torch.Tensor) -> bool:
    size = tensor.shape[-2:].numel() * tensor.element_size()
    return tensor.is_contiguous() and misalignment(tensor) == 0 and 0 < size < 2**31 and size % 4 == 0


def _items(tensor: torch.Tensor) -> _Items:
    integers = as_integers(tensor)
    return _Items(matrix(integers), next(map(as_words, filter(_fits_words, (integers, integers.mT))), ()))


@triton.jit
def _channels(product: Product, tile: Tile) -> tl.tensor:
    """Those past the edge repeat the last, which spares each load a mask. Their sums are never stored."""
    return tl.minimum(tile.n0 + tl.arange(0, product.BLOCK_N), tile.n_end - 1)


@triton.jit
def _read_items(
    product: Product, tile: Tile, items: _Items, channels: tl.tensor, k0: tl.tensor, SHARING: tl.constexpr
) -> tl.tensor:
    """A step's items under junk, `[channels, groups or runs]`. So many channels share each stored value."""
    GROUP: tl.constexpr = product.weights.GROUP
    BITS: tl.constexpr = items.matrix.ptr.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = product.BLOCK_K // min(GROUP, RUN)
    offs_k = tl.arange(0, COUNT)[None, :] * min(GROUP, RUN)
    rows, groups = (channels // SHARING)[:, None], ((k0 + offs_k).to(tl.uint32) // GROUP).to(tl.int32)
    # An item's place in its word repeats every 8 channels. An `opaque` with a value for each channel would be large
    # enough to impose its own layout, and so send the unpacked tile through shared memory after all.
    channel = tl.arange(0, 8)[:, None]
    starts = channel % SHARING * (BITS // SHARING) + tl.zeros((8, COUNT), tl.int32)
    if len(items.words) == 0:
        words = tl.load(at(items.matrix, tile.expert, rows, groups), k0 + offs_k < product.K, other=0).to(tl.int32)
    else:
        index = rows * items.matrix.stride_row + groups * items.matrix.stride_column
        words = tl.load(at(items.words, tile.expert, 0, index >> 16 // BITS), k0 + offs_k < product.K, other=0)
        # Where a step takes whole words, it is the same at every step too.
        columns = groups if product.BLOCK_K // GROUP * BITS % 32 else offs_k // GROUP
        starts += (channel // SHARING * items.matrix.stride_row + columns * items.matrix.stride_column) * BITS & 31
    starts = opaque(starts, items.matrix.ptr.to(tl.pointer_type(tl.int32)), product.N)
    return (words.reshape(product.BLOCK_N // 8, 8, COUNT) >> starts.reshape(1, 8, COUNT)).reshape(*words.shape, 1)


@triton.jit
def _read_words(product: Product, tile: Tile, channels: tl.tensor, k0: tl.tensor) -> tl.tensor:
    """A step's codes, `[channels, BLOCK_K / 8]`."""
    # Counted in runs, so that Triton sees that a run's four words are one aligned load.
    width = product.K // RUN * 4
    rows, index = channels[:, None], (k0 // RUN * 4 + tl.arange(0, product.BLOCK_K // 8))[None, :]
    if product.weights.codes.ptr.dtype.element_ty == tl.int32:
        words = tl.load(at(product.weights.codes, tile.expert, 0, rows * width + index), index < width, other=0)
    else:
        words = tl.zeros((rows.numel, index.numel), tl.int32)
        for i in tl.static_range(4):
            part = tl.load(at(product.weights.codes, tile.expert, rows, index * 4 + i), index < width, other=0)
            words |= part.to(tl.int32) << 8 * i
    return words


@triton.jit
def in_order(pairs: tl.tuple, CHANNELS: tl.constexpr) -> tl.tensor:
    """`[channels, k]` from the values of each word's four pairs."""
    weights = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return weights.reshape(CHANNELS, weights.numel // CHANNELS)


@triton.jit
def _read(product: Product, tile: Tile, channels: tl.tensor, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    stored = _read_items(product, tile, product.weights.scales, channels, k0, 1)
    factors = product.weights.factors(
        stored.to(product.weights.scales.matrix.ptr.dtype.element_ty), product.weights.DTYPE
    )
    words = _read_words(product, tile, channels, k0)
    words = words.reshape(product.BLOCK_N, stored.shape[1], words.shape[1] // stored.shape[1])
    if product.weights.zeros is None:
        pairs = product.weights.pairs(words, factors)
    else:
        pairs = product.weights.pairs(
            words, factors, _read_items(product, tile, product.weights.zeros, channels, k0, 2) & 15
        )
    weights = in_order(pairs, product.BLOCK_N)
    if product.weights.REORDERED:
        weights = reordered(weights)
    if product.weights.codes.ptr.dtype.element_ty != tl.int32 and not INTERPRETED:
        # For sm_100, Triton 3.6 would fold the reordering of codes read in bytes into a shared layout, and crash.
        weights = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [weights], weights.dtype, is_pure=True, pack=1)
    return weights


@triton.jit
def _arrange(product: Product, acc: tl.tensor) -> tl.tensor:
    return widen(acc.T) * product.weights.SHORTFALL


class Nibbles(NamedTuple):
    codes: Matrix
    scales: _Items
    zeros: _Items | None
    GROUP: Constant
    DTYPE: Constant
    factors: Constant
    pairs: Constant
    SHORTFALL: Constant
    REORDERED: Constant = True
    """Whether a step comes in the order of `reorder.py`. A dot is slow on any other."""
    UNPACKS: Constant = True
    prepare: Constant = _channels
    read: Constant = _read
    arrange: Constant = _arrange

    @classmethod
    def of(
        cls,
        coding: Coding,
        group: int,
        dtype: torch.dtype,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: Any = None,
    ) -> "Nibbles":
        words = as_words(codes) if _fits_words(codes) else matrix(codes)
        half = tl.bfloat16 if dtype == torch.bfloat16 else tl.float16
        return cls(words, _items(scales), None if zeros is None else _items(zeros), group, half, *coding)
