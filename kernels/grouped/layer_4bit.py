"""What an MoE layer with 4-bit weights computes: its problem and arguments, reference, inputs and cost."""

import math
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.dtypes import DTYPES
from ..formats import fp4, int4
from ..gemm.weights.fp4 import CODINGS as FP4_CODINGS
from ..gemm.weights.int4 import INT4
from . import layer
from .gating import DEFAULT_LIMITS, gated, rows_each
from .inputs import touched_experts
from .tiling import Work

CODINGS = {"int4": INT4, **FP4_CODINGS}
QUANTS = (*CODINGS,)
TOLERANCE = layer.TOLERANCES["none"]


class Problem(NamedTuple):
    """Its sizes, `dtype` and `mapped` are those of `layer.Problem`."""

    m: int
    n: int
    k: int
    experts: int = 8
    topk: int = 2
    quant: str = "mxfp4"
    ep: int = 1
    group: int = 32
    """int4's. The other formats leave it at 32."""
    zeros: bool = False
    activation: str = "silu"
    bias: bool = False
    dtype: str = "bf16"
    mapped: bool = False


class Weights(NamedTuple):
    """Those of one product, for all experts."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    global_scale: torch.Tensor | None
    """[E, channels]"""
    bias: torch.Tensor | None

    @property
    def by_channel(self) -> torch.Tensor | None:
        """The global scale as a grouped product takes it."""
        return None if self.global_scale is None else self.global_scale[..., None]


class Layer(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    out: torch.Tensor
    expert_map: torch.Tensor | None
    factor: float
    limit: float
    w1: torch.Tensor
    w1_scale: torch.Tensor
    w1_zp: torch.Tensor | None
    g1_alphas: torch.Tensor | None
    w1_bias: torch.Tensor | None
    w2: torch.Tensor
    w2_scale: torch.Tensor
    w2_zp: torch.Tensor | None
    g2_alphas: torch.Tensor | None
    w2_bias: torch.Tensor | None

    @property
    def up(self) -> Weights:
        return Weights(self.w1, self.w1_scale, self.w1_zp, self.g1_alphas, self.w1_bias)

    @property
    def down(self) -> Weights:
        return Weights(self.w2, self.w2_scale, self.w2_zp, self.g2_alphas, self.w2_bias)


def scale_group(problem: Problem) -> int:
    return fp4.GROUP.get(problem.quant, problem.group)


def first_product(problem: Problem) -> Work:
    rows = math.ceil(problem.m * problem.topk / problem.ep)
    return Work(rows, problem.experts, rows_each(problem.activation) * problem.n, problem.k, 2)


def check(problem: Problem) -> None:
    layer.check(problem)
    if problem.quant != "int4" and (problem.group != 32 or problem.zeros):
        raise ValueError(f"group and zeros are only for quant=int4, got quant={problem.quant}")
    if problem.n % problem.group or problem.k % problem.group:
        raise ValueError(f"n and k must be multiples of {problem.group}, got n={problem.n} k={problem.k}")


def _draw_weights(problem: Problem, draw: Draw, rows: int, columns: int) -> Weights:
    experts, dtype, groups = problem.experts, DTYPES[problem.dtype], columns // problem.group
    codes = draw.integers((experts, rows, columns // 2), torch.uint8, 0, 256)
    zeros = draw.integers((experts, groups, rows // 2), torch.uint8, 0, 256).mT if problem.zeros else None
    if problem.quant == "int4":
        unit = columns**-0.5
        scales, global_scale = draw.uniform((experts, groups, rows), dtype, 0.1 * unit, 0.3 * unit).mT, None
    else:
        scales, global_scale = fp4.draw_scales(draw, (experts, rows, columns), problem.quant)
    return Weights(codes, scales, zeros, global_scale, draw.normal((experts, rows), dtype) if problem.bias else None)


def make_args(problem: Problem, draw: Draw) -> Layer:
    up = _draw_weights(problem, draw, rows_each(problem.activation) * problem.n, problem.k)
    down = _draw_weights(problem, draw, problem.k, problem.n)
    routed = layer.draw_layer(problem, draw, up.codes, down.codes)
    limit = DEFAULT_LIMITS.get(problem.activation, math.inf)
    return Layer(routed.x, routed.topk_weights, routed.topk_ids, routed.out, routed.expert_map, 1.0, limit, *up, *down)


def reference(problem: Problem, args: Layer) -> None:
    def product(rows: torch.Tensor, weights: Weights, expert: int) -> torch.Tensor:
        one = Weights._make(None if each is None else each[expert] for each in weights)
        if problem.quant == "int4":
            return rows @ int4.dequantized(one.codes, one.scales, one.zeros).float().T
        return rows @ fp4.dequantized(one.codes, one.scales, one.global_scale).T

    def biased(sums: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        return sums if bias is None else sums + bias[expert]

    def result(expert: int, rows: torch.Tensor) -> torch.Tensor:
        sums = product(rows, args.up, expert).to(layer.result_dtype(args.x.dtype)).float()
        hidden = gated(biased(sums, args.w1_bias, expert), problem.activation, args.limit).to(args.x.dtype)
        return biased(product(hidden.float(), args.down, expert), args.w2_bias, expert)

    layer.sum_experts(args, args.x.float(), result)


def cost(problem: Problem) -> Cost:
    m, n, k, experts, topk, quant, ep = problem[:7]
    each = (rows_each(problem.activation) + 1) * n * k
    scale_bytes = (2 + problem.zeros / 2) / problem.group if quant == "int4" else 1 / fp4.GROUP[quant]
    weights = touched_experts(m, experts * ep, topk) / ep * each * (0.5 + scale_bytes)
    return Cost(round(weights + 4 * m * k), 2 * m * topk * each // ep)
