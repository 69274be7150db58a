"""QServe's products in plain Triton.

A 512-byte tile is laid out as an int8 tensor-core operand already. With 32 channels to a warp, low nibbles in the upper
half of the dot's rows and high nibbles in the lower, each thread unpacks the 16 bytes that it read and no value moves.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.kernels.core.numerics import INTERPRETED, dot
from tilefit.kernels.core.overlap import await_inputs, prefetch
from tilefit.kernels.core.plan import Plan, misalignment
from tilefit.kernels.core.spec import Config, Problem
from tilefit.kernels.packed.formats import QSERVE_GROUP
from tilefit.kernels.packed.schedule import (
    PREFETCH_WORDS,
    Schedule,
    Shape,
    await_writes,
    join_splits,
    release_next,
    unit_of_work,
)
from tilefit.kernels.products.operands import Operands

_GROUP = tl.constexpr(QSERVE_GROUP)


class QServeArgs(NamedTuple):
    in_feats: torch.Tensor
    kernel: torch.Tensor
    wscales: torch.Tensor
    ascales: torch.Tensor
    out: torch.Tensor
    w_szs: torch.Tensor | None = None
    a_ssums: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    scales_i8: torch.Tensor | None = None


def shape_of(problem: Problem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, 4, 1, QSERVE_GROUP)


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
def _nibbles_by_row(words: tl.tensor) -> tl.tensor:
    """`[runs of 32 channels, 4·BLOCK_K]` to `[rows, BLOCK_K/4]`, with four codes in the low nibbles of each word."""
    RUNS: tl.constexpr = words.shape[0]
    TILES: tl.constexpr = words.shape[1] // 128
    words = words.reshape(RUNS, TILES, 8, 4, 2, 2).permute(0, 5, 2, 1, 4, 3)
    return tl.join(words, words >> 4).permute(6, 0, 1, 2, 3, 4, 5).reshape(RUNS * 32, TILES * 8)


@triton.jit
def _bytes_by_row(words: tl.tensor) -> tl.tensor:
    """Group scales or zeros, `[groups, BLOCK_N/4]`, to unsigned values `[rows, groups, 1]`."""
    GROUPS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 8
    spread = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    return spread.reshape(GROUPS, RUNS, 8, 2, 2).permute(3, 1, 4, 2, 0).reshape(RUNS * 32, GROUPS, 1) & 255


@triton.jit
def _in_channel_order(rows: tl.tensor) -> tl.tensor:
    return rows.reshape(2, rows.shape[0] // 32, 16, rows.shape[1]).permute(1, 0, 2, 3).reshape(rows.shape)


@triton.jit
def _scale_bytes(codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """`code · scale + zero` in each byte. Even and odd bytes go apart, so that each carries into an unused one."""
    even = (codes & 0x000F000F) * scales + zeros * 0x00010001
    odd = (codes & 0x0F000F00) * scales + zeros * 0x01000100
    if INTERPRETED:
        words = (even & 0x00FF00FF) | (odd & ~0x00FF00FF)
    else:
        words = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7250;", "=r,r,r", [even, odd], tl.int32, True, 1)
    return words


@triton.jit
def _low_nibbles(codes: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        words = codes & 0x0F0F0F0F
    else:
        # In assembly, or the compiler would mask each byte apart and then put the word together again.
        words = tl.inline_asm_elementwise("and.b32 $0, $1, 0x0f0f0f0f;", "=r,r", [codes], tl.int32, True, 1)
    return words


@triton.jit
def _weight_tile(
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
    codes = _nibbles_by_row(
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
        scale = _bytes_by_row(_load_words(scales[0], index, present, N, scales[1], scales[2]))
        zero = _bytes_by_row(_load_words(zeros[0], index, present, N, zeros[1], zeros[2]))
        words = _scale_bytes(codes.reshape(BLOCK_N, GROUPS, BLOCK_K // GROUPS // 4), scale, zero)
    else:
        words = _low_nibbles(codes)
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(BLOCK_N, BLOCK_K)


@triton.jit
def _load_vector(ptr: tl.tensor, offs: tl.tensor, stride: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(ptr + offs.to(tl.int64) * stride, offs < size).to(tl.float32)


@triton.jit(
    do_not_specialize=["M", "splits", "lead", "stride_wscales", "stride_ascales", "stride_szs", "stride_ssums"],
    do_not_specialize_on_alignment=["wscales_ptr", "ascales_ptr", "szs_ptr", "ssums_ptr"],
)
def qserve_kernel(
    a_ptr: tl.tensor,  # [M, K]
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    kernel_ptr: tl.tensor,  # [N, K/2] bytes
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    zeros_ptr: tl.tensor,  # [K/128, N] bytes
    stride_zg: tl.tensor,
    stride_zn: tl.tensor,
    scales_ptr: tl.tensor,  # [K/128, N] bytes
    stride_sg: tl.tensor,
    stride_sn: tl.tensor,
    wscales_ptr: tl.tensor,
    stride_wscales: tl.tensor,
    ascales_ptr: tl.tensor,
    stride_ascales: tl.tensor,
    szs_ptr: tl.tensor,
    stride_szs: tl.tensor,
    ssums_ptr: tl.tensor,
    stride_ssums: tl.tensor,
    out_ptr: tl.tensor,  # [M, N]
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    splits: tl.tensor,
    lead: tl.tensor,
    PER_GROUP: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m0, n0, first, end = unit_of_work(M, N, tl.cdiv(K, BLOCK_K), splits, BLOCK_M, BLOCK_N)
    if PDL and kernel_ptr.dtype.element_ty == tl.int32:
        if m0 == 0:
            runs = tl.minimum(n0 // 32 + tl.arange(0, BLOCK_N // 32), N // 32 - 1).to(tl.int64)
            last = min(min(first + lead, end) * BLOCK_K, K) * 4 - 1
            for start in range(first * BLOCK_K * 4, last, 32 * PREFETCH_WORDS):
                along = tl.minimum(start + tl.arange(0, 32) * PREFETCH_WORDS, last)
                prefetch(kernel_ptr + runs[:, None] * K * 4 + along[None, :], PDL)
    await_writes(PDL)

    offs_m = m0 + tl.arange(0, BLOCK_M)
    a_rows = a_ptr + offs_m.to(tl.int64)[:, None] * stride_am
    kernel = kernel_ptr, stride_wn, stride_wk
    zeros = (zeros_ptr, stride_zg, stride_zn) if PER_GROUP else kernel
    scales = (scales_ptr, stride_sg, stride_sn) if PER_GROUP else kernel
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.int32)
    for step in tl.range(first, end, num_stages=STAGES):
        offs_k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        wanted = offs_m[:, None] < M
        if not EVEN_K:
            wanted &= offs_k < K
        a = tl.load(a_rows + offs_k.to(tl.int64) * stride_ak, wanted, other=0)
        weights = _weight_tile(kernel, zeros, scales, n0, step * BLOCK_K, N, K, PER_GROUP, EVEN_K, BLOCK_N, BLOCK_K)
        acc = dot(weights, a.T, acc)
        release_next(end - step, lead + STAGES, PDL)

    offs_n = n0 + tl.arange(0, BLOCK_N)
    wscales = _load_vector(wscales_ptr, offs_n, stride_wscales, N)
    ascales = _load_vector(ascales_ptr, offs_m, stride_ascales, M)
    if not PER_GROUP:
        szs = _load_vector(szs_ptr, offs_n, stride_szs, N)
        ssums = _load_vector(ssums_ptr, offs_m, stride_ssums, M)
    live = (offs_m < M)[:, None] & (offs_n < N)[None, :]
    within = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total, finishes = join_splits(_in_channel_order(acc).T, within, live, partials_ptr, counters_ptr, splits)
    if finishes:
        out = total.to(tl.float32) * wscales[None, :]
        if PER_GROUP:
            out *= ascales[:, None]
        else:
            # Spelled as an fma so that every config rounds alike.
            out = tl.fma(out, ascales[:, None], -szs[None, :] * ssums[:, None])
        at = offs_m.to(tl.int64)[:, None] * stride_om + offs_n.to(tl.int64)[None, :] * stride_on
        tl.store(out_ptr + at, out.to(tl.float16), live)


@triton.jit
def qserve_unpack_kernel(
    kernel_ptr: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    zeros_ptr: tl.tensor,
    stride_zg: tl.tensor,
    stride_zn: tl.tensor,
    scales_ptr: tl.tensor,
    stride_sg: tl.tensor,
    stride_sn: tl.tensor,
    out_ptr: tl.tensor,  # [N, K], contiguous
    N: tl.tensor,
    K: tl.tensor,
    PER_GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    n0 = tl.program_id(0) // tl.cdiv(K, BLOCK_K) * BLOCK_N
    k0 = tl.program_id(0) % tl.cdiv(K, BLOCK_K) * BLOCK_K
    kernel = kernel_ptr, stride_wn, stride_wk
    zeros = (zeros_ptr, stride_zg, stride_zn) if PER_GROUP else kernel
    scales = (scales_ptr, stride_sg, stride_sn) if PER_GROUP else kernel
    weights = _weight_tile(kernel, zeros, scales, n0, k0, N, K, PER_GROUP, False, BLOCK_N, BLOCK_K)
    offs_n = (n0 + tl.arange(0, BLOCK_N))[:, None]
    offs_k = (k0 + tl.arange(0, BLOCK_K))[None, :]
    tl.store(out_ptr + offs_n.to(tl.int64) * K + offs_k, _in_channel_order(weights), (offs_n < N) & (offs_k < K))


def _weight_arguments(args: QServeArgs) -> list[torch.Tensor | int | None]:
    """Each of `kernel`, `zeros` and `scales_i8` as `_load_words` takes it."""
    arguments: list[torch.Tensor | int | None] = []
    for matrix in (args.kernel, args.zeros, args.scales_i8):
        if matrix is None:
            arguments += None, 0, 0
        elif matrix.numel() and matrix.is_contiguous() and misalignment(matrix) % 4 == 0:
            arguments += matrix.view(-1).view(torch.int32), 0, 0
        else:
            arguments += matrix, *matrix.stride()
    return arguments


def plan_fused(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> None:
    programs, *schedule = Schedule.of(plan, shape_of(problem), config, torch.int32)
    vectors = args.wscales, args.ascales, args.w_szs, args.a_ssums
    plan.launch(
        qserve_kernel,
        (programs,),
        *(args.in_feats, *args.in_feats.stride(), *_weight_arguments(args)),
        *(each for vector in vectors for each in (vector, 0 if vector is None else vector.stride(0))),
        *(args.out, *args.out.stride(), problem.m, problem.n, problem.k, *schedule),
        PER_GROUP=problem.per_group,
        EVEN_K=problem.k % config["BLOCK_K"] == 0,
        STAGES=config["num_stages"],
        **{knob: config[knob] for knob in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps")},
    )


def plan_unpack(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> Operands:
    weights = plan.empty((problem.n, problem.k), torch.int8)
    block_n, block_k = config["BLOCK_N"], config["BLOCK_K"]
    plan.launch(
        qserve_unpack_kernel,
        (triton.cdiv(problem.n, block_n) * triton.cdiv(problem.k, block_k),),
        *(*_weight_arguments(args), weights, problem.n, problem.k, problem.per_group, block_n, block_k),
    )
    return Operands(args.in_feats, weights, args.out, args.ascales, args.wscales)
