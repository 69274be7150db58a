"""The kernel of `fused_experts`: one plan for all of a layer's launches, so that they are tuned together.

It sorts and quantizes, multiplies by the gate and up weights with SiLU, multiplies by the down weights, and sums. An
fp8 intermediate is quantized by the first product if a tile holds a whole scale group, else by a launch of its own.
"""

import triton.language as tl

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.plan import Plan
from tilefit.kernels.core.registry import declare
from tilefit.kernels.core.spec import Config, Kernel, Variant
from tilefit.kernels.grouped import layer, routing
from tilefit.kernels.grouped.layer import Layer, Problem
from tilefit.kernels.grouped.product import Product, plan_rows
from tilefit.kernels.grouped.reference import BLOCK
from tilefit.kernels.grouped.rows import rows_kernel
from tilefit.kernels.grouped.tiling import KNOBS, Tiling, Work, guess, invariant

_KNOBS = {
    "BLOCK_M": KNOBS["BLOCK_M"],
    "UP_BLOCK_N": (64, 128),
    "DOWN_BLOCK_N": (64, 128, 256),
    "BLOCK_K": (64, 128, 256),
    "num_stages": KNOBS["num_stages"],
    "down_stages": (1, 2, 3, 4),
    # The most: a product whose tiles are too large for that many runs as many as fit.
    "programs_per_sm": (0, 1, 4),
}


def _works(problem: Problem) -> tuple[Work, Work]:
    m, n, k, experts, topk, quant, ep = problem[:7]
    up = Work(-(-m * topk // ep), experts, n, k, 2 if quant == "none" else 1, quant == "fp8-block", gated=True)
    return up, up._replace(n=k, k=n, gated=False)


def _tiling(work: Work, config: Config, device: Device) -> Tiling:
    block_m = config["BLOCK_M"]
    block_n = config["UP_BLOCK_N" if work.gated else "DOWN_BLOCK_N"]
    stages = config["num_stages" if work.gated else "down_stages"]
    tiling = Tiling(block_m, 32 if block_m == 128 else 0, block_n, config["BLOCK_K"], 4, stages, 0)
    if block_m == 128 or tiling.sums_per_thread(work) > 128:
        tiling = tiling._replace(num_warps=8)
    return tiling._replace(programs_per_sm=min(config["programs_per_sm"], tiling.resident(work, device)))


def _knobs(up: Tiling, down: Tiling) -> Config:
    values = up.BLOCK_M, up.BLOCK_N, down.BLOCK_N, up.BLOCK_K, up.num_stages, min(down.num_stages, 4), 4
    return dict(zip(_KNOBS, values, strict=True))


def _plan(plan: Plan, problem: Problem, args: Layer, config: Config) -> None:
    if not args.out.numel():
        return
    m, n, k, experts, topk = problem[:5]
    up_work, down_work = _works(problem)
    blockwise, fp8 = up_work.blockwise, problem.quant != "none"
    tokens = routing.Quantized(plan, m, k, blockwise) if fp8 else None
    ends, sources, places = routing.plan_route(plan, args.x, args.topk_ids, args.expert_map, experts, tokens)
    hidden = routing.Quantized(plan, m * topk, n, blockwise) if fp8 else None

    fuses = hidden is not None and blockwise and config["UP_BLOCK_N"] == BLOCK
    activated = hidden.codes if hidden and fuses else plan.empty((m * topk, n), args.x.dtype)
    up = Product(args.x, args.w1, activated, ends, blockwise=blockwise, activation="silu", gated=True, sources=sources)
    if tokens:
        up = up._replace(a=tokens.codes, scale_a=tokens.scales, scale_w=args.w1_scale)
    if hidden and fuses:
        up = up._replace(scale_out=hidden.scales, rounding=tl.bfloat16 if problem.dtype == "bf16" else tl.float16)
    plan_rows(plan, up, _tiling(up_work, config, plan.device), up_work.rows)
    if hidden and not fuses:
        routing.plan_quantize(plan, activated, ends, hidden)

    down = Product(activated, args.w2, plan.empty((m * topk, k), args.x.dtype), ends, blockwise=blockwise)
    if hidden:
        down = down._replace(a=hidden.codes, scale_a=hidden.scales, scale_w=args.w2_scale)
    plan_rows(plan, down, _tiling(down_work, config, plan.device), down_work.rows)
    routing.plan_combine(plan, down.out, places, args.topk_weights, args.factor, args.out)


def _valid(problem: Problem, config: Config, device: Device) -> bool:
    return all(_tiling(work, config, device).is_valid(work, device) for work in _works(problem))


def _promising(problem: Problem, config: Config, device: Device) -> bool:
    return all(_tiling(work, config, device).is_promising(work, device) for work in _works(problem))


FUSED_EXPERTS = declare(
    Kernel(
        name="fused_experts",
        summary="A whole MoE layer, from tokens and their routing to the weighted sum",
        operators={"fused_experts": {}},
        problem=Problem,
        batch="m",
        sizes=("n", "k", "experts", "topk", "ep"),
        incidental=("dtype",),
        choices={"quant": (*layer.TOLERANCES,), "dtype": ("bf16", "fp16")},
        check_problem=layer.check,
        min_arch=lambda problem: 80 if problem.quant == "none" else 89,
        variants=(
            Variant(
                name="triton",
                knobs=_KNOBS,
                plan=_plan,
                heuristic=lambda problem, device: _knobs(*(guess(work, device) for work in _works(problem))),
                sources=(routing.route_kernel, rows_kernel, routing.quantize_kernel, routing.combine_kernel),
                valid=_valid,
                promising=_promising,
                shortlist=lambda problem, device: {"num_stages": (1, 2, 3, 4, 6), "programs_per_sm": (0, 4)},
            ),
        ),
        batch_invariant=lambda problem, device: {
            "variant": "triton",
            **_knobs(*(invariant(work, device) for work in _works(problem))),
        },
        make_args=layer.make_args,
        reference=layer.reference,
        outputs=lambda problem: {"out": layer.TOLERANCES[problem.quant]},
        cost=layer.cost,
        peers={"torch-bf16": layer.torch_bf16},
        examples=(
            Problem(5, 128, 144, 3, 2),
            Problem(9, 72, 80, 2, 3, "fp8", ep=2, dtype="fp16"),
            Problem(21, 40, 72, 3, 2, "none"),
        ),
        usual=(
            *(Problem(m, 256, 7168, 256, 8) for m in (16, 64, 256, 4096)),
            *(Problem(m, 768, 2048, 128, 8) for m in (16, 64, 256, 4096)),
            *(Problem(m, 768, 2048, 128, 8, quant) for m in (16, 256) for quant in ("fp8", "none")),
        ),
    )
)
