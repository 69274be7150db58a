"""The GPTQ product in plain Triton. The weights are on the left of the dot, which wgmma takes from registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.numerics import INTERPRETED, cast, dot
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.gptq_unpack import in_channel_order, shifts_of, weight_tile
from ..gemm.operands import Operands
from ..gemm.split_k import join_splits
from .schedule import Schedule, Shape, join_apart, unit_of_work
from .variants import scale_span, unpaired

_GATHER_BLOCK = 1024


class GptqArgs(NamedTuple):
    a: torch.Tensor
    weight: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    g_idx: torch.Tensor | None
    out: torch.Tensor


def maps_groups(problem: Problem) -> bool:
    """Whether `g_idx` gives each row's group, rather than a permutation of the activations."""
    return problem.act_order and not problem.shuffled


def shape_of(problem: Problem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, problem.bits, 2, 1 if maps_groups(problem) else problem.group)


@triton.jit
def _settled(acc: tl.tensor) -> tl.tensor:
    """Makes a step wait for its wgmma, whose operands Triton 3.6's ptxas would let the next step overwrite."""
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def finish(
    total: tl.tensor, out_ptr: tl.tensor, N: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, live: tl.tensor
) -> None:
    tl.store(out_ptr + offs_m.to(tl.int64) * N + offs_n, cast(total, out_ptr.dtype.element_ty), live)


@triton.jit(do_not_specialize=["M", "splits"])
def gptq_kernel(
    a_ptr: tl.tensor,  # [M, K]
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    weight_ptr: tl.tensor,  # [K·BITS/32, N]
    stride_wk: tl.tensor,
    stride_wn: tl.tensor,
    zeros_ptr: tl.tensor,  # [G, N·BITS/32]
    stride_zg: tl.tensor,
    stride_zn: tl.tensor,
    scales_ptr: tl.tensor,  # [G, N]
    stride_sg: tl.tensor,
    stride_sn: tl.tensor,
    groups_ptr: tl.tensor,  # [K]
    stride_groups: tl.tensor,
    out_ptr: tl.tensor,  # [M, N], contiguous
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    splits: tl.tensor,
    BITS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    AWQ: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m0, n0, first, end = unit_of_work(M, N, tl.cdiv(K, BLOCK_K), splits, BLOCK_M, BLOCK_N)
    await_inputs(PDL)
    offs_m = m0 + tl.arange(0, BLOCK_M)
    offs_n = n0 + tl.arange(0, BLOCK_N)
    a_rows = a_ptr + offs_m.to(tl.int64)[:, None] * stride_am
    shifts = shifts_of(offs_n, weight_ptr, N, BITS, AWQ, WARPS)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(first, end, num_stages=STAGES):
        offs_k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        wanted = offs_m[:, None] < M
        if not EVEN_K:
            wanted &= offs_k < K
        a = tl.load(a_rows + offs_k.to(tl.int64) * stride_ak, wanted, other=0)
        weights = weight_tile(
            (weight_ptr, stride_wk, stride_wn), (zeros_ptr, stride_zg, stride_zn), (scales_ptr, stride_sg, stride_sn),
            groups_ptr, stride_groups, shifts, offs_n, step, N, K,
            BITS, SHUFFLED, AWQ, GROUP, SPAN, EVEN_K, BLOCK_K, WARPS,
        )  # fmt: skip
        acc = _settled(dot(weights, a.T, acc))

    live = (offs_m < M)[:, None] & (offs_n < N)[None, :]
    within = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    destination = (out_ptr, N, offs_m[:, None], offs_n[None, :])
    join_splits(in_channel_order(acc, WARPS), within, live, partials_ptr, counters_ptr, splits, finish, destination)


@triton.jit(do_not_specialize=["M", "splits"])
def gptq_join_kernel(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    total, offs_m, offs_n, live = join_apart(partials_ptr, M, N, splits, BLOCK_M, BLOCK_N, PDL)
    finish(total, out_ptr, N, offs_m, offs_n, live)


@triton.jit
def gptq_unpack_kernel(
    weight_ptr: tl.tensor,
    stride_wk: tl.tensor,
    stride_wn: tl.tensor,
    zeros_ptr: tl.tensor,
    stride_zg: tl.tensor,
    stride_zn: tl.tensor,
    scales_ptr: tl.tensor,
    stride_sg: tl.tensor,
    stride_sn: tl.tensor,
    groups_ptr: tl.tensor,
    stride_groups: tl.tensor,
    out_ptr: tl.tensor,  # [N, K], contiguous
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    AWQ: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    offs_n = tl.program_id(0) // tl.cdiv(K, BLOCK_K) * BLOCK_N + tl.arange(0, BLOCK_N)
    step = tl.program_id(0) % tl.cdiv(K, BLOCK_K)
    weights = weight_tile(
        (weight_ptr, stride_wk, stride_wn), (zeros_ptr, stride_zg, stride_zn), (scales_ptr, stride_sg, stride_sn),
        groups_ptr, stride_groups, shifts_of(offs_n, weight_ptr, N, BITS, AWQ, 0), offs_n, step, N, K,
        BITS, SHUFFLED, AWQ, GROUP, SPAN, False, BLOCK_K, 0,
    )  # fmt: skip
    offs_k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    tl.store(out_ptr + offs_n.to(tl.int64)[:, None] * K + offs_k, weights, (offs_n < N)[:, None] & (offs_k < K))


@triton.jit
def gather_columns_kernel(
    a_ptr: tl.tensor,  # [M, K]
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    order_ptr: tl.tensor,  # [K]
    stride_order: tl.tensor,
    out_ptr: tl.tensor,  # [M, K], contiguous
    K: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = (tl.program_id(0) // tl.cdiv(K, BLOCK)).to(tl.int64)
    offs_k = tl.program_id(0) % tl.cdiv(K, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order_ptr + offs_k.to(tl.int64) * stride_order, offs_k < K, other=0)
    values = tl.load(a_ptr + row * stride_am + sources.to(tl.int64) * stride_ak, offs_k < K)
    tl.store(out_ptr + row * K + offs_k, values, offs_k < K)


def plan_activations(plan: Plan, problem: Problem, args: GptqArgs) -> torch.Tensor:
    """The activations, in the order of the weight's rows."""
    if args.g_idx is None or maps_groups(problem):
        return args.a
    gathered = plan.empty(args.a.shape, args.a.dtype)
    plan.launch(
        gather_columns_kernel,
        (problem.m * triton.cdiv(problem.k, _GATHER_BLOCK),),
        *(args.a, *args.a.stride(), args.g_idx, args.g_idx.stride(0), gathered, problem.k, _GATHER_BLOCK),
    )
    return gathered


def _weight_arguments(problem: Problem, args: GptqArgs) -> list[Any]:
    arguments = [each for matrix in (args.weight, args.zeros, args.scales) for each in (matrix, *matrix.stride())]
    if args.g_idx is not None and maps_groups(problem):
        return [*arguments, args.g_idx, args.g_idx.stride(0)]
    return [*arguments, None, 0]


def _unpacks_in_pairs(problem: Problem) -> bool:
    """`scale_pairs` sets a code into a half value's mantissa, and bf16's has only 7 bits."""
    return problem.bits < 8 or problem.dtype == "fp16"


def _format(problem: Problem, config: Config) -> dict[str, Any]:
    shape = shape_of(problem)
    span = scale_span(shape, config) if _unpacks_in_pairs(problem) else 1
    return {"BITS": problem.bits, "SHUFFLED": problem.shuffled, "AWQ": problem.awq, "GROUP": shape.group, "SPAN": span}


def plan_join(plan: Plan, problem: Problem, args: GptqArgs, config: Config, schedule: Schedule) -> None:
    plan.launch(
        gptq_join_kernel,
        (schedule.join_programs(),),
        *(schedule.partials, args.out, problem.m, problem.n, schedule.splits, config["BLOCK_M"], config["BLOCK_N"]),
    )


def plan_fused(plan: Plan, problem: Problem, args: GptqArgs, config: Config) -> None:
    if not _unpacks_in_pairs(problem):
        config = unpaired(shape_of(problem), config, plan.device)
    a = plan_activations(plan, problem, args)
    schedule = Schedule.of(plan, shape_of(problem), config, torch.float32)
    plan.launch(
        gptq_kernel,
        (schedule.programs,),
        *(a, *a.stride(), *_weight_arguments(problem, args), args.out, problem.m, problem.n, problem.k, *schedule[1:]),
        **_format(problem, config),
        **{knob: config[knob] for knob in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps")},
        EVEN_K=problem.k % config["BLOCK_K"] == 0,
        STAGES=config["num_stages"],
        WARPS=config["num_warps"],
    )
    plan_join(plan, problem, args, config, schedule)


def plan_unpack(plan: Plan, problem: Problem, args: GptqArgs, config: Config) -> Operands:
    weights = plan.empty((problem.n, problem.k), args.a.dtype)
    block_n, block_k = config["BLOCK_N"], config["BLOCK_K"]
    plan.launch(
        gptq_unpack_kernel,
        (triton.cdiv(problem.n, block_n) * triton.cdiv(problem.k, block_k),),
        *(*_weight_arguments(problem, args), weights, problem.n, problem.k),
        **_format(problem, config),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return Operands(plan_activations(plan, problem, args), weights, args.out)
