"""QServe's products in plain Triton."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.numerics import dot
from ..core.overlap import await_inputs
from ..core.plan import Plan, misalignment
from ..core.spec import Config, Problem
from ..formats.qserve import QSERVE_GROUP
from ..formats.qserve_unpack import in_channel_order, weight_tile
from ..gemm.operands import Operands
from ..gemm.split_k import join_splits
from .schedule import Schedule, Shape, join_apart, unit_of_work
from .variants import warps_of

UNSPECIALIZED = {
    "do_not_specialize": [
        "M",
        "splits",
        "lead",
        "early",
        "stride_wscales",
        "stride_ascales",
        "stride_szs",
        "stride_ssums",
    ],
    "do_not_specialize_on_alignment": ["wscales_ptr", "ascales_ptr", "szs_ptr", "ssums_ptr"],
}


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
def load_scales(vectors: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tuple:
    """What `finish` needs, from the pointers and strides of `vector_arguments`, by channel and by row in turn."""
    scales: tl.tuple = ()
    for i in tl.static_range(0, 4 if vectors[4] is None else 8, 4):
        by_channel = tl.load(vectors[i] + offs_n.to(tl.int64) * vectors[i + 1], offs_n < N)
        by_row = tl.load(vectors[i + 2] + offs_m.to(tl.int64) * vectors[i + 3], offs_m < M)
        scales += (by_channel.to(tl.float32), by_row.to(tl.float32))
    return scales


@triton.jit
def finish(
    total: tl.tensor,
    scales: tl.tuple,
    out_ptr: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    live: tl.tensor,
) -> None:
    out = total.to(tl.float32) * scales[0]
    if len(scales) == 2:
        out *= scales[1]
    else:
        # Spelled as an fma so that every config rounds alike.
        zero_terms = -scales[2] * scales[3]
        out = tl.fma(out, tl.broadcast(scales[1], out)[0], zero_terms)
    tl.store(out_ptr + offs_m.to(tl.int64) * stride_om + offs_n.to(tl.int64) * stride_on, out.to(tl.float16), live)


@triton.jit(**UNSPECIALIZED)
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
    PER_GROUP: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m0, n0, first, end = unit_of_work(M, N, tl.cdiv(K, BLOCK_K), splits, BLOCK_M, BLOCK_N)
    await_inputs(PDL)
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
        weights = weight_tile(kernel, zeros, scales, n0, step * BLOCK_K, N, K, PER_GROUP, EVEN_K, BLOCK_N, BLOCK_K)
        acc = dot(weights, a.T, acc)

    rows, columns = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    vectors = wscales_ptr, stride_wscales, ascales_ptr, stride_ascales, szs_ptr, stride_szs, ssums_ptr, stride_ssums
    epilogue = load_scales(vectors, m0 + rows, n0 + columns, M, N)
    live = (m0 + rows < M) & (n0 + columns < N)
    total = in_channel_order(acc).T
    destination = (epilogue, out_ptr, stride_om, stride_on, m0 + rows, n0 + columns)
    join_splits(total, rows * BLOCK_N + columns, live, partials_ptr, counters_ptr, splits, finish, destination)


@triton.jit(**UNSPECIALIZED)
def qserve_join_kernel(
    partials_ptr: tl.tensor,
    wscales_ptr: tl.tensor,
    stride_wscales: tl.tensor,
    ascales_ptr: tl.tensor,
    stride_ascales: tl.tensor,
    szs_ptr: tl.tensor,
    stride_szs: tl.tensor,
    ssums_ptr: tl.tensor,
    stride_ssums: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    total, offs_m, offs_n, live = join_apart(partials_ptr, M, N, splits, BLOCK_M, BLOCK_N, PDL)
    vectors = wscales_ptr, stride_wscales, ascales_ptr, stride_ascales, szs_ptr, stride_szs, ssums_ptr, stride_ssums
    epilogue = load_scales(vectors, offs_m, offs_n, M, N)
    finish(total, epilogue, out_ptr, stride_om, stride_on, offs_m, offs_n, live)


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
    weights = weight_tile(kernel, zeros, scales, n0, k0, N, K, PER_GROUP, False, BLOCK_N, BLOCK_K)
    offs_n = (n0 + tl.arange(0, BLOCK_N))[:, None]
    offs_k = (k0 + tl.arange(0, BLOCK_K))[None, :]
    tl.store(out_ptr + offs_n.to(tl.int64) * K + offs_k, in_channel_order(weights), (offs_n < N) & (offs_k < K))


def _weight_arguments(args: QServeArgs) -> list[torch.Tensor | int | None]:
    """Each of `kernel`, `zeros` and `scales_i8` as `_load_words` takes it."""
    arguments: list[torch.Tensor | int | None] = []
    for matrix in (args.kernel, args.zeros, args.scales_i8):
        if matrix is None:
            arguments += None, 0, 0
        elif matrix.numel() and matrix.is_contiguous() and misalignment(matrix) == 0:
            arguments += matrix.view(-1).view(torch.int32), 0, 0
        else:
            arguments += matrix, *matrix.stride()
    return arguments


def vector_arguments(args: QServeArgs) -> list[torch.Tensor | int | None]:
    vectors = args.wscales, args.ascales, args.w_szs, args.a_ssums
    return [each for vector in vectors for each in (vector, 0 if vector is None else vector.stride(0))]


def plan_join(plan: Plan, problem: Problem, args: QServeArgs, config: Config, schedule: Schedule) -> None:
    plan.launch(
        qserve_join_kernel,
        (schedule.join_programs(),),
        *(schedule.partials, *vector_arguments(args), args.out, *args.out.stride(), problem.m, problem.n),
        *(schedule.splits, config["BLOCK_M"], config["BLOCK_N"]),
    )


def plan_fused(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> None:
    schedule = Schedule.of(plan, shape_of(problem), config, torch.int32)
    plan.launch(
        qserve_kernel,
        (schedule.programs,),
        *(args.in_feats, *args.in_feats.stride(), *_weight_arguments(args)),
        *(*vector_arguments(args), args.out, *args.out.stride(), problem.m, problem.n, problem.k, *schedule[1:]),
        PER_GROUP=problem.per_group,
        EVEN_K=problem.k % config["BLOCK_K"] == 0,
        STAGES=config["num_stages"],
        **{knob: config[knob] for knob in ("BLOCK_M", "BLOCK_N", "BLOCK_K")},
        num_warps=warps_of(config),
    )
    plan_join(plan, problem, args, config, schedule)


def plan_unpack(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> Operands:
    weights = plan.empty((problem.n, problem.k), torch.int8)
    block_n, block_k = config["BLOCK_N"], config["BLOCK_K"]
    plan.launch(
        qserve_unpack_kernel,
        (triton.cdiv(problem.n, block_n) * triton.cdiv(problem.k, block_k),),
        *(*_weight_arguments(args), weights, problem.n, problem.k, problem.per_group, block_n, block_k),
    )
    return Operands(args.in_feats, weights, args.out, args.ascales, args.wscales, args.w_szs, bias_rows=args.a_ssums)
