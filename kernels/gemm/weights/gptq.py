"""Unpacking GPTQ weights in Triton.

Values travel in *pairs*: an int32 with the code of an even `k` at the bottom of its low half and the next code at the
bottom of its high half, under junk. A pair becomes two half values in three instructions, and fills one register of a
tensor-core operand.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix, at
from ...core.numerics import INTERPRETED, cast, widen
from ..product import Product
from ..tile import Axis, Tile, channels_of


@triton.constexpr_function
def _scale_pair_assembly(bits: int, bf16: bool) -> str:
    """Sets a code into the mantissa of 1024 (128 in bf16), takes away the zero set likewise, and scales."""
    code = f"lop3.b32 t, $2, {((1 << bits) - 1) * 0x10001}, {0x43004300 if bf16 else 0x64006400}, 0xea;"
    if bf16:  # Before Hopper bf16 has nothing but fma.
        scaled = "mov.b32 c, 0xbf80bf80; fma.rn.bf16x2 t, $3, c, t; mov.b32 c, 0x80008000; fma.rn.bf16x2 t, t, s, c;"
    else:
        scaled = "sub.f16x2 t, t, $3; mul.f16x2 t, t, s;"
    return f"{{ .reg .b32 t, c, s; mov.b32 s, {{$4, $4}}; {code} {scaled} mov.b32 {{$0, $1}}, t; }}"


@triton.jit
def _scaled(codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return cast(((codes & 2**BITS - 1) - zeros).to(tl.float32) * widen(scales), scales.dtype)


@triton.jit
def scale_pairs(pairs: tl.tensor, zeros: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`(code − zero) · scale` for both codes of each pair, rounded once, along a new last axis."""
    if INTERPRETED:
        even, odd = _scaled(pairs, zeros, scales, BITS), _scaled(pairs >> 16, zeros, scales, BITS)
    else:
        BF16: tl.constexpr = scales.dtype == tl.bfloat16
        zero_pairs = zeros * 0x10001 + (0x43004300 if BF16 else 0x64006400)
        even, odd = tl.inline_asm_elementwise(
            _scale_pair_assembly(BITS, BF16),
            "=h,=h,r,r,h",
            [pairs, zero_pairs, scales],
            (scales.dtype, scales.dtype),
            is_pure=True,
            pack=1,
        )
    return tl.join(even, odd)


@triton.jit
def zero_position(n: tl.tensor, BITS: tl.constexpr, AWQ: tl.constexpr) -> tl.tensor:
    """At which bit of a row of zeros that of channel `n` starts."""
    return n // 8 * 32 + n % 8 // 2 * 4 + n % 2 * 16 if AWQ else n * BITS


@triton.jit
def opaque(values: tl.tensor, int32_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`values`, as the result of a load that reads nothing.

    Triton unpacks in the dot's own layout only if all that goes into the operand comes from loads and constants. Given
    a bare `arange`, it sends the unpacked tile through shared memory instead.
    """
    return tl.load(int32_ptr + values, values < -size, other=values)


@triton.jit
def by_row(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """`[any, channels]` to `[rows, any, 1]`, so that the rows that a thread holds in a wgmma are adjacent channels."""
    COUNT: tl.constexpr = tile.shape[0]
    CHANNELS: tl.constexpr = tile.shape[1]
    if WARPS:
        rows = tile.reshape(COUNT, WARPS, 8, CHANNELS // (16 * WARPS), 2).permute(3, 1, 4, 2, 0)
    else:
        rows = tile.T
    return rows.reshape(CHANNELS, COUNT, 1)


@triton.jit
def in_channel_order(acc: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """`[rows, tokens]` to `[tokens, channels]`, undoing `by_row`."""
    CHANNELS: tl.constexpr = acc.shape[0]
    TOKENS: tl.constexpr = acc.shape[1]
    return acc.reshape(CHANNELS // (16 * WARPS), WARPS, 2, 8, TOKENS).permute(4, 1, 3, 0, 2).reshape(TOKENS, CHANNELS)


@triton.jit
def _pick(words: tl.tuple, index: tl.tensor) -> tl.tensor:
    return tl.where(index == 0, words[0], tl.where(index == 1, words[1], words[2]))


@triton.jit
def bits_from(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The 32 bits that start `shift` bits into the word `low` and run on into `high`."""
    return (low.to(tl.uint32) >> shift.to(tl.uint32)).to(tl.int32) | (high << 1 << (31 - shift))


@triton.jit
def _spread(adjacent: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The pair of two adjacent codes."""
    return (adjacent & 0xFFFF) | (adjacent << (16 - BITS) & ~0xFFFF)


@triton.jit
def _three_bit_pairs(words: tl.tuple, pair: tl.tensor, SHUFFLED: tl.constexpr) -> tl.tensor:
    if SHUFFLED:
        leftovers = (words[0] >> 15 & 0x10001) | (words[1] >> 14 & 0x20002) | (words[2] >> 13 & 0x40004)
        pairs = tl.where(pair == 15, leftovers, _pick(words, pair // 5) >> pair % 5 * 3)
    else:
        pairs = _spread(bits_from(_pick(words, pair * 6 // 32), _pick(words, pair * 6 // 32 + 1), pair * 6 % 32), 3)
    return pairs


@triton.jit
def _prepare(product: Product, tile: Tile) -> tl.tuple:
    """The channels, the pairs of a word, counted, and where in its word each zero starts."""
    BITS: tl.constexpr = product.weights.BITS
    channels = channels_of(tile, tl.arange(0, product.BLOCK_N))
    pair = opaque(tl.arange(0, 16 if BITS == 3 else 16 // BITS), product.weights.words.ptr, product.N)
    shift = opaque(zero_position(channels.index, BITS, product.weights.AWQ) % 32, product.weights.words.ptr, product.N)
    return channels, pair[None, None, :], by_row(shift[None, :], product.weights.WARPS)


@triton.jit
def _load_rows(product: Product, tile: Tile, m: Matrix, rows: Axis, columns: Axis) -> tl.tensor:
    live = columns.live[None, :]
    if not product.weights.EVEN_K:
        live &= rows.live[:, None]
    pointers = at(m, tile.expert, rows.index[:, None], columns.index[None, :])
    return by_row(tl.load(pointers, live, other=0), product.weights.WARPS)


@triton.jit
def _read(product: Product, tile: Tile, prepared: tl.tuple, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = product.weights.BITS
    SPAN: tl.constexpr = product.weights.SPAN
    BLOCK_N: tl.constexpr = product.BLOCK_N
    BLOCK_K: tl.constexpr = product.BLOCK_K
    channels, pair, zero_shift = prepared
    # A unit is a word, or three of 3-bit codes.
    PER_UNIT: tl.constexpr = 2 * pair.shape[2]
    units = (k0.to(tl.uint32) // PER_UNIT).to(tl.int32) + tl.arange(0, BLOCK_K // PER_UNIT)
    words: tl.tuple = ()
    for i in tl.static_range(3 if BITS == 3 else 1):
        rows = Axis(units * 3 + i if BITS == 3 else units, units * PER_UNIT < k_end)
        words += (_load_rows(product, tile, product.weights.words, rows, channels),)
    if BITS == 3:
        pairs = _three_bit_pairs(words, pair, product.weights.SHUFFLED)
    elif product.weights.SHUFFLED and BITS != 8:
        pairs = words[0] >> pair * BITS
    else:
        pairs = _spread(words[0] >> pair * (2 * BITS), BITS)

    offs_k = k0 + tl.arange(0, BLOCK_K // SPAN) * SPAN
    if product.weights.groups is not None:
        groups = Axis(tl.load(at(product.weights.groups, 0, 0, offs_k), offs_k < k_end, other=0), offs_k < k_end)
    else:
        groups = Axis((offs_k.to(tl.uint32) // product.weights.GROUP).to(tl.int32), offs_k < k_end)
    scale = _load_rows(product, tile, product.weights.scales, groups, channels)
    position = zero_position(channels.index, BITS, product.weights.AWQ)
    zero = _load_rows(product, tile, product.weights.zeros, groups, Axis(position // 32, channels.live))
    if BITS == 3:
        straddling = Axis(position // 32 + 1, channels.live & (position % 32 > 29))
        zero = bits_from(zero, _load_rows(product, tile, product.weights.zeros, groups, straddling), zero_shift)
    else:
        zero >>= zero_shift
    zero = (zero & 2**BITS - 1) + (0 if product.weights.AWQ else 1)

    if SPAN == 1:
        weights = _scaled(tl.join(pairs, pairs >> 16).reshape(BLOCK_N, BLOCK_K, 1), zero, scale, BITS)
    else:
        weights = scale_pairs(pairs.reshape(BLOCK_N, BLOCK_K // SPAN, SPAN // 2), zero, scale, BITS)
    return weights.reshape(BLOCK_N, BLOCK_K)


@triton.jit
def _arrange(product: Product, acc: tl.tensor) -> tl.tensor:
    return in_channel_order(acc, product.weights.WARPS) if product.weights.WARPS else acc.T


class Gptq(NamedTuple):
    """The format for the portable pipeline. Each tensor may have a leading axis of experts."""

    words: Matrix
    """`[K·BITS/32, N]`"""
    zeros: Matrix
    """`[G, N·BITS/32]`"""
    scales: Matrix
    """`[G, N]`"""
    groups: Any
    """The group of each `k`, or None if they are in order."""
    BITS: Constant
    SHUFFLED: Constant
    AWQ: Constant
    GROUP: Constant
    SPAN: Constant
    """For how many `k` one row of scales is loaded."""
    EVEN_K: Constant
    WARPS: Constant
    """For `by_row`. With 0 the channels stay in order."""
    UNPACKS: Constant = True
    prepare: Constant = _prepare
    read: Constant = _read
    arrange: Constant = _arrange
