"""Unpacking QServe weights in Triton.

A 512-byte tile is laid out as an int8 tensor-core operand already. With 32 channels to a warp, low nibbles in the upper
half of the dot's rows and high nibbles in the lower, each thread unpacks the 16 bytes that it read and no value moves.
"""

import triton
import triton.language as tl

from ..core.numerics import INTERPRETED
from .qserve import QSERVE_GROUP

_GROUP = tl.constexpr(QSERVE_GROUP)


@triton.jit
def _load_words(
    ptr: tl.tensor, index: tl.tensor, live: tl.tensor, width: tl.tensor, stride_row: tl.tensor, stride_column: tl.tensor
) -> tl.tensor:
    """Words of an int8 matrix of `width` columns, read as one flat run. An aligned, contiguous one comes as int32."""
    if ptr.dtype.element_ty == tl.int32:
        words = tl.load(ptr + index, live, other=0)
    else:
        first = ptr + index * 4 // width * stride_row + index * 4 % width * stride_column
        words = tl.zeros(index.shape, tl.int32)
        for i in tl.static_range(4):
            words |= (tl.load(first + tl.cast(stride_column, tl.int64) * i, live, other=0).to(tl.int32) & 255) << 8 * i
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
def weight_tile(
    kernel: tl.tuple,
    zeros: tl.tuple,
    scales: tl.tuple,
    n0: tl.tensor,
    k0: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PER_GROUP: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """int8 `[BLOCK_N, BLOCK_K]`, in the dot's order of rows. Each tuple is a pointer and two strides."""
    runs = (n0 // 32 + tl.arange(0, BLOCK_N // 32))[:, None]
    along = (k0 * 4 + tl.arange(0, BLOCK_K * 4))[None, :]
    live = runs < N // 32
    if not EVEN_K:
        live &= along < K * 4
    codes = nibbles_by_row(
        _load_words(kernel[0], runs.to(tl.int64) * K * 4 + along, live, K // 2, kernel[1], kernel[2])
    )
    if PER_GROUP:
        GROUPS: tl.constexpr = (BLOCK_K + _GROUP - 1) // _GROUP
        groups = (tl.arange(0, GROUPS) + k0 // _GROUP)[:, None]
        columns = (n0 // 4 + tl.arange(0, BLOCK_N // 4))[None, :]
        index = groups.to(tl.int64) * (N // 32 * 8) + columns
        present = columns < N // 32 * 8
        if not EVEN_K:
            present &= groups < K // _GROUP
        scale = bytes_by_row(_load_words(scales[0], index, present, N, scales[1], scales[2]))
        zero = bytes_by_row(_load_words(zeros[0], index, present, N, zeros[1], zeros[2]))
        words = scale_bytes(codes.reshape(BLOCK_N, GROUPS, BLOCK_K // GROUPS // 4), scale, zero)
    else:
        words = low_nibbles(codes)
    return as_int8(words).reshape(BLOCK_N, BLOCK_K)
