"""An MoE layer with 4-bit weights in the ring: its plan, knobs, search space and heuristic.

The first product's tokens are gathered `inside` it, by the ring's producer, or `ahead` of it, by a launch that copies
them in sorted order. That costs a pass over memory, and repays it where each row meets many weights.
"""

from typing import NamedTuple

import triton.language as tl
from triton import cdiv

from ..core.device import Device
from ..core.hopper import descriptor
from ..core.matrix import matrix
from ..core.plan import Plan
from ..core.spec import Config, Variant
from ..gemm.product import Output
from ..gemm.ring.kernel import Roles, launch_ring
from ..gemm.weights.nibbles_ring import longest_step, nibble_stages
from . import routing
from .gating import rounded_then_biased, rows_each
from .hopper_4bit import Gating, consume_4bit
from .layer import result_dtype
from .layer_4bit import CODINGS, Layer, Problem, Weights, first_product, scale_group
from .operands import Grouped, product_of
from .ring_schedule import produce_groups
from .variants import ring_groups

_KNOBS = {
    "BLOCK_M": (8, 16, 32, 64, 128, 256),
    "BLOCK_N": (64, 128, 256),
    "programs_per_sm": (1, 2, 3, 4),
    "down_programs_per_sm": (1, 2, 3, 4),
    "gather": ("inside", "ahead"),
}
_RESIDENT = {
    **{(block_m, 64): 4 for block_m in (8, 16)},
    **{(block_m, 128): 2 for block_m in (8, 16, 32, 64, 128)},
    (128, 256): 1,
    (256, 128): 1,
}
"""The tiles, and how many programs of each have enough registers on one SM."""
_MOST_MEAN_ROWS = {8: 2.5, 16: 8, 32: 18, 64: 48}
"""For each height, up to which load it is the guess. It then holds most groups whole."""
_MOST_STAGES = 12


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    programs_per_sm: int

    @classmethod
    def of(cls, config: Config, is_first: bool) -> "_Tiling":
        programs = config["programs_per_sm" if is_first else "down_programs_per_sm"]
        return cls(config["BLOCK_M"], config["BLOCK_N"], longest_step(config["BLOCK_M"]), programs)

    @property
    def warps(self) -> int:
        return 8 if self.block_m * self.block_n > 128 * 128 else 4

    @property
    def piece(self) -> int:
        return self.block_m if self.block_m <= 32 else min(self.block_m // 2, 64)

    @property
    def registers(self) -> int:
        return min(2048 // ((self.warps + 4) * self.programs_per_sm) // 8 * 8, 168)

    def stages(self, problem: Problem, is_first: bool, device: Device) -> int:
        """As many as fit."""
        groups = max(self.block_k // scale_group(problem), 1)
        scales = groups * self.block_n * (2 if problem.quant == "int4" else 1)
        zeros = problem.zeros * max(groups * self.block_n // 2, 128)
        stage = self.block_k * (2 * self.block_m + self.block_n // 2) + scales + zeros + 32
        # The intermediate changes layout on its way out, and CUDA keeps 1 KiB of each program's share.
        scratch = is_first * max(self.block_m, 16) * self.block_n * 2 // rows_each(problem.activation) + 512
        return min(((device.shared_memory + 1024) // self.programs_per_sm - 1024 - scratch) // stage, _MOST_STAGES)


def _plan_product(
    plan: Plan, problem: Problem, rows: Grouped, weights: Weights, config: Config, gating: Gating | None = None
) -> None:
    tiling, n = _Tiling.of(config, gating is not None), weights.codes.shape[1]
    block_m, block_n, block_k, programs_per_sm = tiling
    halves = rows_each(problem.activation) if gating and problem.activation != "swigluoai" else 1
    staged = nibble_stages(CODINGS[problem.quant], *weights[:3], halves, tiling.warps, block_n, block_k)
    product = product_of(rows, block_m, block_n, block_k)
    product = product._replace(
        weights=staged,
        epilogue=gating or product.epilogue,
        # With a constant stride, all of a thread's stores need one address.
        out=Output(matrix(rows.out)._replace(stride_row=tl.constexpr(rows.out.stride(0)))),
        N=n,
        tiles=ring_groups(plan, rows, cdiv(product.K, block_k), tiling.piece, 8, 128 if block_m <= 32 else 32),
    )
    product = product.by_tma((descriptor(rows.a, block_m, block_k),), staged.descriptors)
    pairs = problem.m * problem.topk
    most_tiles = (pairs + min(pairs, problem.experts) * (block_m - 1)) // block_m * cdiv(n, block_n)
    stages = tiling.stages(problem, gating is not None, plan.device)
    roles = Roles(consume_4bit, stages, tiling.registers, produce=produce_groups)
    launch_ring(plan, product, plan.device.programs(most_tiles, programs_per_sm), roles, tiling.warps)


def _plan(plan: Plan, problem: Problem, args: Layer, config: Config) -> None:
    if not args.out.numel():
        return
    pairs, dtype = problem.m * problem.topk, args.x.dtype
    tokens = routing.Rows(plan, problem.m, problem.k, "none", dtype) if config["gather"] == "inside" else None
    ends, sources, places = routing.plan_route(plan, args.x, args.topk_ids, args.expert_map, problem.experts, tokens)
    hidden = plan.empty((pairs + config["BLOCK_M"], problem.n), dtype)  # TMA is slow on rows past the edge.
    results = plan.empty((pairs, problem.k), result_dtype(dtype))
    if tokens:
        up = Grouped(tokens.values, args.w1, hidden, ends, sources=sources)
    else:  # The results' memory is free until then.
        up = Grouped(results.view(-1).view(dtype)[: results.numel()].view(results.shape), args.w1, hidden, ends)
        routing.plan_spread(plan, args.x, places, up.a)
    gating = Gating(*rounded_then_biased(args.g1_alphas, args.w1_bias, dtype), args.limit, problem.activation)
    _plan_product(plan, problem, up, args.up, config, gating)
    down = Grouped(hidden, args.w2, results, ends, scale_w=args.down.by_channel, bias=args.w2_bias, settled=True)
    _plan_product(plan, problem, down, args.down, config)
    routing.plan_combine(plan, results, places, args.topk_weights, args.factor, args.out)


def _valid(problem: Problem, config: Config, device: Device) -> bool:
    resident = _RESIDENT.get((config["BLOCK_M"], config["BLOCK_N"]), 0)
    tilings = ((_Tiling.of(config, is_first), is_first) for is_first in (True, False))
    return all(each.programs_per_sm <= resident and each.stages(problem, first, device) > 1 for each, first in tilings)


def _config(block_m: int, block_n: int, programs: int = 0, down_programs: int = 0, gather: str = "inside") -> Config:
    resident = _RESIDENT[block_m, block_n]
    return dict(zip(_KNOBS, (block_m, block_n, programs or resident, down_programs or resident, gather), strict=True))


def _worth_trying(problem: Problem, device: Device) -> list[Config]:
    """The guess comes first."""
    work = first_product(problem)
    rows = work.rows_per_group
    block_m = next((height for height, most in _MOST_MEAN_ROWS.items() if rows <= most), 128)
    if block_m == 128:
        inside = [_config(128, 256), _config(128, 128), *[_config(64, 128)] * (rows <= 96)]
        ahead = [_config(256, 128, gather="ahead"), _config(128, 256, gather="ahead")] * (rows > 96)
        return ahead + inside if rows > 200 and work.n >= 3072 else inside + ahead
    wide = [_config(block_m, 128), *[_config(2 * block_m, 128)] * (rows > _MOST_MEAN_ROWS[block_m] / 2)]
    if block_m > 16:
        return [*wide, _config(block_m // 2, 128)]
    # With few tiles, it matters how evenly they fall on the SMs.
    if min(work.rows, work.groups) * cdiv(work.n, 128) < 4 * device.sm_count:
        return [_config(block_m, 64, *programs) for programs in ((3, 2), (2, 2), (4, 2), (3, 3), (4, 4))] + wide
    return [*wide, _config(block_m, 64)]


RING = Variant(
    name="ring",
    knobs=_KNOBS,
    plan=_plan,
    heuristic=lambda problem, device: _worth_trying(problem, device)[0],
    valid=_valid,
    promising=lambda problem, config, device: {key: config[key] for key in _KNOBS} in _worth_trying(problem, device),
    architectures=(90,),
    needs_proof=True,
)
