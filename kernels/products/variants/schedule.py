"""The knobs that say how a tiled product's work is cut up and started."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.plan import MAX_COUNTERS
from tilefit.kernels.core.spec import Config
from tilefit.kernels.products.estimate import SPLITS, Tiling
from tilefit.kernels.products.operands import Shape
from tilefit.kernels.products.tiling import COUNTERS_PER_TILE, can_split

Shortlist = Mapping[str, Sequence[Any]]

ADMITS = ("early", "late")
"""When the next launch may start: at once, or after this one's last load, so that its prefetch fills the gap."""

SCHEDULE_KNOBS = {
    "split_k": SPLITS,
    "programs_per_sm": (0, 1, 2, 3),
    "band": (2, 4, 8, 16, 32),
    "prefetch_mb": (0, 1, 4, 6, 16),
}


def tiling_of(config: Config) -> Tiling:
    return Tiling(*(config[knob] for knob in Tiling._fields))


def split_is_valid(shape: Shape, config: Config) -> bool:
    block_m, block_n, split_k = tiling_of(config)
    counters = shape.tiles(block_m, block_n) * COUNTERS_PER_TILE
    return split_k == 1 or (can_split(block_m, block_n) and counters <= MAX_COUNTERS)


def schedule_shortlist(shape: Shape, tilings: Sequence[Tiling], device: Device) -> dict[str, Sequence[Any]]:
    narrowed: dict[str, Sequence[Any]] = {
        knob: sorted({each[i] for each in tilings}) for i, knob in enumerate(Tiling._fields)
    }
    small = shape.batch * shape.n * shape.k * shape.dtype.itemsize <= 16 << 20
    prefetches = (0, 1, 4) if shape.m > 64 else (0, 4, 16) if small else (0, 4)
    return narrowed | {
        "band": (4, 8, 16, 32) if shape.m > 2048 else (4, 8, 16) if shape.m > 1024 else (8,),
        "prefetch_mb": (0,) if shape.m > 1024 or not device.has_pdl else prefetches,
    }
