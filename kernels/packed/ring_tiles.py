"""The tiles of the packed products' ring: what they take of an SM, and which are estimated to be fastest."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..core.device import Device
from ..core.spec import Config
from ..gemm.estimate import Fit, near_best
from ..gemm.ring.stages import STEP_BYTES
from ..gemm.weights.nibbles_ring import longest_step
from .schedule import STREAM_K, Shape
from .variants import warps_of

DEPTHS = (2, 3, 4, 5, 6, 8)
_FIT = Fit(launch_us=2.1, weight_bytes_per_us=3e6, outputs_per_us=1e4, unhidden=0.0)
_ROW_US = 0.0013
_HANDED_OVER_PER_US = 1.5e4
_CACHED_BYTES = 16 << 20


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


def with_step(shape: Shape, config: Config) -> Config:
    step = longest_step(config["BLOCK_M"]) if shape.along_k else STEP_BYTES.value // shape.activation_bytes
    return {"BLOCK_K": step} | config


def registers_of(shape: Shape, config: Config) -> int:
    small = config["BLOCK_M"] <= 32 and not (shape.along_k and config["BLOCK_N"] > 16 * warps_of(config))
    return (80 if small else 128) if warps_of(config) == 4 else (104 if small else 168)


def _shared_bytes(shape: Shape, config: Config) -> int:
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], with_step(shape, config)["BLOCK_K"]
    if shape.along_k:
        scales, scratch = block_n * block_k // 16, 0
    elif shape.activation_bytes == 1:
        scales, scratch = 2 * block_n, block_n * min(4 * block_m, 128)  # The sums change layout on their way out.
    else:
        scales, scratch = (2 * block_n + 128) * (block_k // 32 if shape.group % block_k else 1), 0
    stage = block_k * (block_m * shape.activation_bytes + block_n // 2) + scales + 16
    return config["num_stages"] * stage + scratch + 256


def resident_programs(shape: Shape, config: Config, device: Device) -> int:
    """How many programs fit an SM."""
    by_registers = 2048 // (registers_of(shape, config) * (warps_of(config) + 4))
    return min(by_registers, (device.shared_memory + 1024) // (_shared_bytes(shape, config) + 1024))


def estimate_us(shape: Shape, tile: Tiling, config: Config, device: Device) -> float:
    tiled = with_step(shape, config)
    splits, outputs = shape.splits(tiled, device), tile.block_m * tile.block_n
    waves: float = -(-shape.tiles(tiled) * splits // device.sm_count)
    rows = min(shape.m, tile.block_m)
    resident = resident_programs(shape, tiled, device)
    join_us = (splits > 1) * (1.1 + splits * -(-shape.m // tile.block_m) * rows * shape.n / 4.5e5)
    # Programs that leave room on an SM are not always spread evenly.
    crowding = 1 + 0.13 * max(resident - waves, 0) / max(waves, 1)
    if config["join"] == STREAM_K and shape.tiles(tiled) > config["programs_per_sm"] * device.sm_count:
        waves, join_us = shape.tiles(tiled) / device.sm_count, 0.8 + outputs / _HANDED_OVER_PER_US
        # Alone on its SM, a small program cannot multiply while it unpacks or hands over.
        crowding = 1.35 if config["programs_per_sm"] == 1 and (tile.warps == 4 or tile.block_m <= 32) else 1
        if shape.m * shape.k * shape.activation_bytes > _CACHED_BYTES:  # Its programs are spread over all the rows.
            crowding *= 1.2
    elif waves > resident > 0:
        waves += -waves % resident  # Programs that share an SM end together, and some SM then gets a full set more.
    step_us = max(tile.step_us * crowding, (rows + 3 * (tile.block_m - rows)) * _ROW_US)  # TMA is slow past the edge.
    loop_us = (
        -(-shape.steps(tiled) // splits) * step_us * (tiled["BLOCK_K"] * shape.activation_bytes // STEP_BYTES.value)
    )
    return _FIT.us(waves, loop_us, outputs, shape.n * shape.k / 2, join_us)


def _config_of(shape: Shape, tile: Tiling) -> Config:
    config: Config = {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "join": "last" if shape.m <= 16 else "apart"}
    config |= {"num_warps": tile.warps} if shape.activation_bytes == 2 else {}
    if shape.activation_bytes == 2 and not shape.along_k:
        # A long step reads each group's scales once, which pays where unpacking is slower than multiplying.
        config["BLOCK_K"] = 128 if tile.block_m <= 64 and shape.group % 128 == 0 else 64
        # It gains only behind a launch that overlaps it, as in a model, so a search would not find it.
        config["prefetch_mb"] = 2 if shape.m <= 16 else 0
    return config


def _schedules(shape: Shape, config: Config, device: Device) -> Iterator[Config]:
    """The ways to spread a tiling over the SMs, each as deep as its residency allows."""
    residents = {depth: resident_programs(shape, config | {"num_stages": depth}, device) for depth in DEPTHS[1:]}
    most, tiles = max(residents.values()), shape.tiles(config)

    def deepest(together: int) -> int:
        return max(depth for depth, count in residents.items() if count >= max(together, 1))

    seen = set()
    for per_sm in (1, 2, 3):
        splits = shape.splits(with_step(shape, config | {"programs_per_sm": per_sm}), device)
        together = min(-(-tiles * splits // device.sm_count), most)
        if not (splits in seen or together < per_sm > 1):
            seen.add(splits)
            yield config | {"programs_per_sm": per_sm, "num_stages": deepest(together)}
    # With 8-bit tokens it lost at every batch size on an H100.
    if shape.activation_bytes == 2 and (per_sm := min(tiles // device.sm_count, most)):
        yield config | {"join": STREAM_K, "programs_per_sm": per_sm, "num_stages": deepest(per_sm)}


@functools.lru_cache(256)
def best_configs(shape: Shape, tiles: tuple[Tiling, ...], device: Device) -> list[Config]:
    """Those whose estimated time is near the best, best first."""
    configs = ((tile, config) for tile in tiles for config in _schedules(shape, _config_of(shape, tile), device))
    return near_best(((estimate_us(shape, tile, config, device), config) for tile, config in configs), 1.35)[:8]
