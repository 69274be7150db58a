"""Shuffled 4-bit GPTQ weights in the streaming pipeline.

A thread loads 16 bytes: eight values of `k` for four channels. The order of `k` within a dot is free, so it keeps all
eight, and loads the same eight activations. Scales are applied to each group's sum, which is cheaper than to weights.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.overlap import prefetch
from ..product import Product
from ..stream import WARP_K, axis, live_warps, multiply, tile_layout, token_rows
from ..tile import Tile
from .gptq import zero_position

_CHUNK = gl.constexpr(32)  # The values of `k` that one load of weights covers.
_LINE = gl.constexpr(16)  # Words for each prefetch. One for every 32 was 6% slower on an H100.


@gluon.jit
def _prepare(product: Product, tile: Tile, acc: gl.tensor) -> gl.tuple:
    """Pointers to the tokens and the words of step 0."""
    WARPS_K: gl.constexpr = acc.shape[0]
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, acc.type.layout, 8)
    WORDS: gl.constexpr = tile_layout(WARPS_K, product.BLOCK_N // 32, 4, 4)
    tokens = token_rows(product, tile, TOKENS) + (axis(WARPS_K, 0, TOKENS) * WARP_K + axis(_CHUNK, 1, TOKENS))
    rows = axis(WARPS_K, 0, WORDS) * (WARP_K // 8) + axis(4, 1, WORDS)
    return tokens, product.weights.words + (rows * product.N + tile.n0 + axis(product.BLOCK_N, 2, WORDS))


@gluon.jit
def _prefetch(product: Product, tile: Tile, prepared: gl.tuple, step: gl.tensor) -> None:
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    WARPS_N: gl.constexpr = product.BLOCK_N // 32
    LINES: gl.constexpr = WARPS_N * 32 // _LINE
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS_K * WARPS_N], [0])
    line = gl.arange(0, 16 * WARPS_K * LINES, LAYOUT)
    row = gl.minimum(step * (16 * WARPS_K) + line // LINES, product.K // 8 - 1)
    prefetch(product.weights.words + tile.n0 + (row * product.N + line % LINES * _LINE), True)
    # For a warp's channels, each group has two sectors of scales and part of one of zeros.
    lane = gl.arange(0, 32 * WARPS_K * WARPS_N, LAYOUT)
    k = gl.minimum((step * WARPS_K + lane // (32 * WARPS_N)) * WARP_K + lane % 4 * _CHUNK, product.K - 1)
    at = k.to(gl.uint32) // product.weights.GROUP * product.N + lane // 16 % (2 * WARPS_N) * 16
    scales, zeros = product.weights.scales + tile.n0 + at, product.weights.zeros + tile.n0 // 8 + (at >> 3)
    prefetch(gl.where(lane % 8 < 4, scales.to(gl.int64), zeros.to(gl.int64)), True)


@gluon.jit
def _load(product: Product, tile: Tile, prepared: gl.tuple, step: gl.tensor) -> gl.tuple:
    """A step's words and tokens by chunk, and its scales and zeros by span."""
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    GROUP: gl.constexpr = product.weights.GROUP
    SCALES: gl.constexpr = tile_layout(WARPS_K, product.BLOCK_N // 32, 1, 4)
    ZEROS: gl.constexpr = tile_layout(WARPS_K, product.BLOCK_N // 32, 1, 1)
    tokens_ptr, words_ptr = prepared
    TOKENS: gl.constexpr = tokens_ptr.type.layout
    WORDS: gl.constexpr = words_ptr.type.layout
    scales_ptr = product.weights.scales + tile.n0 + axis(product.BLOCK_N, 2, SCALES)
    zeros_ptr = product.weights.zeros + tile.n0 // 8 + axis(product.BLOCK_N // 4, 2, ZEROS) // 2
    first, warps = step * product.BLOCK_K, live_warps(product, tile, step)
    words: gl.tuple = ()
    tokens: gl.tuple = ()
    scales: gl.tuple = ()
    zeros: gl.tuple = ()
    for k in gl.static_range(0, WARP_K, _CHUNK):
        at = (step * (product.BLOCK_K // 8) + k // 8) * product.N
        words += (gl.load(words_ptr + at, axis(WARPS_K, 0, WORDS) < warps, cache_modifier=".cg"),)
    for k in gl.static_range(0, WARP_K, product.weights.SPAN):
        warp = axis(WARPS_K, 0, SCALES)
        at = (first + k + warp * WARP_K).to(gl.uint32) // GROUP * product.N
        scales += (gl.load(scales_ptr + at.to(gl.int32), warp < warps, other=0),)
        warp = axis(WARPS_K, 0, ZEROS)
        at = (first + k + warp * WARP_K).to(gl.uint32) // GROUP * (product.N >> 3)
        zeros += (gl.load(zeros_ptr + at.to(gl.int32), warp < warps),)
    for k in gl.static_range(0, WARP_K, _CHUNK):
        tokens += (gl.load(tokens_ptr + first + k, axis(WARPS_K, 0, TOKENS) < warps, other=0),)
    return words, tokens, scales, zeros


@gluon.jit
def _by_row(tile: gl.tensor) -> gl.tensor:
    """`[warps along K, any, channels]` to `[warps along K, rows of the dot, any]`."""
    WARPS_K: gl.constexpr = tile.shape[0]
    COUNT: gl.constexpr = tile.shape[1]
    CHANNELS: gl.constexpr = tile.shape[2]
    rows = tile.reshape(WARPS_K, COUNT, CHANNELS // 32, 8, 2, 2).permute(0, 4, 2, 5, 3, 1)
    return rows.reshape(WARPS_K, CHANNELS, COUNT)


@gluon.jit
def _per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """`[warps along K, 1, channels]`, ready to broadcast along the rows of `like`."""
    rows = _by_row(values).reshape(like.shape[0], like.shape[1])
    return gl.convert_layout(rows, gl.SliceLayout(2, like.type.layout), assert_trivial=True)[:, :, None]


@gluon.constexpr_function
def _unpack_assembly(bf16: bool) -> str:
    """A word's eight `code − zero`. Codes are set into the mantissa of 1024, or in bf16 of 128."""
    if bf16:
        pairs = [
            f"shr.b32 t, $8, {4 * j}; lop3.b32 t, t, 0x000f000f, 0x43004300, 0xea; sub.bf16x2 t, t, $9;"
            for j in range(4)
        ]
    else:
        # fp16's mantissa has room for the second nibble where it is, and a factor of 1/16 saves shifting it.
        low = "lop3.b32 t, w, 0x000f000f, 0x64006400, 0xea; sub.f16x2 t, t, $9;"
        high = "lop3.b32 t, w, 0x00f000f0, 0x64006400, 0xea; fma.rn.f16x2 t, t, c, $10;"
        pairs = [f"mov.b32 c, 0x2c002c00; mov.b32 w, $8; {low}", high, f"shr.b32 w, w, 8; {low}", high]
    body = " ".join(f"{pair} mov.b32 p{j}, t;" for j, pair in enumerate(pairs))
    results = " ".join(f"mov.b32 {{${2 * j}, ${2 * j + 1}}}, p{j};" for j in range(4))
    return f"{{ .reg .b32 t, w, c, p0, p1, p2, p3; {body} {results} }}"


@gluon.jit
def _unpack(words: gl.tensor, zeros: gl.tensor, a: gl.tensor) -> gl.tensor:
    """`[warps along K, rows, 4 words]` to `[warps along K, rows, 32]`, with `k` in the order pair, word, half."""
    BF16: gl.constexpr = a.dtype == gl.bfloat16
    offset_zeros = zeros * 0x10001 + (0x43004300 if BF16 else 0x64006400)
    minus_64_and_zeros = (zeros * 0x100010).to(gl.uint32) + 0xD400D400
    v = gl.inline_asm_elementwise(
        _unpack_assembly(BF16),
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r",
        [words, offset_zeros, minus_64_and_zeros],
        (a.dtype, a.dtype, a.dtype, a.dtype, a.dtype, a.dtype, a.dtype, a.dtype),
        is_pure=True,
        pack=1,
    )
    even = gl.join(gl.join(v[0], v[4]), gl.join(v[2], v[6]))
    odd = gl.join(gl.join(v[1], v[5]), gl.join(v[3], v[7]))
    return gl.join(even, odd).permute(0, 1, 3, 4, 2, 5).reshape(words.shape[0], words.shape[1], _CHUNK)


@gluon.jit
def _zeros_by_channel(words: gl.tensor, AWQ: gl.constexpr) -> gl.tensor:
    """From the word that holds each thread's four zeros."""
    LAYOUT: gl.constexpr = words.type.layout
    words >>= zero_position(axis(words.shape[2], 2, LAYOUT) * 4, 4, AWQ) % 32
    even = gl.join(words, words >> (4 if AWQ else 8))
    zeros = gl.join(even, even >> (16 if AWQ else 4)).reshape(words.shape[0], 1, words.shape[2] * 4)
    return (zeros & 15) + (0 if AWQ else 1)


@gluon.jit
def _multiply(product: Product, loaded: gl.tuple, acc: gl.tensor) -> gl.tensor:
    WARPS_K: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[2]
    MMA: gl.constexpr = acc.type.layout
    CHUNKS: gl.constexpr = product.weights.SPAN // _CHUNK
    words, tokens, scales, zeros = loaded
    for span in gl.static_range(WARP_K // product.weights.SPAN):
        zero = _zeros_by_channel(zeros[span], product.weights.AWQ)
        part = gl.zeros(acc.shape, gl.float32, MMA)
        for chunk in gl.static_range(span * CHUNKS, (span + 1) * CHUNKS):
            codes, a = _by_row(words[chunk]), tokens[chunk]
            weights = _unpack(codes, _per_row(zero, codes), a)
            a = a.reshape(WARPS_K, 4, 4, 2, BLOCK_M).permute(0, 2, 1, 3, 4).reshape(WARPS_K, _CHUNK, BLOCK_M)
            part = multiply(weights, a, part)
        acc += part * _per_row(scales[span].to(gl.float32), part)
    return acc


@gluon.jit
def _arrange(acc: gl.tensor) -> gl.tensor:
    by_channel = acc.reshape(acc.shape[0], 2, acc.shape[1] // 32, 2, 8, acc.shape[2]).permute(0, 5, 2, 4, 1, 3)
    return by_channel.reshape(acc.shape[0], acc.shape[2], acc.shape[1])


class GptqStream(NamedTuple):
    """The tensors are contiguous."""

    words: Any
    zeros: Any
    scales: Any
    AWQ: Constant
    GROUP: Constant
    SPAN: Constant
    """How many of a warp's `k` share a scale."""
    prepare: Constant = _prepare
    prefetch: Constant = _prefetch
    load: Constant = _load
    multiply: Constant = _multiply
    arrange: Constant = _arrange
