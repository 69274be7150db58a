"""The kernel of `fused_experts` with 4-bit weights: one plan for all of a layer's launches.

It sorts and reorders the tokens' columns, multiplies by the first weights, gates, multiplies by the second, and sums.
The portable variant is here. Its first product splits K when a few tokens would leave SMs idle.
"""

import torch
from triton import cdiv

from ..core.device import Device
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..formats import int4
from ..gemm.portable import launch_portable
from ..gemm.weights.nibbles import STEP, Nibbles
from . import layer_4bit, routing
from .gating import ACTIVATIONS, plan_gating
from .layer import result_dtype
from .layer_4bit import CODINGS, Layer, Problem, Weights, first_product
from .operands import Grouped, product_of
from .ring_4bit import RING
from .rowwise_variants import ROWWISE_4BIT
from .schedule import Groups
from .tiling import KNOBS, Tiling

_MOST_PARTIAL_ROWS = 1024
_KNOBS = {
    "BLOCK_M": KNOBS["BLOCK_M"],
    "UP_BLOCK_N": (64, 128),
    "DOWN_BLOCK_N": (64, 128, 256),
    "split_k": (1, 2, 4, 8),
    "num_stages": (2, 3, 4, 6),
    "down_stages": (1, 2, 3, 4),
    "programs_per_sm": (0, 1, 2, 3, 4),
}


def _tilings(config: Config) -> tuple[Tiling, Tiling]:
    def tiling(block_n: int, stages: int) -> Tiling:
        # A thread holds its share of a step's unpacked weights as well as its sums.
        warps = 8 if block_n * (config["BLOCK_M"] + STEP // 2) > 128 * 128 else 4
        return Tiling(config["BLOCK_M"], 0, block_n, STEP, warps, stages, config["programs_per_sm"])

    return tiling(config["UP_BLOCK_N"], config["num_stages"]), tiling(config["DOWN_BLOCK_N"], config["down_stages"])


def _plan_product(plan: Plan, problem: Problem, rows: Grouped, weights: Weights, tiling: Tiling) -> None:
    unpacked = Nibbles.of(CODINGS[problem.quant], layer_4bit.scale_group(problem), rows.a.dtype, *weights[:3])
    product = product_of(rows._replace(scale_w=weights.by_channel), tiling.BLOCK_M, tiling.BLOCK_N, tiling.BLOCK_K)
    groups = Groups.of(rows.sizes, "ends", problem.experts, cdiv(product.K, tiling.BLOCK_K))._replace(
        SPLITS=rows.splits
    )
    programs = tiling.programs(plan.device, first_product(problem).rows, problem.experts, product.N * rows.splits)
    launch_portable(
        plan, product._replace(weights=unpacked, tiles=groups), programs, tiling.num_warps, tiling.num_stages
    )


def _plan(plan: Plan, problem: Problem, args: Layer, config: Config) -> None:
    if not args.out.numel():
        return
    (up_tiling, down_tiling), splits = _tilings(config), config["split_k"]
    pairs, dtype = problem.m * problem.topk, args.x.dtype
    tokens = routing.Rows(plan, problem.m, problem.k, "none", dtype)
    ends, sources, places = routing.plan_route(plan, args.x, args.topk_ids, args.expert_map, problem.experts, tokens)

    sums = plan.empty((splits, pairs, args.w1.shape[1]), result_dtype(dtype) if splits == 1 else torch.float32)
    _plan_product(
        plan, problem, Grouped(tokens.values, args.w1, sums, ends, sources=sources, splits=splits), args.up, up_tiling
    )
    hidden = plan_gating(plan, sums, ends, args.w1_bias, problem.activation, args.limit, dtype)

    results = plan.empty((pairs, problem.k), result_dtype(dtype))
    _plan_product(plan, problem, Grouped(hidden, args.w2, results, ends, bias=args.w2_bias), args.down, down_tiling)
    routing.plan_combine(plan, results, places, args.topk_weights, args.factor, args.out)


def _shared_bytes(tiling: Tiling, device: Device) -> int:
    # Each span of 32 weights comes with a word for its scales, and one for any zero.
    stage = tiling.BLOCK_K * (2 * tiling.BLOCK_M + tiling.BLOCK_N * 3 // 4)
    loop = stage * tiling.num_stages
    if not device.has_tma:  # One stage is in registers, but under Triton 3.6 the unpacked tile may not be.
        loop += 2 * tiling.BLOCK_N * tiling.BLOCK_K - stage * (tiling.num_stages > 1)
    # Afterwards, a tile of fp32 results may pass through the same memory.
    return max(loop, 4 * tiling.BLOCK_M * tiling.BLOCK_N) + 2048


def _valid(problem: Problem, config: Config, device: Device) -> bool:
    # Partial sums are worth their memory only for a few rows.
    splits_fit = config["split_k"] == 1 or problem.m * problem.topk * config["split_k"] <= _MOST_PARTIAL_ROWS
    return splits_fit and all(_shared_bytes(each, device) <= device.shared_memory for each in _tilings(config))


def _splits(problem: Problem, device: Device) -> int:
    """The most that keep to three programs an SM, each with at least four steps."""
    work = first_product(problem)
    tiles = min(work.rows, work.groups) * cdiv(work.n, 128)
    most = min(3 * device.sm_count // max(tiles, 1), work.k // (4 * STEP))
    return max(splits for splits in _KNOBS["split_k"] if splits <= max(most, 1))


def _fitted(problem: Problem, device: Device, block_m: int, splits: int) -> Config:
    """The deepest pipelines and the most splits that are valid."""
    down_stages = min(cdiv(problem.n, STEP) + 1, 3)
    candidates = (
        dict(zip(_KNOBS, (block_m, width, width, split_k, stages, min(down_stages, stages), 0), strict=True))
        for split_k in (splits, 1)
        for width in (128, 64)
        for stages in (4, 3, 2)
    )
    return next(each for each in candidates if _valid(problem, each, device))


def _heuristic(problem: Problem, device: Device) -> Config:
    return _fitted(problem, device, first_product(problem).block_m, _splits(problem, device))


def _batch_invariant(problem: Problem, device: Device) -> Config:
    return {"variant": "triton", **_fitted(problem, device, 32, 1)}


def _shortlist(problem: Problem, device: Device) -> dict[str, tuple[int, ...]]:
    guess = _heuristic(problem, device)
    few_rows, splits = guess["BLOCK_M"] == 16, guess["split_k"]
    return {
        "BLOCK_M": (16,) if few_rows else (guess["BLOCK_M"] // 2, guess["BLOCK_M"]),
        "UP_BLOCK_N": (64, 128) if few_rows else (128,),
        "DOWN_BLOCK_N": (128, 256) if guess["BLOCK_M"] < 128 else (128,),  # The largest tile spills.
        "split_k": tuple(each for each in _KNOBS["split_k"] if few_rows and each in (splits, 2 * splits)) or (1,),
        "num_stages": (3, 4),
        "down_stages": (guess["down_stages"],),
        "programs_per_sm": (0, 3 if few_rows else 2),
    }


_MODELS = (  # gpt-oss-120b and Kimi-K2.5 at TP 8, and Qwen3-30B-A3B
    Problem(0, 384, 2880, 128, 4, "mxfp4", activation="swigluoai", bias=True),
    Problem(0, 256, 7168, 384, 8, "int4"),
    Problem(0, 768, 2048, 128, 8, "nvfp4"),
)

FUSED_EXPERTS_4BIT = declare(
    Kernel(
        name="fused_experts_4bit",
        summary="`fused_experts` with int4, MXFP4 or NVFP4 weights",
        operators={"fused_experts_4bit": {}},
        problem=Problem,
        batch="m",
        sizes=("n", "k", "experts", "topk", "ep"),
        incidental=("bias", "dtype", "mapped"),
        choices={
            "quant": layer_4bit.QUANTS,
            "group": int4.GROUPS,
            "activation": ACTIVATIONS,
            "dtype": ("bf16", "fp16"),
        },
        check_problem=layer_4bit.check,
        variants=(
            ROWWISE_4BIT,
            RING,
            Variant(name="triton", knobs=_KNOBS, plan=_plan, heuristic=_heuristic, valid=_valid, shortlist=_shortlist),
        ),
        batch_invariant=_batch_invariant,
        make_args=layer_4bit.make_args,
        reference=layer_4bit.reference,
        outputs=lambda problem: {"out": layer_4bit.TOLERANCE},
        cost=layer_4bit.cost,
        examples=(
            Problem(3, 32, 96, 2, 2, activation="swigluoai", bias=True),
            Problem(4, 96, 32, 1, 2, "nvfp4", ep=2, activation="relu2_no_mul", dtype="fp16", mapped=True),
            Problem(3, 64, 192, 1, 1, "int4", group=64, zeros=True),
        ),
        usual=tuple(model._replace(m=m) for model in _MODELS for m in (1, 16, 2048)),
    )
)
