"""The packed products in the ring: its plan, knobs and search space."""

from collections.abc import Callable, Sequence
from typing import Any

from triton import cdiv

from ..core.device import Device
from ..core.hopper import descriptor
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..gemm.grid import plan_join
from ..gemm.ring.kernel import Roles, launch_ring
from ..gemm.ring.unpacking import consume_stream_k, consume_unpacking
from ..gemm.stream_k import in_equal_runs
from .ring_tiles import DEPTHS, Tiling, best_configs, estimate_us, registers_of, resident_programs, with_step
from .schedule import STREAM_K, Packed, WeightsOf, require_aligned
from .variants import JOINS, warps_of


def ring(
    packed: Packed,
    weights_of: WeightsOf,
    tiles_of: Callable[[Problem], tuple[Tiling, ...]],
    loses: Callable[[Problem, Device], bool] = lambda problem, device: False,
    **more: Sequence[int],
) -> Variant:
    """`tiles_of` gives the tiles that there are for a problem, if any. None is tried where the ring `loses`.

    `more` are knobs.
    """
    shape_of = packed.shape_of

    def plan_ring(plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        tiling = with_step(shape_of(problem), config)
        product = packed.product(plan, problem, args, weights_of(problem, args, tiling), tiling)
        require_aligned(product.tokens.matrix.ptr, contiguous=False)
        tokens = descriptor(product.tokens.matrix.ptr, product.BLOCK_M, product.BLOCK_K)
        product = product.by_tma((tokens,), product.weights.descriptors)
        product = product._replace(LOADS_EARLY=shape_of(problem).along_k)  # Behind the launch that reorders.
        roles = Roles(consume_unpacking, config["num_stages"], registers_of(shape_of(problem), config))
        # A program stays for further tiles, so that each one's first loads overlap the stores of the one before.
        shares_tiles, resident = config["join"] == STREAM_K, resident_programs(shape_of(problem), config, plan.device)
        programs = plan.device.programs(product.tiles.units, config["programs_per_sm"] if shares_tiles else resident)
        if shares_tiles:
            product, roles = in_equal_runs(plan, product, programs), roles._replace(consume=consume_stream_k)
        if prefetch_mb := config.get("prefetch_mb"):
            channels = min(product.N * product.splits.ranges, programs * product.BLOCK_N)
            product = product._replace(
                prefetch_bytes=cdiv(prefetch_mb << 20, max(channels, 1) * 64) * 64, admits_late=1
            )
        launch_ring(plan, product, programs, roles, warps_of(config))
        plan_join(plan, product)

    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        known = (config["BLOCK_M"], config["BLOCK_N"], warps_of(config)) in (tile[:3] for tile in tiles_of(problem))
        if not known or shape.n * shape.k >= 2**35:
            return False
        resident = resident_programs(shape, config, device)
        if config["join"] != STREAM_K:
            return resident > 0
        all_steps = shape.tiles(config) * shape.steps(with_step(shape, config))
        return 0 < config["programs_per_sm"] <= resident and all_steps < 2**31

    def ranked(problem: Problem, device: Device) -> list[Config]:
        if loses(problem, device):
            return []
        least = min((tile.block_m for tile in tiles_of(problem)), default=0)
        fitting = tuple(tile for tile in tiles_of(problem) if tile.block_m < 2 * max(problem.m, least))
        return [config for config in best_configs(shape_of(problem), fitting, device) if valid(problem, config, device)]

    def shortlist(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
        configs = ranked(problem, device)
        values: dict[str, Sequence[Any]] = {knob: sorted({config[knob] for config in configs}) for knob in knobs}
        return values | {"join": knobs["join"]} if problem.m <= 16 else values

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        joins = JOINS if shape.splits(with_step(shape, config), device) > 1 else (config["join"],)
        tried = {knob: config[knob] for knob in knobs}
        return any(tried | {"join": join} in ranked(problem, device) for join in joins)

    def misfit(problem: Problem, config: Config, device: Device) -> float:
        shape, tiles = shape_of(problem), {tile[:3]: tile for tile in tiles_of(problem)}
        estimates = [
            estimate_us(shape, tile, each, device)
            for each in (config, *ranked(problem, device)[:1])
            if (tile := tiles.get((each["BLOCK_M"], each["BLOCK_N"], warps_of(each))))
        ]
        return estimates[0] / estimates[-1] if estimates else 1.0

    knobs: dict[str, Sequence[Any]] = {
        "BLOCK_M": (8, 16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        **more,
        "num_stages": DEPTHS,
        "programs_per_sm": (0, 1, 2, 3),
        "join": (*JOINS, STREAM_K),
    }
    return Variant(
        name="ring",
        knobs=knobs,
        plan=plan_ring,
        heuristic=lambda problem, device: next(iter(ranked(problem, device)), None),
        valid=valid,
        shortlist=shortlist,
        promising=promising,
        misfit=misfit,
        architectures=(90,),
        needs_proof=True,
    )
