"""The plans, knobs, search space and heuristic of MoE layers that run row by row."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from ..core.device import Device
from ..core.matrix import matrix
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..formats.fp8 import BLOCK
from . import layer, layer_4bit
from .gating import rows_each
from .rowwise import Rowwise, rowwise_down_kernel, rowwise_up_kernel
from .rowwise_weights import RUN_BYTES, NibbleRuns, PlainRuns
from .sorting import Choices

_KNOBS = {
    "UP_BLOCK_N": (1, 2, 4, 8),
    "up_warps": (1, 2, 4, 8),
    "DOWN_BLOCK_N": (1, 2, 4, 8, 16),
    "down_warps": (2, 4, 8),
}
_MOST_TOKENS = 16
_MOST_LOADS = 32  # Of each thread, which holds every one in four registers.
_BEST_WEIGHTS = 128  # For each thread, as measured on an H100.
_MOST_UNPACKED = 16 << 20


class _Work(NamedTuple):
    """What one product asks of a program for each column of its output."""

    rows: int
    slots: int
    k: int
    run: int

    def steps(self, warps: int) -> int:
        return cdiv(self.k * self.slots, 32 * warps * self.run)

    def loads(self, block_n: int, warps: int) -> int:
        return self.rows * block_n * self.steps(warps)

    def is_valid(self, block_n: int, warps: int) -> bool:
        """A step gives each slot whole groups of the inputs' scales."""
        return (
            self.k % self.run == 0
            and 32 * warps * self.run >= self.slots * BLOCK
            and self.loads(block_n, warps) <= _MOST_LOADS
        )

    def misfit(self, block_n: int, warps: int) -> float:
        """Grows with idle threads, with the share of preparing the inputs, and away from the best number of weights."""
        padding = self.steps(warps) * 32 * warps * self.run / (self.k * self.slots)
        distance = abs(math.log2(self.loads(block_n, warps) * self.run / _BEST_WEIGHTS))
        return padding**0.5 * (1 + 2 / (self.rows * block_n)) * (1 + 0.15 * distance)

    def best(self, widths: Sequence[int], warps: Sequence[int]) -> list[tuple[int, int]]:
        tiles = [tile for tile in itertools.product(widths, warps) if self.is_valid(*tile)]
        return sorted(tiles, key=lambda tile: self.misfit(*tile))[:3]


def _works(problem: Problem) -> tuple[_Work, _Work]:
    is_4bit = problem.quant in layer_4bit.QUANTS
    run = 2 * RUN_BYTES if is_4bit else RUN_BYTES // 2 if problem.quant == "none" else RUN_BYTES
    rows = rows_each(problem.activation) if is_4bit else 2
    return _Work(rows, 1, problem.k, run), _Work(1, next_power_of_2(problem.topk), problem.n, run)


def _plan_both(
    plan: Plan, problem: Problem, args: Args, config: Config, weights: tuple[Any, Any], **gating: Any
) -> None:
    """`weights` are each product's format, scales by row and bias."""
    if not args.out.numel():
        return
    m, n, k, experts, topk, quant = problem[:6]
    hidden, choices = plan.empty((m * topk, n), args.x.dtype), Choices.of(args.topk_ids, args.expert_map, experts)
    quant = quant if quant.startswith("fp8") else "none"
    rounding = tl.bfloat16 if layer.result_dtype(args.x.dtype) == torch.bfloat16 else tl.float32

    def product(index: int, inputs: torch.Tensor, out: torch.Tensor, block_n: int, warps: int) -> Rowwise:
        runs, scales, bias = weights[index]
        tile = out.shape[1], inputs.shape[1], block_n, 32 * warps, _works(problem)[index].slots
        rounded = rounding if index or isinstance(runs, NibbleRuns) else tl.float32
        return Rowwise(matrix(inputs), runs, matrix(scales), matrix(bias), matrix(out), *tile, quant, rounded)

    up_n, up_warps, down_n, down_warps = (config[knob] for knob in _KNOBS)
    up, down = product(0, args.x, hidden, up_n, up_warps), product(1, hidden, args.out, down_n, down_warps)
    plan.launch(rowwise_up_kernel, (m * topk * cdiv(n, up_n),), up, choices, **gating, num_warps=up_warps)
    arguments = down, choices, matrix(args.topk_weights, varying=True), args.factor
    plan.launch(rowwise_down_kernel, (m * cdiv(k, down_n),), *arguments, num_warps=down_warps)


def _plan_plain(plan: Plan, problem: layer.Problem, args: layer.Layer, config: Config) -> None:
    def weights(values: torch.Tensor, scales: Any) -> tuple[Any, ...]:
        runs = PlainRuns.of(values, scales if problem.quant == "fp8-block" else None)
        return runs, scales[..., 0] if problem.quant == "fp8" else None, None

    both = weights(args.w1, args.w1_scale), weights(args.w2, args.w2_scale)
    _plan_both(plan, problem, args, config, both, limit=None, ACTIVATION="silu")


def _plan_4bit(plan: Plan, problem: layer_4bit.Problem, args: layer_4bit.Layer, config: Config) -> None:
    def weights(each: layer_4bit.Weights) -> tuple[Any, ...]:
        return NibbleRuns.of(layer_4bit.CODINGS[problem.quant], args.x.dtype, *each[:3]), each.global_scale, each.bias

    both = weights(args.up), weights(args.down)
    _plan_both(plan, problem, args, config, both, limit=args.limit, ACTIVATION=problem.activation)


def _valid(problem: Problem, config: Config, device: Device) -> bool:
    (up, down), values = _works(problem), [config[knob] for knob in _KNOBS]
    return problem.m <= _MOST_TOKENS and up.is_valid(*values[:2]) and down.is_valid(*values[2:])


def _worth_trying(problem: Problem) -> list[Config]:
    """The guess comes first. An expert's weights are read again for each token that chooses it."""
    if not 0 < problem.m <= 4 or (problem.m - 1) * problem.topk > problem.experts * problem.ep // 4:
        return []
    (up, down), values = _works(problem), list(_KNOBS.values())
    pairs = itertools.product(up.best(*values[:2]), down.best(*values[2:]))
    return [dict(zip(_KNOBS, first + second, strict=True)) for first, second in pairs]


def _heuristic(problem: Problem, device: Device) -> Config | None:
    """Other ranks' choices cost a slot all the same."""
    most_tokens = 1 if problem.ep > 1 else 2
    if problem.quant in layer_4bit.QUANTS:  # Unpacking without tensor cores is slow, and only saves on launches.
        most_tokens = int(problem.topk * problem.n * problem.k <= _MOST_UNPACKED)
    return next(iter(_worth_trying(problem)), None) if problem.m <= most_tokens else None


def _variant(plan: Any) -> Variant:
    return Variant(
        name="rowwise",
        knobs=_KNOBS,
        plan=plan,
        heuristic=_heuristic,
        valid=_valid,
        shortlist=lambda problem, device: {
            knob: sorted({config[knob] for config in _worth_trying(problem)}) for knob in _KNOBS
        },
        promising=lambda problem, config, device: {key: config[key] for key in _KNOBS} in _worth_trying(problem),
        misfit=lambda problem, config, device: 1.0 if _heuristic(problem, device) else 2.0,
    )


ROWWISE, ROWWISE_4BIT = _variant(_plan_plain), _variant(_plan_4bit)
