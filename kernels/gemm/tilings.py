"""The tiles and splits that are worth trying for a dense product."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.device import Device
from ..core.spec import Config
from .estimate import Fit, near_best
from .operands import Shape
from .split_k import can_split

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
SCHEDULE_KNOBS = {
    "split_k": SPLITS,
    "programs_per_sm": (0, 1, 2, 3),
    "band": (2, 4, 8, 16, 32),
    "prefetch_mb": (0, 1, 4, 6, 16),
}

_FIT = Fit(launch_us=1.937, weight_bytes_per_us=3.422e6, outputs_per_us=7020, unhidden=0.5)
_REREADING = 1.25  # Short tiles cost more than their steps when several read the same weights.


class Tiling(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    split_k: int


def _estimate_us(shape: Shape, tiling: Tiling, device: Device) -> float:
    block_m, block_n, split_k = tiling
    row_bytes = max(shape.k * shape.dtype.itemsize, 1)
    load = max(shape.tiles(block_m, block_n), 1) * split_k / device.sm_count
    waves = math.ceil(load)
    # A step of 128 bytes is bound by the tensor cores, by TMA, which takes as long past the edge, or by its latency.
    step_us = max(block_m * block_n / 61700, (block_m + block_n) / 905, 0.0798)
    join_us = 0 if split_k == 1 else 0.769 * waves + (split_k + waves) * min(block_m, shape.m) * block_n / 14040
    busy = 1 if waves == 1 else waves - 0.25 * (waves - load)  # In the last wave, fewer share the bandwidth.
    busy *= _REREADING if block_m < min(shape.m, 64) else 1
    loop_us = -(-row_bytes // (128 * split_k)) * step_us
    return _FIT.us(busy, loop_us, block_m * block_n, shape.batch * shape.n * row_bytes, join_us)


def ranked_tilings(shape: Shape, tiles: Iterable[tuple[int, int]], device: Device, within: float) -> list[Tiling]:
    tilings = (
        Tiling(block_m, block_n, split_k)
        for block_m, block_n in tiles
        if block_m < 2 * max(shape.m, 16)
        for split_k in SPLITS
        if split_k == 1 or _worth_splitting(shape, block_m, block_n, split_k, device)
    )
    return near_best(((_estimate_us(shape, each, device), each) for each in tilings), within)


def _worth_splitting(shape: Shape, block_m: int, block_n: int, split_k: int, device: Device) -> bool:
    long_enough = shape.k * shape.dtype.itemsize >= 512 * split_k
    return (
        long_enough and can_split(block_m, block_n) and shape.tiles(block_m, block_n) * split_k <= 4 * device.sm_count
    )


def tiling_of(config: Config) -> Tiling:
    return Tiling(*(config[knob] for knob in Tiling._fields))


def misfit(shape: Shape, config: Config, ranked: Sequence[Tiling], device: Device) -> float:
    """The config's estimate over that of the first of `ranked`."""
    estimates = [_estimate_us(shape, each, device) for each in (tiling_of(config), *ranked[:1])]
    return estimates[0] / estimates[-1]
