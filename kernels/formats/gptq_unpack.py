"""Unpacking GPTQ weights in Triton.

Values travel in *pairs*: an int32 with the code of an even `k` at the bottom of its low half and the next code at the
bottom of its high half, under junk. A pair becomes two half values in three instructions, and fills one register of a
tensor-core operand.
"""

import triton
import triton.language as tl

from ..core.numerics import INTERPRETED, cast, widen


@triton.constexpr_function
def _scale_pair_assembly(bits: int, bf16: bool) -> str:
    """Sets a code into the mantissa of 1024 (128 in bf16), takes away the zero set likewise, and scales."""
    code = f"lop3.b32 t, $2, {((1 << bits) - 1) * 0x10001}, {0x43004300 if bf16 else 0x64006400}, 0xea;"
    if bf16:  # Before Hopper bf16 has nothing but fma.
        scaled = "mov.b32 c, 0xbf80bf80; fma.rn.bf16x2 t, $3, c, t; mov.b32 c, 0x80008000; fma.rn.bf16x2 t, t, $4, c;"
    else:
        scaled = "sub.f16x2 t, t, $3; mul.f16x2 t, t, $4;"
    return f"{{ .reg .b32 t, c; {code} {scaled} mov.b32 {{$0, $1}}, t; }}"


@triton.jit
def _scaled(codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return cast(((codes & (1 << BITS) - 1) - zeros).to(tl.float32) * widen(scales), scales.dtype)


@triton.jit
def scale_pairs(pairs: tl.tensor, zeros: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`(code − zero) · scale` for both codes of each pair, rounded once, along a new last axis."""
    if INTERPRETED:
        even, odd = _scaled(pairs, zeros, scales, BITS), _scaled(pairs >> 16, zeros, scales, BITS)
    else:
        BF16: tl.constexpr = scales.dtype == tl.bfloat16
        zero_pairs = zeros * 0x10001 + (0x43004300 if BF16 else 0x64006400)
        scale_twice = scales.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
        even, odd = tl.inline_asm_elementwise(
            _scale_pair_assembly(BITS, BF16),
            "=h,=h,r,r,r",
            [pairs, zero_pairs, scale_twice],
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
def shifts_of(
    offs_n: tl.tensor, int32_ptr: tl.tensor, N: tl.tensor, BITS: tl.constexpr, AWQ: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What `weight_tile` needs at every step: the pairs of a word, counted, and where in its word each zero starts."""
    pair = opaque(tl.arange(0, 16 if BITS == 3 else 16 // BITS), int32_ptr, N)
    zero_shift = opaque(zero_position(offs_n, BITS, AWQ) % 32, int32_ptr, N)
    return pair[None, None, :], by_row(zero_shift[None, :], WARPS)


@triton.jit
def _load_rows(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, live: tl.tensor, WARPS: tl.constexpr
) -> tl.tensor:
    at = rows.to(tl.int64)[:, None] * matrix[1] + columns.to(tl.int64)[None, :] * matrix[2]
    return by_row(tl.load(matrix[0] + at, live, other=0), WARPS)


@triton.jit
def _live(offs_n: tl.tensor, offs_k: tl.tensor, N: tl.tensor, K: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    live = (offs_n < N)[None, :]
    if not EVEN_K:
        live &= (offs_k < K)[:, None]
    return live


@triton.jit
def weight_tile(
    weight: tl.tuple,
    zeros: tl.tuple,
    scales: tl.tuple,
    groups_ptr: tl.tensor,
    stride_groups: tl.tensor,
    shifts: tl.tuple,
    offs_n: tl.tensor,
    step: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    AWQ: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """Half `[channels, BLOCK_K]`, in the order of `by_row` unless `WARPS` is 0. A matrix is a pointer and two strides.

    One row of scales is loaded for each `SPAN` values of `k`.
    """
    BLOCK_N: tl.constexpr = offs_n.shape[0]
    pair, zero_shift = shifts
    PER_UNIT: tl.constexpr = 2 * pair.shape[2]
    units = step * (BLOCK_K // PER_UNIT) + tl.arange(0, BLOCK_K // PER_UNIT)
    live = _live(offs_n, units * PER_UNIT, N, K, EVEN_K)
    if BITS == 3:
        first = _load_rows(weight, units * 3, offs_n, live, WARPS)
        second = _load_rows(weight, units * 3 + 1, offs_n, live, WARPS)
        pairs = _three_bit_pairs(
            (first, second, _load_rows(weight, units * 3 + 2, offs_n, live, WARPS)), pair, SHUFFLED
        )
    elif SHUFFLED and BITS != 8:
        pairs = _load_rows(weight, units, offs_n, live, WARPS) >> pair * BITS
    else:
        pairs = _spread(_load_rows(weight, units, offs_n, live, WARPS) >> pair * (2 * BITS), BITS)

    offs_k = step * BLOCK_K + tl.arange(0, BLOCK_K // SPAN) * SPAN
    if groups_ptr is not None:
        groups = tl.load(groups_ptr + offs_k.to(tl.int64) * stride_groups, offs_k < K, other=0)
    else:
        groups = (offs_k.to(tl.uint32) // GROUP).to(tl.int32)
    present = _live(offs_n, offs_k, N, K, EVEN_K)
    scale = _load_rows(scales, groups, offs_n, present, WARPS)
    position = zero_position(offs_n, BITS, AWQ)
    zero = _load_rows(zeros, groups, position // 32, present, WARPS)
    if BITS == 3:
        straddles = present & (position % 32 > 29)[None, :]
        zero = bits_from(zero, _load_rows(zeros, groups, position // 32 + 1, straddles, WARPS), zero_shift)
    else:
        zero >>= zero_shift
    zero = (zero & (1 << BITS) - 1) + (0 if AWQ else 1)

    if SPAN == 1:
        weights = _scaled(tl.join(pairs, pairs >> 16).reshape(BLOCK_N, BLOCK_K, 1), zero, scale, BITS)
    else:
        weights = scale_pairs(pairs.reshape(BLOCK_N, BLOCK_K // SPAN, SPAN // 2), zero, scale, BITS)
    return weights.reshape(BLOCK_N, BLOCK_K)
