"""The Gluon decode product for shuffled 4-bit weights.

A thread loads 16 bytes: eight values of `k` for four channels. The order of `k` within a dot is free, so it keeps all
eight, and loads the same eight activations. Scales are applied to each group's sum, which is cheaper than to weights.
"""

import math
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..core.overlap import prefetch
from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.gptq_unpack import zero_position
from ..gemm.split_k import join_splits
from .gptq_kernels import GptqArgs, finish, plan_activations, shape_of
from .schedule import require_aligned, unit_of_work
from .stream import (
    WARP_K,
    accumulate,
    axis,
    launch_stream,
    mma_layout,
    multiply,
    output_indices,
    sum_warps,
    tile_layout,
)

_CHUNK = gl.constexpr(32)  # The values of `k` that one load of weights covers.
_LINE = gl.constexpr(16)  # Words for each prefetch. One for every 32 was 6% slower on an H100.


class _Context(NamedTuple):
    """What the steps need. The tensors of pointers are at step 0, the single ones at the program's first channel."""

    activations: gl.tensor
    words: gl.tensor
    weight_ptr: gl.tensor
    zeros_ptr: gl.tensor
    scales_ptr: gl.tensor
    N: gl.tensor
    K: gl.tensor
    AWQ: gl.constexpr
    GROUP: gl.constexpr
    SPAN: gl.constexpr


@gluon.jit
def _prefetch(context: gl.tuple, step: gl.tensor) -> None:
    WARPS_K: gl.constexpr = context.words.shape[0]
    WARPS_N: gl.constexpr = context.words.shape[2] // 32
    LINES: gl.constexpr = WARPS_N * 32 // _LINE
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS_K * WARPS_N], [0])
    line = gl.arange(0, 16 * WARPS_K * LINES, LAYOUT)
    row = gl.minimum(step * (16 * WARPS_K) + line // LINES, context.K // 8 - 1)
    prefetch(context.weight_ptr + (row * context.N + line % LINES * _LINE), True)
    # For a warp's channels, each group has two sectors of scales and part of one of zeros.
    lane = gl.arange(0, 32 * WARPS_K * WARPS_N, LAYOUT)
    k = gl.minimum((step * WARPS_K + lane // (32 * WARPS_N)) * WARP_K + lane % 4 * _CHUNK, context.K - 1)
    at = k.to(gl.uint32) // context.GROUP * context.N + lane // 16 % (2 * WARPS_N) * 16
    scales, zeros = context.scales_ptr + at, context.zeros_ptr + (at >> 3)
    prefetch(gl.where(lane % 8 < 4, scales.to(gl.int64), zeros.to(gl.int64)), True)


@gluon.jit
def _load(context: gl.tuple, step: gl.tensor, end: gl.tensor) -> gl.tuple:
    """A step's words and activations by chunk, and its scales and zeros by span."""
    WARPS_K: gl.constexpr = context.words.shape[0]
    BLOCK_N: gl.constexpr = context.words.shape[2]
    WORDS: gl.constexpr = context.words.type.layout
    TOKENS: gl.constexpr = context.activations.type.layout
    SCALES: gl.constexpr = tile_layout(WARPS_K, BLOCK_N // 32, 1, 4)
    ZEROS: gl.constexpr = tile_layout(WARPS_K, BLOCK_N // 32, 1, 1)
    N = context.N
    first = step * (WARPS_K * WARP_K)
    warps = min(end * WARPS_K, context.K // WARP_K) - step * WARPS_K
    words: gl.tuple = ()
    activations: gl.tuple = ()
    scales: gl.tuple = ()
    zeros: gl.tuple = ()
    for k in gl.static_range(0, WARP_K, _CHUNK):
        at = (step * (WARPS_K * WARP_K // 8) + k // 8) * N
        words += (gl.load(context.words + at, axis(WARPS_K, 0, WORDS) < warps, cache_modifier=".cg"),)
    for k in gl.static_range(0, WARP_K, context.SPAN):
        warp = axis(WARPS_K, 0, SCALES)
        at = (first + k + warp * WARP_K).to(gl.uint32) // context.GROUP * N
        scales += (gl.load(context.scales_ptr + axis(BLOCK_N, 2, SCALES) + at.to(gl.int32), warp < warps, other=0),)
        warp = axis(WARPS_K, 0, ZEROS)
        at = (first + k + warp * WARP_K).to(gl.uint32) // context.GROUP * (N >> 3)
        zeros += (gl.load(context.zeros_ptr + axis(BLOCK_N // 4, 2, ZEROS) // 2 + at.to(gl.int32), warp < warps),)
    for k in gl.static_range(0, WARP_K, _CHUNK):
        activations += (gl.load(context.activations + first + k, axis(WARPS_K, 0, TOKENS) < warps, other=0),)
    return words, activations, scales, zeros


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
def _multiply(context: gl.tuple, loaded: gl.tuple, acc: gl.tensor) -> gl.tensor:
    WARPS_K: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[2]
    MMA: gl.constexpr = acc.type.layout
    CHUNKS: gl.constexpr = context.SPAN // _CHUNK
    for span in gl.static_range(WARP_K // context.SPAN):
        zeros = _zeros_by_channel(loaded[3][span], context.AWQ)
        part = gl.zeros(acc.shape, gl.float32, MMA)
        for chunk in gl.static_range(span * CHUNKS, (span + 1) * CHUNKS):
            words, a = _by_row(loaded[0][chunk]), loaded[1][chunk]
            weights = _unpack(words, _per_row(zeros, words), a)
            a = a.reshape(WARPS_K, 4, 4, 2, BLOCK_M).permute(0, 2, 1, 3, 4).reshape(WARPS_K, _CHUNK, BLOCK_M)
            part = multiply(weights, a, part)
        acc += part * _per_row(loaded[2][span].to(gl.float32), part)
    return acc


@gluon.jit(do_not_specialize=["M", "splits", "lead", "early"])
def gptq_stream_kernel(
    a_ptr: gl.tensor,  # [M, K]
    stride_am: gl.tensor,
    weight_ptr: gl.tensor,  # [K/8, N]
    zeros_ptr: gl.tensor,  # [K/GROUP, N/8]
    scales_ptr: gl.tensor,  # [K/GROUP, N]
    out_ptr: gl.tensor,  # [M, N]
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    lead: gl.tensor,
    early: gl.tensor,
    AWQ: gl.constexpr,
    GROUP: gl.constexpr,
    SPAN: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    WARPS_K: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    MMA: gl.constexpr = mma_layout(WARPS_K, BLOCK_N // 32)
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    WORDS: gl.constexpr = tile_layout(WARPS_K, BLOCK_N // 32, 4, 4)
    m0, n0, first, end = unit_of_work(M, N, gl.cdiv(K, WARPS_K * WARP_K), splits, BLOCK_M, BLOCK_N)
    tokens = gl.minimum(m0 + axis(BLOCK_M, 2, TOKENS), M - 1).to(gl.int64)
    activations = a_ptr + tokens * stride_am + (axis(WARPS_K, 0, TOKENS) * WARP_K + axis(_CHUNK, 1, TOKENS))
    word_rows = axis(WARPS_K, 0, WORDS) * (WARP_K // 8) + axis(4, 1, WORDS)
    words = weight_ptr + (word_rows * N + n0 + axis(BLOCK_N, 2, WORDS))
    at_n0 = weight_ptr + n0, zeros_ptr + n0 // 8, scales_ptr + n0
    acc = accumulate(
        gl.zeros((WARPS_K, BLOCK_N, BLOCK_M), gl.float32, MMA),
        _Context(activations, words, *at_n0, N, K, AWQ, GROUP, SPAN),
        (a_ptr, stride_am, M, K), first, end, lead, early, _prefetch, _load, _multiply, STAGES, PDL,
    )  # fmt: skip
    by_channel = acc.reshape(WARPS_K, 2, BLOCK_N // 32, 2, 8, BLOCK_M).permute(0, 5, 2, 4, 1, 3)
    total = sum_warps(by_channel.reshape(WARPS_K, BLOCK_M, BLOCK_N))
    rows, columns = output_indices(WARPS_K, BLOCK_M, BLOCK_N)
    live = m0 + rows < M
    destination = (out_ptr, N, m0 + rows, n0 + columns)
    join_splits(total, rows * BLOCK_N + columns, live, partials_ptr, counters_ptr, splits, finish, destination)


def plan_stream(plan: Plan, problem: Problem, args: GptqArgs, config: Config) -> None:
    a = plan_activations(plan, problem, args)
    require_aligned(a, args.weight, args.zeros, args.scales)
    launch_stream(
        *(plan, gptq_stream_kernel, shape_of(problem), config, torch.float32),
        *(a, a.stride(0), args.weight, args.zeros, args.scales, args.out),
        AWQ=problem.awq,
        GROUP=problem.group,
        SPAN=math.gcd(problem.group, WARP_K.value),
    )
