"""What the Gluon wgmma products share: one warp fills a ring of stages by TMA, and the others unpack and multiply.

A step is two chunks. Each is unpacked into registers while the wgmma of the one before still runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ..core.device import Device
from ..core.hopper import sync_threads, tma_load
from ..core.overlap import admit_kernel_behind, await_kernel_ahead
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from ..gemm.ring import STEP_BYTES
from .schedule import Shape
from .variants import JOINS, ShapeOf, warps_of

_DEPTHS = (2, 3, 4, 5, 6, 8)
_WEIGHTS_PER_US = 6e6  # At an H100's 3 TB/s.
_ROW_US = 0.0013


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    step_us: float
    """What one step costs its SM, as measured on an H100."""


@gluon.jit
def produce(
    a_tma: tma.tensor_descriptor,
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    descriptors: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    COORDINATES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`COORDINATES(work, step)` says where each of the weights' descriptors is read."""
    STAGES: gl.constexpr = a_ring.shape[0]
    full, empty = barriers
    await_kernel_ahead(PDL)
    for step in range(work.first, work.end):
        slot = (step - work.first) % STAGES
        mbarrier.wait(empty.index(slot), (step - work.first) // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(slot), a_tma.block_type.nbytes + _bytes_of(descriptors.type))
        coordinates = COORDINATES(work, step)
        for i in gl.static_range(len(descriptors)):
            tma_load(descriptors[i], coordinates[i], full.index(slot), rings[i].index(slot))
        tma_load(a_tma, [work.m0, step * a_ring.shape[2]], full.index(slot), a_ring.index(slot))


@gluon.constexpr_function
def _bytes_of(descriptors: Any) -> int:
    return sum(each.block_type.nbytes for each in descriptors.types)


@gluon.jit
def halves(words: gl.tensor) -> gl.tuple:
    """A step's `[rows, words]` as two chunks."""
    return gl.split(words.reshape(words.shape[0], 2, words.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def consume(
    acc: gl.tensor,
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    READ: gl.constexpr,
    UNPACK: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tensor:
    """`READ(work, rings, slot)` gives the two chunks of a stage, and `UNPACK` makes one of them an operand."""
    STAGES: gl.constexpr = a_ring.shape[0]
    CHUNK: gl.constexpr = a_ring.shape[2] // 2
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // a_ring.dtype.primitive_bitwidth)
    full, empty = barriers
    await_kernel_ahead(PDL)
    admit_kernel_behind(PDL)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    # If the loop might not run, the zeros would reach the last wait, and ptxas would wait after every wgmma.
    gl.assume(work.end - work.first > 0)
    for step in range(work.end - work.first):
        mbarrier.wait(full.index(slot), phase)
        chunks = READ(work, rings, slot)
        tokens = a_ring.index(slot).permute((1, 0))
        for i in gl.static_range(2):
            weights = gl.convert_layout(UNPACK(chunks[i]), LEFT, assert_trivial=True)
            acc = warpgroup_mma_wait(1, (warpgroup_mma(weights, tokens.slice(i * CHUNK, CHUNK), acc, is_async=True),))
            if i == 0:
                sync_threads()  # One thread arrives for all, so every warp must have finished with the last stage.
                mbarrier.arrive(empty.index(gl.where(slot == 0, STAGES, slot) - 1), pred=step > 0)
        wraps = slot == STAGES - 1
        slot, phase = gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
    return warpgroup_mma_wait(0, (acc,))


@gluon.constexpr_function
def wgmma_layout(warps: int, tokens: int, bits: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tokens, 256 // bits])


def tiling(shape: Shape, config: Config) -> Config:
    """The config as `Schedule` reads it."""
    return config | {"BLOCK_K": STEP_BYTES.value // shape.activation_bytes}


def options(config: Config) -> dict[str, Any]:
    # The producer takes a warpgroup's registers at launch, and hands most of them over.
    small = config["BLOCK_M"] <= 32
    registers = (80 if small else 128) if warps_of(config) == 4 else (104 if small else 168)
    return {"STAGES": config["num_stages"], "num_warps": warps_of(config), "maxnreg": registers}


def _shared_bytes(shape: Shape, config: Config) -> int:
    block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
    if shape.activation_bytes == 1:
        # The sums change layout on their way out.
        weights, scales, scratch = block_n * 64, 2 * block_n, block_n * min(4 * block_m, 128)
    else:
        weights, scales, scratch = block_n * 32, (2 * block_n + 128) * (1 if shape.group % 64 == 0 else 2), 0
    return config["num_stages"] * (block_m * STEP_BYTES.value + weights + scales + 16) + scratch + 256


def _resident(shape: Shape, config: Config, device: Device) -> int:
    """How many programs fit an SM."""
    by_registers = 2048 // (options(config)["maxnreg"] * (warps_of(config) + 4))
    return min(by_registers, (device.shared_memory + 1024) // (_shared_bytes(shape, config) + 1024))


def _estimate_us(shape: Shape, tile: Tile, tiled: Config, device: Device) -> float:
    splits = shape.splits(tiled, device)
    waves = -(-shape.tiles(tiled) * splits // device.sm_count)
    rows = min(shape.m, tile.block_m)
    # Programs that leave room on an SM are not always spread evenly. TMA is slow on rows past the edge.
    resident = _resident(shape, tiled, device)
    crowding = 1 + 0.13 * max(resident - waves, 0) / max(waves, 1)
    if waves > resident > 0:
        waves += -waves % resident  # Programs that share an SM end together, and some SM then gets a full set more.
    step_us = max(tile.step_us * crowding, (rows + 3 * (tile.block_m - rows)) * _ROW_US)
    us = max(waves * -(-shape.steps(tiled) // splits) * step_us, shape.n * shape.k / _WEIGHTS_PER_US)
    # Both terms are fitted too: filling and draining a tile, and a second pass over the partial sums.
    us += 2.1 + waves * tile.block_m * tile.block_n / 1e4
    return us + (splits > 1) * (1.1 + splits * -(-shape.m // tile.block_m) * rows * shape.n / 4.5e5)


@functools.lru_cache(256)
def _ranked(shape: Shape, tiles: tuple[Tile, ...], device: Device) -> list[Config]:
    """The tiles and splits whose estimated time is near the best, best first, each as deep as its residency allows."""
    estimates = []
    for tile in tiles:
        config: Config = {
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "join": "last" if shape.m <= 16 else "apart",
        }
        config |= {"num_warps": tile.warps} if shape.activation_bytes == 2 else {}
        seen = set()
        for per_sm in (1, 2, 3):
            tiled = tiling(shape, config | {"programs_per_sm": per_sm})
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
    estimates.sort(key=lambda estimate: estimate[0])
    return [config for us, config in estimates[:6] if us <= 1.35 * estimates[0][0]]


def ring(
    shape_of: ShapeOf,
    plan: Callable[[Plan, Problem, Args, Config], None],
    sources: Sequence[Any],
    tiles_of: Callable[[Problem], tuple[Tile, ...]],
    **more_knobs: Sequence[int],
) -> Variant:
    """`tiles_of` gives the tiles that there are for a problem, if any."""

    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        known = (config["BLOCK_M"], config["BLOCK_N"], warps_of(config)) in (tile[:3] for tile in tiles_of(problem))
        return known and shape.n * shape.k < 2**35 and _resident(shape, config, device) > 0

    def ranked(problem: Problem, device: Device) -> list[Config]:
        fitting = tuple(tile for tile in tiles_of(problem) if tile.block_m < 2 * max(problem.m, 16))
        return [config for config in _ranked(shape_of(problem), fitting, device) if valid(problem, config, device)]

    def shortlist(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
        configs = ranked(problem, device)
        values: dict[str, Sequence[Any]] = {knob: sorted({config[knob] for config in configs}) for knob in knobs}
        return values | {"join": JOINS} if problem.m <= 16 else values

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        joins = JOINS if shape.splits(tiling(shape, config), device) > 1 else (config["join"],)
        tried = {knob: config[knob] for knob in knobs}
        return any(tried | {"join": join} in ranked(problem, device) for join in joins)

    def misfit(problem: Problem, config: Config, device: Device) -> float:
        shape, tiles = shape_of(problem), {tile[:3]: tile for tile in tiles_of(problem)}
        estimates = [
            _estimate_us(shape, tile, tiling(shape, each), device)
            for each in (config, *ranked(problem, device)[:1])
            if (tile := tiles.get((each["BLOCK_M"], each["BLOCK_N"], warps_of(each))))
        ]
        return estimates[0] / estimates[-1] if estimates else 1.0

    knobs: dict[str, Sequence[Any]] = {
        "BLOCK_M": (16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        **more_knobs,
        "num_stages": _DEPTHS,
        "programs_per_sm": (0, 1, 2, 3),
        "join": JOINS,
    }
    return Variant(
        name="ring",
        knobs=knobs,
        plan=plan,
        sources=sources,
        heuristic=lambda problem, device: next(iter(ranked(problem, device)), None),
        valid=valid,
        shortlist=shortlist,
        promising=promising,
        misfit=misfit,
        architectures=(90,),
        needs_proof=True,
    )
