"""The kernel of `fused_experts`: one plan for all of a layer's launches, so that they are tuned together.

It sorts and quantizes, multiplies by the gate and up weights with SiLU, multiplies by the down weights, and sums. An
fp8 intermediate is quantized by the first product if a tile holds a whole scale group, else by a launch of its own.
That launch also adds the partial sums when a few tokens would leave SMs idle, and the first product splits K.

The `gluon` variant runs both products in the ring, whose tiles follow each expert's real load. For a token or
two there is `rowwise.py`.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton.language as tl

from ..core.device import Device
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..formats.fp8 import BLOCK
from . import layer, routing
from .layer import Layer, Problem
from .operands import Grouped, plan_rows
from .rowwise_variants import ROWWISE
from .tiling import KNOBS, Tiling, Work, guess, invariant
from .variants import HOPPER, plan_ring

_SPLITS = 4
_MOST_SPLIT_ROWS = 256
_KNOBS = {
    "BLOCK_M": KNOBS["BLOCK_M"],
    "UP_BLOCK_N": (64, 128),
    "DOWN_BLOCK_N": (64, 128, 256),
    "split_k": (1, _SPLITS),
    "num_stages": KNOBS["num_stages"],
    "down_stages": (1, 2, 3, 4),
    # The most: a product whose tiles are too large for that many runs as many as fit.
    "programs_per_sm": (0, 1, 4),
}


def _works(problem: Problem, splits: int = 1) -> tuple[Work, Work]:
    m, n, k, experts, topk, quant, ep = problem[:7]
    down = Work(-(-m * topk // ep), experts, k, n, 2 if quant == "none" else 1, quant == "fp8-block")
    if splits == 1:
        return down._replace(n=n, k=k, gated=True), down
    return down._replace(n=2 * n * splits, k=-(-k // splits)), down


def _tilings(problem: Problem, config: Config, device: Device) -> list[tuple[Tiling, Work]]:
    def tiling(work: Work, block_n: int, stages: int) -> tuple[Tiling, Work]:
        tall = config["BLOCK_M"] == 128
        chosen = Tiling(config["BLOCK_M"], 32 if tall else 0, block_n, 128 // work.itemsize, 4, stages, 0)
        if tall or chosen.sums_per_thread(work) > 128:
            chosen = chosen._replace(num_warps=8)
        return chosen._replace(programs_per_sm=min(config["programs_per_sm"], chosen.resident(work, device))), work

    up, down = _works(problem, config["split_k"])
    return [
        tiling(up, config["UP_BLOCK_N"], config["num_stages"]),
        tiling(down, config["DOWN_BLOCK_N"], config["down_stages"]),
    ]


def _knobs(up: Tiling, down: Tiling, splits: int, programs_per_sm: int) -> Config:
    values = up.BLOCK_M, up.BLOCK_N, down.BLOCK_N, splits, up.num_stages, min(down.num_stages, 3), programs_per_sm
    return dict(zip(_KNOBS, values, strict=True))


def _occupied(problem: Problem, device: Device) -> float:
    """The share of SMs that the first product's narrowest tiles fill, or infinity if K is too short to split."""
    up, _ = _works(problem)
    splittable = up.k * up.itemsize >= 2048 and up.block_m == 16 and problem.m * problem.topk <= _MOST_SPLIT_ROWS
    return min(up.rows, up.groups) * -(-up.n // 64) / device.sm_count if splittable else torch.inf


def _heuristic(problem: Problem, device: Device) -> Config:
    splits = _SPLITS if _occupied(problem, device) < 0.6 else 1
    up, down = (guess(work, device) for work in _works(problem, splits))
    # Under expert parallelism the load on this rank is uncertain, which a persistent grid does not mind.
    return _knobs(up, down, splits, 0 if up.BLOCK_M < 64 and problem.ep == 1 else 4)


def _batch_invariant(problem: Problem, device: Device) -> Config:
    up, down = (invariant(work, device) for work in _works(problem))
    return {"variant": "triton", **_knobs(up, down, 1, 4)}


def _shortlist(problem: Problem, device: Device) -> dict[str, tuple[int, ...]]:
    return {
        "split_k": (1, _SPLITS) if _occupied(problem, device) < 1.1 else (1,),
        "num_stages": (1, 2, 3, 4, 6),
        "down_stages": (1, 2, 3),
        "programs_per_sm": (0, 4),
    }


def _plan_layer(
    plan: Plan, problem: Problem, args: Layer, multiply: Callable[[Grouped], None], splits: int, up_width: int
) -> None:
    """`multiply` plans each of the two products. `up_width` is that of the first one's tiles."""
    if not args.out.numel():
        return
    m, n, k, experts, topk, quant = problem[:6]
    blockwise = quant == "fp8-block"
    dtype, rounding = args.x.dtype, tl.bfloat16 if problem.dtype == "bf16" else tl.float16
    tokens = None if quant == "none" else routing.Rows(plan, m, k, quant, dtype)
    ends, sources, places = routing.plan_route(plan, args.x, args.topk_ids, args.expert_map, experts, tokens)

    hidden = routing.Rows(plan, m * topk, n, quant, dtype)
    up = Grouped(args.x, args.w1, hidden.values, ends, blockwise=blockwise, sources=sources)
    if tokens:
        up = up._replace(a=tokens.values, scale_a=tokens.scales, scale_w=args.w1_scale)
    if splits > 1:
        up = up._replace(out=plan.empty((splits, m * topk, 2 * n), torch.float32), splits=splits)
    else:
        up = up._replace(activation="silu", gated=True)
        if blockwise and up_width == BLOCK:
            up = up._replace(scale_out=hidden.scales, rounding=rounding)
        elif tokens:
            up = up._replace(out=plan.empty((m * topk, n), dtype))
    multiply(up)
    if up.out is not hidden.values:
        routing.plan_hidden(plan, up.out, ends, hidden, rounding)

    results = plan.empty((m * topk, k), layer.result_dtype(dtype))
    down = Grouped(hidden.values, args.w2, results, ends, "ends", hidden.scales, args.w2_scale, blockwise)
    multiply(down._replace(settled=True))
    routing.plan_combine(plan, results, places, args.topk_weights, args.factor, args.out)


def _plan_portable(plan: Plan, problem: Problem, args: Layer, config: Config) -> None:
    (up, work), (down, _) = _tilings(problem, config, plan.device)
    # Before Hopper, a whole tile of results passes through shared memory.
    if down.BLOCK_M * down.BLOCK_N * layer.result_dtype(args.x.dtype).itemsize > plan.device.shared_memory:
        down = down._replace(BLOCK_N=down.BLOCK_N // 2)

    def multiply(product: Grouped) -> None:
        plan_rows(plan, product, down if product.sources is None else up, work.rows)

    _plan_layer(plan, problem, args, multiply, config["split_k"], up.BLOCK_N)


def _plan_ring(plan: Plan, problem: Problem, args: Layer, config: Config) -> None:
    _plan_layer(plan, problem, args, lambda product: plan_ring(plan, problem, product, config), 1, BLOCK)


def _valid(problem: Problem, config: Config, device: Device) -> bool:
    # Partial sums are worth their memory only for a few rows.
    splits_fit = config["split_k"] == 1 or problem.m * problem.topk <= _MOST_SPLIT_ROWS
    return splits_fit and all(tiling.is_valid(work, device) for tiling, work in _tilings(problem, config, device))


def _promising(problem: Problem, config: Config, device: Device) -> bool:
    return all(tiling.is_promising(work, device) for tiling, work in _tilings(problem, config, device))


FUSED_EXPERTS = declare(
    Kernel(
        name="fused_experts",
        summary="A whole MoE layer, from tokens and their routing to the weighted sum",
        operators={"fused_experts": {}},
        problem=Problem,
        batch="m",
        sizes=("n", "k", "experts", "topk", "ep"),
        incidental=("dtype", "mapped"),
        choices={"quant": (*layer.TOLERANCES,), "dtype": ("bf16", "fp16")},
        check_problem=layer.check,
        min_arch=lambda problem: 80 if problem.quant == "none" else 89,
        variants=(
            ROWWISE,
            replace(HOPPER, plan=_plan_ring).by_shape(lambda problem: _works(problem)[0]),
            Variant(
                name="triton",
                knobs=_KNOBS,
                plan=_plan_portable,
                heuristic=_heuristic,
                valid=_valid,
                promising=_promising,
                shortlist=_shortlist,
            ),
        ),
        batch_invariant=_batch_invariant,
        make_args=layer.make_args,
        reference=layer.reference,
        outputs=lambda problem: {"out": layer.TOLERANCES[problem.quant]},
        cost=layer.cost,
        peers={"torch-bf16": layer.torch_bf16},
        examples=(
            Problem(5, 128, 144, 3, 2),
            Problem(9, 72, 80, 2, 3, "fp8", ep=2, dtype="fp16", mapped=True),
            Problem(21, 40, 72, 3, 2, "none"),
        ),
        usual=(
            *(Problem(m, 256, 7168, 256, 8) for m in (1, 16, 64, 256, 4096)),
            *(Problem(m, 768, 2048, 128, 8) for m in (1, 16, 64, 256, 4096)),
            *(Problem(m, 768, 2048, 128, 8, quant) for m in (16, 256) for quant in ("fp8", "none")),
        ),
    )
)
