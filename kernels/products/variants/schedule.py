"""The knobs that say how a tiled product's work is cut up and started."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.device import Device
from ...gemm.operands import Shape
from ...gemm.tilings import Tiling

Shortlist = Mapping[str, Sequence[Any]]

ADMITS = ("early", "late")
"""When the next launch may start: at once, or after this one's last load, so that its prefetch fills the gap."""


def overlaps(shape: Shape) -> tuple[tuple[str, int], ...]:
    """The values of `admit` and `prefetch_mb` that are worth a trial. Many rows leave no time to prefetch in."""
    return (("early", 0), ("late", 4), ("late", 6)) if shape.m <= 256 else (("early", 0),)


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
