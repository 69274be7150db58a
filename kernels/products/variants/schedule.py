"""The knobs that say how a tiled product's work is cut up and started."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.device import Device
from ...core.plan import MAX_COUNTERS
from ...core.spec import Config
from ..estimate import SPLITS, Tiling
from ..operands import Shape
from ..tiling import COUNTERS_PER_TILE, can_split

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


def overlaps(shape: Shape) -> tuple[tuple[str, int], ...]:
    """The values of `admit` and `prefetch_mb` that are worth a trial. Many rows leave no time to prefetch in."""
    return (("early", 0), ("late", 4), ("late", 6)) if shape.m <= 256 else (("early", 0),)


def split_is_valid(shape: Shape, config: Config) -> bool:
    block_m, block_n, split_k = tiling_of(config)
    counters = shape.tiles(block_m, block_n) * COUNTERS_PER_TILE
    return split_k == 1 or (can_split(block_m, block_n) and counters <= MAX_COUNTERS)


def schedule_shortlist(shape: Shape, tilings: Sequence[Tiling], device: Device) -> dict[str, Sequence[Any]]:
    narrowed: dict[str, Sequence[Any]] = {
        knob: sorted({each[i] for each in tilings}) for i, knob in enumerate(Tiling._fields)
    }
    return narrowed | {
        "band": (2, 8, 16, 32)
        if shape.m > 2048
        else (2, 8, 16)
        if shape.m > 1024
        else (2, 8)
        if shape.m > 256
        else (8,),
        "prefetch_mb": (0, 4) if shape.m <= 1024 and device.has_pdl else (0,),
    }
