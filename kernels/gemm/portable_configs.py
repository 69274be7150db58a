"""The portable product's knobs: which values go together, and a first guess."""

import functools
import math
from collections.abc import Callable

from ..core.device import Device
from ..core.spec import Config, Problem
from .dense import split_is_valid
from .operands import Shape
from .tilings import SCHEDULE_KNOBS, Tiling, ranked_tilings

KNOBS = {
    "BLOCK_M": (16, 32, 64, 128, 256),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "BLOCK_K": (32, 64, 128, 256),
    "num_warps": (4, 8),
    "num_stages": (1, 2, 3, 4, 6),
    **SCHEDULE_KNOBS,
}


@functools.lru_cache(16)  # Small, since a full garbage collection visits what it holds.
def tilings(shape: Shape, device: Device) -> list[Tiling]:
    tiles = [(16, 64), (16, 128), (32, 64), (32, 128), (64, 64), (64, 128), (128, 64), (128, 128)]
    if shape.dtype.itemsize == 2:
        tiles += [(16, 16), (16, 32), (32, 32)]
    if not shape.promotes(1) and device.shared_memory > 200 * 1024:
        tiles.append((128, 256))
    return ranked_tilings(shape, tiles, device, 1.4)


def valid(shape: Shape, config: Config, device: Device) -> bool:
    accumulators = config["BLOCK_M"] * config["BLOCK_N"] * (2 if shape.promotes(config["split_k"]) else 1)
    row_bytes = config["BLOCK_K"] * shape.dtype.itemsize + (4 if shape.segment else 0)
    # Before Hopper one stage is in registers. The rest is the epilogue's staging and the barriers.
    stages = max(1, config["num_stages"] - (not device.has_tma))
    shared_bytes = stages * (config["BLOCK_M"] + config["BLOCK_N"]) * row_bytes + 2048
    return (
        accumulators <= 4096 * config["num_warps"]
        and (config["BLOCK_N"] >= 64 or shape.dtype.itemsize == 2)
        and shared_bytes <= device.shared_memory
        and split_is_valid(shape, config)
    )


def step_of(shape: Shape) -> int:
    """The BLOCK_K of 128 bytes, or a shorter one that scale groups call for."""
    step = 128 // shape.dtype.itemsize
    while step > 32 and shape.segment % step and (shape.segment % 32 == 0 or shape.segment <= step // 2):
        step //= 2
    return step


def warps_of(shape: Shape, tiling: Tiling) -> int:
    return 8 if tiling.BLOCK_M * tiling.BLOCK_N * (2 if shape.promotes(1) else 1) > 128 * 128 else 4


def heuristic(shape: Shape, device: Device) -> Config:
    return _with_tiling(shape, tilings(shape, device)[0], device)


def _with_tiling(shape: Shape, tiling: Tiling, device: Device) -> Config:
    step = step_of(shape)
    area = tiling.BLOCK_M * tiling.BLOCK_N
    one_wave = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k <= device.sm_count
    small = tiling.BLOCK_M < 64 or (one_wave and area <= 64 * 64)
    config = tiling._asdict() | {
        "BLOCK_K": 2 * step if small and not shape.segment and shape.k > 4 * step else step,
        "num_warps": warps_of(shape, tiling),
        "programs_per_sm": 0,
        "band": 8,
        "prefetch_mb": 4 if shape.m <= 128 and device.has_pdl else 0,
    }
    if shape.k <= 2 * step:
        deepest = 2
    elif tiling.BLOCK_M <= 64 and (shape.segment or shape.k <= 4 * step):
        deepest = 6
    elif shape.k <= 4 * step or (not one_wave and area == 128 * 128 and not shape.promotes(1)):
        deepest = 3  # So that a second program fills the SM while this one stores.
    else:
        deepest = 6 if one_wave else 4
    depths = [depth for depth in reversed(KNOBS["num_stages"]) if depth <= deepest]
    return next(each for depth in depths if valid(shape, each := config | {"num_stages": depth}, device))


def batch_invariant(shape_of: Callable[[Problem], Shape]) -> Callable[[Problem, Device], Config]:
    """Tiles that all use the same instruction, each over the whole of K in steps that the weights alone decide."""

    def config(problem: Problem, device: Device) -> Config:
        shape = shape_of(problem)
        tiles = [(16, 64), (32, 64), (64, 64), (64, 128), (128, 128)]
        tiling = next(each for each in ranked_tilings(shape, tiles, device, math.inf) if each.split_k == 1)
        return {"variant": "triton", **_with_tiling(shape, tiling, device), "BLOCK_K": step_of(shape)}

    return config
