"""The packed products in the streaming pipeline: its knobs, search space and heuristic."""

from collections.abc import Callable

from ..core.device import Device
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..gemm.stream import WARP_K, stream_kernel
from .schedule import Packed, Shape, WeightsOf, require_aligned

_WARP_CHANNELS = 32
_WARPS_PER_SM = 16
# Timed alone, `early` can win. In a model the next product then prefetches too soon, which cost a layer up to 5%.
_OVERLAPS = (("late", 4), ("late", 8), ("late", 12))


def _tiling(config: Config) -> Config:
    warps_k = config["num_warps"] * _WARP_CHANNELS // config["BLOCK_N"]
    return config | {"BLOCK_K": WARP_K.value * warps_k, "join": "last"}


def _registers(shape: Shape, config: Config) -> int:
    """A thread's allowance. At 128, sixteen warps fit an SM: one program's, or eight and the next launch's eight."""
    needed = 48 + config["num_stages"] * (20 + config["BLOCK_M"] * shape.activation_bytes)
    return 128 if needed <= 128 else 255


def _token_block(m: int) -> int:
    return 8 if m <= 8 else 16


def _guess(shape: Shape, device: Device) -> Config:
    """The narrowest tiles that give each SM one, or most of them two to four, with as many warps as then fit."""
    widths = [width for width in (32, 64, 128) if shape.n % width == 0] or [32]
    per_sm = {width: shape.n // width / device.sm_count for width in widths}
    even = (width for width, tiles in per_sm.items() if tiles <= 1 or 1.4 < tiles <= 2 or 2.8 < tiles <= 4)
    block_n = next(even, widths[-1])
    waves = -(-shape.n // (block_n * device.sm_count))
    with_work = -(-shape.k // WARP_K.value) * block_n // _WARP_CHANNELS
    warps = next((count for count in (16, 8) if count * waves <= _WARPS_PER_SM and count <= with_work), 4)
    config: Config = {"BLOCK_M": _token_block(shape.m), "BLOCK_N": block_n, "num_warps": warps}
    deep = waves > 1 and _registers(shape, config | {"num_stages": 2}) == 128
    return config | {"num_stages": 1 + deep, "programs_per_sm": 1, "prefetch_mb": 4, "admit": "late"}


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    guess, tiling = _guess(shape, device), _tiling(config)
    splits = shape.splits(tiling, device)
    warps_per_sm = shape.tiles(tiling) * splits * config["num_warps"] / device.sm_count
    if config["num_warps"] == 4:
        fills = splits == 1 and 6 < warps_per_sm <= _WARPS_PER_SM
    else:
        fills = _registers(shape, config) == 128 and 10 < warps_per_sm < 2 * _WARPS_PER_SM
    same_binary = all(config[knob] == guess[knob] for knob in ("BLOCK_N", "num_warps"))
    # Wider tiles pay for their partial sums only by sharing more than eight rows of activations.
    return (config["admit"], config["prefetch_mb"]) in _OVERLAPS and (
        same_binary or (fills and (splits == 1 or shape.m > 8))
    )


def stream(
    packed: Packed, weights_of: WeightsOf, best_up_to: int, takes: Callable[[Problem], bool] = lambda problem: True
) -> Variant:
    shape_of = packed.shape_of

    def plan_stream(plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        product = packed.product(plan, problem, args, weights_of(problem, args, config), _tiling(config), band=None)
        require_aligned(product.tokens.matrix.ptr, contiguous=False)
        step_bytes = product.tiles.units * product.BLOCK_N * product.BLOCK_K // 2
        plan.launch(
            stream_kernel,
            (product.tiles.units,),
            product._replace(admits_late=int(config["admit"] == "late")),
            lead=-(-config["prefetch_mb"] * 2**20 // step_bytes),
            STAGES=config["num_stages"],
            num_warps=config["num_warps"],
            maxnreg=_registers(shape_of(problem), config),
        )

    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        whole_tiles = shape.n % config["BLOCK_N"] == 0 and shape.k % WARP_K.value == 0
        short_offsets = shape.n * shape.k < 2**33
        fits = config["num_warps"] * _registers(shape, config) <= 2048
        return takes(problem) and shape.m <= config["BLOCK_M"] and whole_tiles and short_offsets and fits

    def heuristic(problem: Problem, device: Device) -> Config | None:
        config = _guess(shape_of(problem), device)
        return config if problem.m <= best_up_to and valid(problem, config, device) else None

    return Variant(
        name="stream",
        knobs={
            "BLOCK_M": (8, 16),
            "BLOCK_N": (32, 64, 128),
            "num_warps": (4, 8, 16),
            "num_stages": (1, 2),
            "programs_per_sm": (0, 1, 2),
            "prefetch_mb": (0, 4, 8, 12),
            "admit": ("early", "late"),
        },
        plan=plan_stream,
        heuristic=heuristic,
        valid=valid,
        shortlist=lambda problem, device: {"BLOCK_M": (_token_block(problem.m),), "programs_per_sm": (1,)},
        promising=lambda problem, config, device: _promising(shape_of(problem), config, device),
        misfit=lambda problem, config, device: 1.0 if _promising(shape_of(problem), config, device) else 2.0,
        architectures=(90,),
        needs_proof=True,
    )
