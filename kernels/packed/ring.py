"""The packed products in the ring: its knobs, search space and heuristic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from triton import cdiv

from ..core.device import Device
from ..core.hopper import descriptor
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..gemm.estimate import Fit, near_best
from ..gemm.grid import plan_join
from ..gemm.ring.kernel import Roles, launch_ring
from ..gemm.ring.stages import STEP_BYTES
from ..gemm.ring.unpacking import consume_unpacking
from ..gemm.weights.nibbles_ring import longest_step
from .schedule import Packed, Shape, WeightsOf, require_aligned
from .variants import JOINS, warps_of

_DEPTHS = (2, 3, 4, 5, 6, 8)
_FIT = Fit(launch_us=2.1, weight_bytes_per_us=3e6, outputs_per_us=1e4, unhidden=0.0)
_ROW_US = 0.0013


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    step_us: float
    """What 128 bytes of each token cost its SM, as measured on an H100."""


HALF_TILES = (
    *(Tiling(16, 64, 4, 0.13), Tiling(16, 128, 4, 0.2), Tiling(32, 64, 4, 0.145), Tiling(32, 128, 8, 0.285)),
    *(Tiling(64, 64, 4, 0.165), Tiling(64, 128, 4, 0.245), Tiling(128, 64, 4, 0.22)),
    *(Tiling(128, 128, 4, 0.365), Tiling(128, 128, 8, 0.395), Tiling(256, 128, 8, 0.59)),
)
"""Those for tokens of 16 bits."""


def _with_step(shape: Shape, config: Config) -> Config:
    step = longest_step(config["BLOCK_M"]) if shape.along_k else STEP_BYTES.value // shape.activation_bytes
    return {"BLOCK_K": step} | config


def _registers(shape: Shape, config: Config) -> int:
    small = config["BLOCK_M"] <= 32 and not (shape.along_k and config["BLOCK_N"] > 16 * warps_of(config))
    return (80 if small else 128) if warps_of(config) == 4 else (104 if small else 168)


def _shared_bytes(shape: Shape, config: Config) -> int:
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], _with_step(shape, config)["BLOCK_K"]
    if shape.along_k:
        scales, scratch = block_n * block_k // 16, 0
    elif shape.activation_bytes == 1:
        scales, scratch = 2 * block_n, block_n * min(4 * block_m, 128)  # The sums change layout on their way out.
    else:
        scales, scratch = (2 * block_n + 128) * (block_k // 32 if shape.group % block_k else 1), 0
    stage = block_k * (block_m * shape.activation_bytes + block_n // 2) + scales + 16
    return config["num_stages"] * stage + scratch + 256


def _resident(shape: Shape, config: Config, device: Device) -> int:
    """How many programs fit an SM."""
    by_registers = 2048 // (_registers(shape, config) * (warps_of(config) + 4))
    return min(by_registers, (device.shared_memory + 1024) // (_shared_bytes(shape, config) + 1024))


def _estimate_us(shape: Shape, tile: Tiling, tiled: Config, device: Device) -> float:
    splits = shape.splits(tiled, device)
    waves = -(-shape.tiles(tiled) * splits // device.sm_count)
    rows = min(shape.m, tile.block_m)
    # Programs that leave room on an SM are not always spread evenly. TMA is slow on rows past the edge.
    resident = _resident(shape, tiled, device)
    crowding = 1 + 0.13 * max(resident - waves, 0) / max(waves, 1)
    if waves > resident > 0:
        waves += -waves % resident  # Programs that share an SM end together, and some SM then gets a full set more.
    step_us = max(tile.step_us * crowding, (rows + 3 * (tile.block_m - rows)) * _ROW_US)
    join_us = (splits > 1) * (1.1 + splits * -(-shape.m // tile.block_m) * rows * shape.n / 4.5e5)
    loop_us = (
        -(-shape.steps(tiled) // splits) * step_us * (tiled["BLOCK_K"] * shape.activation_bytes // STEP_BYTES.value)
    )
    return _FIT.us(waves, loop_us, tile.block_m * tile.block_n, shape.n * shape.k / 2, join_us)


@functools.lru_cache(256)
def _ranked(shape: Shape, tiles: tuple[Tiling, ...], device: Device) -> list[Config]:
    """The tiles and splits whose estimated time is near the best, best first, each as deep as its residency allows."""
    estimates = []
    for tile in tiles:
        config: Config = {
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "join": "last" if shape.m <= 16 else "apart",
        }
        config |= {"num_warps": tile.warps} if shape.activation_bytes == 2 else {}
        if shape.activation_bytes == 2 and not shape.along_k:
            # A long step reads each group's scales once, which pays where unpacking is slower than multiplying.
            config["BLOCK_K"] = 128 if tile.block_m <= 64 and shape.group % 128 == 0 else 64
            # It gains only behind a launch that overlaps it, as in a model, so a search would not find it.
            config["prefetch_mb"] = 2 if shape.m <= 16 else 0
        seen = set()
        for per_sm in (1, 2, 3):
            tiled = _with_step(shape, config | {"programs_per_sm": per_sm})
            splits = shape.splits(tiled, device)
            waves = -(-shape.tiles(tiled) * splits // device.sm_count)
            residents = {depth: _resident(shape, config | {"num_stages": depth}, device) for depth in _DEPTHS[1:]}
            together = min(waves, max(residents.values()))
            if splits in seen or together < per_sm > 1:
                continue
            seen.add(splits)
            depth = max(depth for depth, count in residents.items() if count >= max(together, 1))
            us = _estimate_us(shape, tile, tiled | {"num_stages": depth}, device)
            estimates.append((us, config | {"programs_per_sm": per_sm, "num_stages": depth}))
    return near_best(estimates, 1.35)[:6]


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
        tiling = _with_step(shape_of(problem), config)
        product = packed.product(plan, problem, args, weights_of(problem, args, tiling), tiling)
        require_aligned(product.tokens.matrix.ptr, contiguous=False)
        tokens = descriptor(product.tokens.matrix.ptr, product.BLOCK_M, product.BLOCK_K)
        product = product.by_tma((tokens,), product.weights.descriptors)
        product = product._replace(LOADS_EARLY=shape_of(problem).along_k)  # Behind the launch that reorders.
        roles = Roles(consume_unpacking, config["num_stages"], _registers(shape_of(problem), config))
        # A program stays for further tiles, so that each one's first loads overlap the stores of the one before.
        programs = plan.device.programs(product.tiles.units, _resident(shape_of(problem), config, plan.device))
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
        return known and shape.n * shape.k < 2**35 and _resident(shape, config, device) > 0

    def ranked(problem: Problem, device: Device) -> list[Config]:
        if loses(problem, device):
            return []
        least = min((tile.block_m for tile in tiles_of(problem)), default=0)
        fitting = tuple(tile for tile in tiles_of(problem) if tile.block_m < 2 * max(problem.m, least))
        return [config for config in _ranked(shape_of(problem), fitting, device) if valid(problem, config, device)]

    def shortlist(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
        configs = ranked(problem, device)
        values: dict[str, Sequence[Any]] = {knob: sorted({config[knob] for config in configs}) for knob in knobs}
        return values | {"join": JOINS} if problem.m <= 16 else values

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        joins = JOINS if shape.splits(_with_step(shape, config), device) > 1 else (config["join"],)
        tried = {knob: config[knob] for knob in knobs}
        return any(tried | {"join": join} in ranked(problem, device) for join in joins)

    def misfit(problem: Problem, config: Config, device: Device) -> float:
        shape, tiles = shape_of(problem), {tile[:3]: tile for tile in tiles_of(problem)}
        estimates = [
            _estimate_us(shape, tile, _with_step(shape, each), device)
            for each in (config, *ranked(problem, device)[:1])
            if (tile := tiles.get((each["BLOCK_M"], each["BLOCK_N"], warps_of(each))))
        ]
        return estimates[0] / estimates[-1] if estimates else 1.0

    knobs: dict[str, Sequence[Any]] = {
        "BLOCK_M": (8, 16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        **more,
        "num_stages": _DEPTHS,
        "programs_per_sm": (0, 1, 2, 3),
        "join": JOINS,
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
