"""A rough model of a product's time, which picks untuned tiles and tells the search which are hopeless."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.device import Device
from ..core.spec import Config
from .operands import Shape
from .split_k import can_split

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)

# In clock cycles, fitted to an H100, whose proportions are close enough to other cards'.
_DRAM_BYTES = 1950
_SM_LOAD_BYTES = 66
_SM_BYTE_PRODUCTS = 4500
_REREADING = 1.25  # Short tiles cost more than their steps when several read the same weights.
_LEAST_STEP_CYCLES = 140
_SPLIT_CYCLES = 1350
_LAUNCH_CYCLES = 3400


class Tiling(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    split_k: int


def cycles(shape: Shape, tiling: Tiling, device: Device) -> float:
    block_m, block_n, split_k = tiling
    row_bytes = max(shape.k * shape.dtype.itemsize, 1)
    units = max(shape.tiles(block_m, block_n), 1) * split_k
    waves = -(-units // device.sm_count)
    steps = -(-row_bytes // (128 * split_k))
    rows = min(block_m, shape.m)
    loading = (block_m + block_n) * 128 / _SM_LOAD_BYTES  # TMA takes as long for a row past the edge.
    step = max(block_m * block_n * 128 / _SM_BYTE_PRODUCTS, loading, _LEAST_STEP_CYCLES)
    last_wave = 1 if waves == 1 else 0.75 + 0.25 * (units / device.sm_count - waves + 1)  # Fewer share the bandwidth.
    working = (waves - 1 + last_wave) * (steps * step + block_m * block_n / 4)
    if block_m < min(shape.m, 64):
        working *= _REREADING
    streaming = shape.batch * shape.n * row_bytes / _DRAM_BYTES
    joining = 0 if split_k == 1 else waves * _SPLIT_CYCLES + (split_k + waves) * rows * block_n / 8
    return max(working, streaming) + 0.5 * min(working, streaming) + joining + _LAUNCH_CYCLES


def ranked_tilings(shape: Shape, tiles: Iterable[tuple[int, int]], device: Device, within: float) -> list[Tiling]:
    """Those estimated within a factor of the best, best first."""
    estimates = {
        (tiling := Tiling(block_m, block_n, split_k)): cycles(shape, tiling, device)
        for block_m, block_n in tiles
        if block_m < 2 * max(shape.m, 16)
        for split_k in SPLITS
        if split_k == 1 or _worth_splitting(shape, block_m, block_n, split_k, device)
    }
    best = min(estimates.values(), default=0)
    return sorted((tiling for tiling in estimates if estimates[tiling] <= within * best), key=estimates.__getitem__)


def _worth_splitting(shape: Shape, block_m: int, block_n: int, split_k: int, device: Device) -> bool:
    long_enough = shape.k * shape.dtype.itemsize >= 512 * split_k
    return (
        long_enough and can_split(block_m, block_n) and shape.tiles(block_m, block_n) * split_k <= 4 * device.sm_count
    )


def tiling_of(config: Config) -> Tiling:
    return Tiling(*(config[knob] for knob in Tiling._fields))


def misfit(shape: Shape, config: Config, ranked: Sequence[Tiling], device: Device) -> float:
    """The config's estimate over that of the first of `ranked`."""
    estimates = [cycles(shape, each, device) for each in (tiling_of(config), *ranked[:1])]
    return estimates[0] / estimates[-1]
