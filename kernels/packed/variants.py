"""The knobs, search spaces and heuristics that the packed products share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..core.device import Device
from ..core.matrix import matrix
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..gemm import portable_configs
from ..gemm.dense import plan_portable
from ..gemm.grid import on_grid, plan_join
from ..gemm.operands import Operands
from ..gemm.operands import Shape as DenseShape
from ..gemm.portable import launch_portable, unpack_kernel
from ..gemm.product import Output, Product
from .schedule import Packed, Shape, WeightsOf

JOINS = ("last", "apart")
"""Who adds up a tile's partial sums: the last of its programs to finish, or a second launch."""

_SHORTEST_SPAN = 16


def warps_of(config: Config) -> int:
    """QServe's layout gives each warp 32 channels, so it has no knob for this."""
    return config.get("num_warps", config["BLOCK_N"] // 32)


def scale_span(shape: Shape, config: Config) -> int:
    """For how many `k` of a GPTQ tile one row of scales is loaded."""
    # Triton pipelines a load only if each thread takes 4 bytes, so a step loads two scales a thread, if need be twice.
    rows = max(1, 64 * config.get("num_warps", 0) // config["BLOCK_N"])
    span = math.gcd(shape.group, config["BLOCK_K"])
    return min(span, config["BLOCK_K"] // rows) if span >= _SHORTEST_SPAN else 1


def _shared_bytes(shape: Shape, config: Config) -> int:
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    scale_rows = 1 if shape.activation_bytes == 1 else block_k // scale_span(shape, config)
    stage = block_k * (block_m * shape.activation_bytes + block_n * shape.bits // 8) + scale_rows * block_n * 10
    # Some cards pass the unpacked tile through shared memory too.
    return max(stage * config["num_stages"] + block_n * block_k * shape.activation_bytes, 2 * block_m * block_n)


def _fused_valid(shape: Shape, config: Config, device: Device) -> bool:
    warp_channels = config["BLOCK_N"] // warps_of(config)
    return (
        warp_channels in (16, 32)
        and warps_of(config) >= 4
        and warp_channels * config["BLOCK_M"] <= 4096
        and (shape.group % _SHORTEST_SPAN == 0 or config["BLOCK_K"] == 32)
        and _shared_bytes(shape, config) <= device.shared_memory
    )


def _token_blocks(m: int) -> tuple[int, ...]:
    return next(((block,) for block in (16, 32, 64) if m <= block), (64, 128))


def _step(shape: Shape) -> int:
    return 32 if shape.group % _SHORTEST_SPAN else 128 if shape.m <= 32 else 128 // shape.activation_bytes


def _fused_shortlist(shortest: int, shape: Shape, device: Device) -> dict[str, Sequence[Any]]:
    guess = _fused_heuristic(shortest, shape, device)
    return {knob: (value,) for knob, value in guess.items()} | {
        "BLOCK_M": _token_blocks(shape.m),
        "programs_per_sm": (2, 3) if shape.m <= 32 else (1, 2),
        "join": JOINS if shape.m <= 16 else ("apart",),
    }


def _fused_promising(shortest: int, shape: Shape, config: Config, device: Device) -> bool:
    """Leaves out what the guess launches too."""
    guess, splits = _fused_heuristic(shortest, shape, device), shape.splits(config, device)
    same_grid = splits == shape.splits(config | {"programs_per_sm": guess["programs_per_sm"]}, device)
    if same_grid and config["programs_per_sm"] != guess["programs_per_sm"]:
        return False
    return splits > 1 or config["join"] == guess["join"]


def _deepest(shape: Shape, config: Config, device: Device, depths: Sequence[int]) -> Config:
    """The config with the first of `depths` that fits, in shorter steps if none does."""
    steps = [step for step in (256, 128, 64, 32) if step <= config["BLOCK_K"]]
    candidates = (config | {"BLOCK_K": step, "num_stages": depth} for step in steps for depth in depths)
    return next(each for each in candidates if _fused_valid(shape, each, device))


def unpaired(shape: Shape, config: Config, device: Device) -> Config:
    """The config, cut down so that it fits when a row of scales is loaded for every `k`."""
    shortened = config | {"BLOCK_K": 32, "BLOCK_N": min(config["BLOCK_N"], 128)}
    return _deepest(shape._replace(group=1), shortened, device, range(config["num_stages"], 0, -1))


def _fused_heuristic(shortest: int, shape: Shape, device: Device) -> Config:
    config: Config = {"BLOCK_M": _token_blocks(shape.m)[-1], "BLOCK_N": 128, "BLOCK_K": max(_step(shape), shortest)}
    config |= {"programs_per_sm": 2, "join": "apart"}
    if shape.activation_bytes == 2:
        # With a long step, the unpacked weights leave four warps too few registers for a tall tile's sums.
        config["num_warps"] = 8 if config["BLOCK_M"] * config["BLOCK_K"] >= 128 * 128 else 4
        if shape.m <= 16:
            config |= {"programs_per_sm": 3, "join": "last"}
    return _deepest(shape, config, device, (4, 3, 2, 1))


def fused(
    packed: Packed,
    weights_of: WeightsOf,
    fitted: Callable[[Problem, Config, Device], Config] = lambda problem, config, device: config,
    shortest: int = 32,
    **more_knobs: Sequence[int],
) -> Variant:
    """The portable product, which unpacks weights in registers, in steps of at least `shortest`.

    `fitted` may cut a config down for a call's dtype.
    """

    def plan_fused(plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        config = fitted(problem, config, plan.device)
        product = packed.product(plan, problem, args, weights_of(problem, args, config), config)
        launch_portable(plan, product, product.tiles.units, warps_of(config), config["num_stages"])
        plan_join(plan, product)

    return Variant(
        name="fused",
        knobs={
            "BLOCK_M": (16, 32, 64, 128, 256),
            "BLOCK_N": (64, 128, 256),
            "BLOCK_K": tuple(step for step in (32, 64, 128, 256) if step >= shortest),
            **more_knobs,
            "num_stages": (1, 2, 3, 4, 5, 6),
            "programs_per_sm": (0, 1, 2, 3, 4),
            "join": JOINS,
        },
        plan=plan_fused,
        heuristic=partial(_fused_heuristic, shortest),
        valid=_fused_valid,
        promising=partial(_fused_promising, shortest),
        shortlist=partial(_fused_shortlist, shortest),
    ).by_shape(packed.shape_of)


def batch_invariant(shape_of: Callable[[Problem], Shape], shortest: int = 32) -> Callable[[Problem, Device], Config]:
    """The fused product with K left whole: each output is then one chain of 16-wide sums, whatever the tile."""

    def config(problem: Problem, device: Device) -> Config:
        shape = shape_of(problem)
        whole = _fused_heuristic(shortest, shape, device) | {"variant": "fused", "programs_per_sm": 0}
        narrow = whole | {"BLOCK_N": 64}
        return narrow if shape.tiles(whole) < device.sm_count and _fused_valid(shape, narrow, device) else whole

    return config


def dense(packed: Packed, weights_of: WeightsOf, pays_from: Callable[[Problem], int]) -> Variant:
    """Unpacks the whole weight into a workspace and runs a dense product, which beats `fused` from `pays_from` rows."""

    def plan_both(plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        if not problem.m:
            return
        tokens = packed.tokens_of(plan, problem, args)
        operands = Operands(tokens, plan.empty((problem.n, problem.k), tokens.dtype), args.out)
        sizes = 1, problem.n, problem.k, 1, config["BLOCK_N"], config["BLOCK_K"]
        unpacking = Product(None, weights_of(problem, args, config), None, Output(matrix(operands.b)), *sizes)
        unpacking = on_grid(plan, unpacking, packed.shape_of(problem).steps(config), band=None)
        plan.launch(unpack_kernel, (unpacking.tiles.units * unpacking.tiles.steps,), unpacking)
        tiling = portable_configs.heuristic(DenseShape.of(operands), plan.device)
        plan_portable(plan, problem, operands, tiling, packed.epilogue_of(args))

    guess = {"BLOCK_N": 32, "BLOCK_K": 256}
    return Variant(
        name="dense",
        knobs={"BLOCK_N": (32, 64), "BLOCK_K": (128, 256)},
        plan=plan_both,
        heuristic=lambda problem, device: guess if problem.m >= pays_from(problem) else None,
        shortlist=lambda problem, device: {knob: (value,) for knob, value in guess.items()},
        promising=lambda problem, config, device: 2 * problem.m >= pays_from(problem),
    )
