"""The Gluon decode product for QServe's weights, whose 16 bytes a thread are two `mma.sync` operands as they lie."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..core.overlap import prefetch, prefetch_runs
from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.qserve_unpack import as_int8, bytes_by_row, low_nibbles, nibbles_by_row, scale_bytes
from ..gemm.split_k import join_splits
from .qserve_kernels import UNSPECIALIZED, QServeArgs, finish, load_scales, shape_of, vector_arguments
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

_STEP_WORDS = gl.constexpr(512)


class _Context(NamedTuple):
    """What the steps need. The tensors of pointers are at step 0, the single ones at the program's first channel."""

    activations: gl.tensor
    words: gl.tensor
    kernel_ptr: gl.tensor
    zeros_ptr: gl.tensor
    scales_ptr: gl.tensor
    N: gl.tensor
    K: gl.tensor
    PER_GROUP: gl.constexpr


@gluon.jit
def _prefetch(context: gl.tuple, step: gl.tensor) -> None:
    WARPS_K: gl.constexpr = context.words.shape[0]
    WARPS_N: gl.constexpr = context.words.shape[1]
    thread = gl.arange(0, 32 * WARPS_K * WARPS_N, gl.BlockedLayout([1], [32], [WARPS_K * WARPS_N], [0]))
    run, group = thread // 32 % WARPS_N, step * WARPS_K + thread // (32 * WARPS_N)
    wanted = (thread % 32 == 0) & (group < context.K // WARP_K)
    prefetch_runs(context.kernel_ptr + (run * context.K * 4 + group * _STEP_WORDS), wanted * (4 * _STEP_WORDS), True)
    if context.PER_GROUP:
        at = gl.minimum(group, context.K // WARP_K - 1) * (context.N // 4) + run * 8
        prefetch(gl.where(thread % 2 == 0, context.scales_ptr, context.zeros_ptr) + at, True)


@gluon.jit
def _load(context: gl.tuple, step: gl.tensor, end: gl.tensor) -> gl.tuple:
    WARPS_K: gl.constexpr = context.words.shape[0]
    WARPS_N: gl.constexpr = context.words.shape[1]
    WORDS: gl.constexpr = context.words.type.layout
    TOKENS: gl.constexpr = context.activations.type.layout
    warps = min(end * WARPS_K, context.K // WARP_K) - step * WARPS_K
    words = gl.load(
        context.words + step * (WARPS_K * _STEP_WORDS), axis(WARPS_K, 0, WORDS) < warps, cache_modifier=".cg"
    )
    loaded: gl.tuple = (
        words,
        gl.load(context.activations + step * (WARPS_K * WARP_K // 4), axis(WARPS_K, 0, TOKENS) < warps, other=0),
    )
    if context.PER_GROUP:
        SCALES: gl.constexpr = tile_layout(WARPS_K, WARPS_N, 1, 1)
        warp = axis(WARPS_K, 0, SCALES)
        at = (step * WARPS_K + warp) * (context.N // 4) + axis(8 * WARPS_N, 2, SCALES)
        loaded += (gl.load(context.scales_ptr + at, warp < warps), gl.load(context.zeros_ptr + at, warp < warps))
    return loaded


@gluon.jit
def per_row(words: gl.tensor, like: gl.tensor) -> gl.tensor:
    rows = bytes_by_row(words.reshape(1, words.numel)).reshape(like.shape[0])
    return gl.convert_layout(rows, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _multiply(context: gl.tuple, loaded: gl.tuple, acc: gl.tensor) -> gl.tensor:
    WARPS_K: gl.constexpr = acc.shape[0]
    BLOCK_N: gl.constexpr = acc.shape[1]
    codes = nibbles_by_row(loaded[0].reshape(WARPS_K * BLOCK_N // 32, _STEP_WORDS))
    if context.PER_GROUP:
        words = scale_bytes(codes, per_row(loaded[2], codes), per_row(loaded[3], codes))
    else:
        words = low_nibbles(codes)
    weights = as_int8(words).reshape(2, WARPS_K, BLOCK_N // 2, WARP_K).permute(1, 0, 2, 3)
    a = as_int8(loaded[1]).permute(0, 1, 3, 4, 2).reshape(WARPS_K, WARP_K, acc.shape[2])
    return multiply(weights.reshape(WARPS_K, BLOCK_N, WARP_K), a, acc)


@gluon.jit(**UNSPECIALIZED)
def qserve_stream_kernel(
    a_ptr: gl.tensor,  # [M, K]
    stride_am: gl.tensor,
    kernel_ptr: gl.tensor,  # [N/32, 4·K] words
    zeros_ptr: gl.tensor,  # [K/128, N/4] words
    scales_ptr: gl.tensor,  # [K/128, N/4] words
    wscales_ptr: gl.tensor,
    stride_wscales: gl.tensor,
    ascales_ptr: gl.tensor,
    stride_ascales: gl.tensor,
    szs_ptr: gl.tensor,
    stride_szs: gl.tensor,
    ssums_ptr: gl.tensor,
    stride_ssums: gl.tensor,
    out_ptr: gl.tensor,  # [M, N]
    stride_om: gl.tensor,
    stride_on: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    lead: gl.tensor,
    early: gl.tensor,
    PER_GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    WARPS_K: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS_N: gl.constexpr = BLOCK_N // 32
    MMA: gl.constexpr = mma_layout(WARPS_K, WARPS_N)
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, MMA, 1)
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS_K, WARPS_N, 1], [2, 1, 0])
    m0, n0, first, end = unit_of_work(M, N, gl.cdiv(K, WARPS_K * WARP_K), splits, BLOCK_M, BLOCK_N)
    tokens = gl.minimum(m0 + axis(BLOCK_M, 2, TOKENS), M - 1).to(gl.int64)
    # As words, since bytes that wait out a step would each get a register.
    rows_of_words = (a_ptr + tokens * stride_am).to(gl.pointer_type(gl.int32))
    activations = rows_of_words + (axis(WARPS_K, 0, TOKENS) * (WARP_K // 4) + axis(WARP_K // 4, 1, TOKENS))
    kernel_ptr += n0 // 32 * K * 4
    along = axis(WARPS_K, 0, WORDS) * _STEP_WORDS + axis(_STEP_WORDS, 2, WORDS)
    words = kernel_ptr + (axis(WARPS_N, 1, WORDS) * K * 4 + along)
    zeros = zeros_ptr + n0 // 4 if PER_GROUP else kernel_ptr
    scales = scales_ptr + n0 // 4 if PER_GROUP else kernel_ptr
    rows, columns = output_indices(WARPS_K, BLOCK_M, BLOCK_N)
    acc = accumulate(
        gl.zeros((WARPS_K, BLOCK_N, BLOCK_M), gl.int32, MMA),
        _Context(activations, words, kernel_ptr, zeros, scales, N, K, PER_GROUP),
        (a_ptr, stride_am, M, K), first, end, lead, early, _prefetch, _load, _multiply, STAGES, PDL,
    )  # fmt: skip
    vectors = wscales_ptr, stride_wscales, ascales_ptr, stride_ascales, szs_ptr, stride_szs, ssums_ptr, stride_ssums
    epilogue = load_scales(vectors, m0 + rows, n0 + columns, M, N)
    by_channel = acc.reshape(WARPS_K, 2, WARPS_N, 16, BLOCK_M).permute(0, 4, 2, 1, 3)
    total = sum_warps(by_channel.reshape(WARPS_K, BLOCK_M, BLOCK_N))
    live = m0 + rows < M
    destination = (epilogue, out_ptr, stride_om, stride_on, m0 + rows, n0 + columns)
    join_splits(total, rows * BLOCK_N + columns, live, partials_ptr, counters_ptr, splits, finish, destination)


def plan_stream(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> None:
    matrices = args.kernel, args.zeros, args.scales_i8
    require_aligned(args.in_feats, *matrices)
    launch_stream(
        *(plan, qserve_stream_kernel, shape_of(problem), config, torch.int32, args.in_feats, args.in_feats.stride(0)),
        *(None if matrix is None else matrix.view(torch.int32) for matrix in matrices),
        *(*vector_arguments(args), args.out, *args.out.stride()),
        PER_GROUP=problem.per_group,
    )
