"""The GPTQ kernel's arguments, and its format in each pipeline."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.device import Device
from ..core.matrix import Matrix, at, matrix
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config, Problem, Variant
from ..gemm.epilogue import Epilogue
from ..gemm.epilogues.scaled import scaled
from ..gemm.stream import WARP_K
from ..gemm.weights.gptq import Gptq
from ..gemm.weights.gptq_ring import GptqStages, gptq_stages
from ..gemm.weights.gptq_stream import GptqStream
from .ring import ring
from .ring_tiles import HALF_TILES, Tiling
from .schedule import Packed, Shape, require_aligned
from .stream import stream
from .variants import dense, fused, scale_span, unpaired

_GATHERED = tl.constexpr(1024)


class GptqArgs(NamedTuple):
    a: torch.Tensor
    weight: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    g_idx: torch.Tensor | None
    out: torch.Tensor
    bias: torch.Tensor | None = None


def maps_groups(problem: Problem) -> bool:
    """Whether `g_idx` gives each row's group, rather than a permutation of the activations."""
    return problem.act_order and not problem.shuffled


def shape_of(problem: Problem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, problem.bits, 2, 1 if maps_groups(problem) else problem.group)


@triton.jit
def _gather_columns(a: Matrix, order: Matrix, out: Matrix, K: tl.tensor, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    row = tl.program_id(0) // tl.cdiv(K, _GATHERED)
    offs_k = tl.program_id(0) % tl.cdiv(K, _GATHERED) * _GATHERED + tl.arange(0, _GATHERED)
    sources = tl.load(at(order, 0, 0, offs_k), offs_k < K, other=0)
    tl.store(at(out, 0, row, offs_k), tl.load(at(a, 0, row, sources), offs_k < K), offs_k < K)


def _tokens(plan: Plan, problem: Problem, args: GptqArgs) -> torch.Tensor:
    """In the order of the weight's rows."""
    if args.g_idx is None or maps_groups(problem):
        return args.a
    gathered = plan.empty(args.a.shape, args.a.dtype)
    programs = problem.m * triton.cdiv(problem.k, _GATHERED.value)
    plan.launch(_gather_columns, (programs,), matrix(args.a), matrix(args.g_idx), matrix(gathered), problem.k)
    return gathered


def _epilogue(args: GptqArgs) -> Epilogue:
    return scaled(bias=args.bias)


def _unpacks_in_pairs(problem: Problem) -> bool:
    """`scale_pairs` sets a code into a half value's mantissa, and bf16's has only 7 bits."""
    return problem.bits < 8 or problem.dtype == "fp16"


def _fitted(problem: Problem, config: Config, device: Device) -> Config:
    return config if _unpacks_in_pairs(problem) else unpaired(shape_of(problem), config, device)


def _portable(problem: Problem, args: GptqArgs, config: Config) -> Gptq:
    shape = shape_of(problem)
    span = scale_span(shape, config) if _unpacks_in_pairs(problem) else 1
    groups = matrix(args.g_idx if maps_groups(problem) else None)
    tensors = matrix(args.weight), matrix(args.zeros), matrix(args.scales), groups
    constants = problem.bits, problem.shuffled, problem.awq, shape.group, span, problem.k % config["BLOCK_K"] == 0
    return Gptq(*tensors, *constants, config.get("num_warps", 0))


def _staged(halves: int, problem: Problem, args: GptqArgs, config: Config) -> GptqStages:
    require_aligned(args.weight, args.zeros, args.scales)
    tile = halves, config["BLOCK_N"], config["BLOCK_K"]
    staged = gptq_stages(args.weight, args.zeros, args.scales, problem.awq, problem.group, *tile)
    return staged._replace(tensors=(args.weight, args.scales, args.zeros)) if config["prefetch_mb"] else staged


def _streamed(problem: Problem, args: GptqArgs, config: Config) -> GptqStream:
    require_aligned(args.weight, args.zeros, args.scales)
    span = math.gcd(problem.group, WARP_K.value)
    return GptqStream(args.weight, args.zeros, args.scales, problem.awq, problem.group, span)


def _suits_gluon(problem: Problem) -> bool:
    return problem.bits == 4 and problem.shuffled and problem.group % 32 == 0 and problem.k % 64 == 0


def _stream_wins(problem: Problem, device: Device) -> bool:
    """On a few rows of narrow weights the ring can win alone, yet it cost a layer up to 4 µs on an H100."""
    return problem.n <= 64 * device.sm_count and STREAM.heuristic(problem, device) is not None


def _ring(packed: Packed, halves: int) -> Variant:
    def tiles_of(problem: Problem) -> tuple[Tiling, ...]:
        return HALF_TILES if _suits_gluon(problem) and (halves == 1 or problem.n % 64 == 0) else ()

    knobs = {"num_warps": (4, 8), "BLOCK_K": (64, 128), "prefetch_mb": (0, 2)}
    variant = ring(packed, partial(_staged, halves), tiles_of, _stream_wins, **knobs)
    return replace(variant, absent_knobs={"BLOCK_K": 64, "prefetch_mb": 0})


def _gating_epilogue(args: GptqArgs) -> Epilogue:
    return scaled()._replace(INTERLEAVED=True)


_PACKED = Packed(shape_of, _tokens, _epilogue)
STREAM = stream(_PACKED, _streamed, best_up_to=16, takes=_suits_gluon)
RING = _ring(_PACKED, halves=1)
DENSE = dense(_PACKED, _portable, lambda problem: 256 if maps_groups(problem) else 768)
FUSED = fused(_PACKED, _portable, _fitted, num_warps=(4, 8))
GATING_RING = _ring(_PACKED._replace(epilogue_of=_gating_epilogue), halves=2)
"""Its output has half the columns: SiLU of the first half of the product's, times the second."""
