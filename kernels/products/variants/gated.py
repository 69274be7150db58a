"""The knobs, search space and heuristic of the Gluon product that gates in its epilogue. It never splits K."""

from collections.abc import Callable

from ...core.device import Device
from ...core.spec import Config, Variant
from ...gemm.operands import Shape
from ...gemm.tilings import SCHEDULE_KNOBS
from ..ring_plans import SHARED_BYTES, Budget
from .hopper import takes
from .schedule import ADMITS, Shortlist, overlaps

_KNOBS: Shortlist = {
    "BLOCK_M": (64, 128),
    "BLOCK_N": (64, 128),
    "num_stages": (3, 4, 5, 6),
    "band": SCHEDULE_KNOBS["band"],
    "prefetch_mb": SCHEDULE_KNOBS["prefetch_mb"],
    "admit": ADMITS,
}
# With the most stages that fit an SM, or for the smallest tile, half of one.
_SHORT_TILES, _TALL_TILES = ((64, 128, 5), (64, 64, 4)), ((128, 128, 4), (128, 64, 6))


def _valid(shape: Shape, config: Config, device: Device) -> bool:
    """Without block scales, the tensor cores must hold the whole sum."""
    return (
        takes(shape)
        and (shape.segment > 0 or not shape.promotes(1))
        and Budget.of(shape, config, gated=True).shared <= SHARED_BYTES
    )


def _fill(shape: Shape, config: Config, device: Device) -> float:
    """The share of the SMs that are busy, on average."""
    tiles = max(shape.tiles(config["BLOCK_M"], 2 * config["BLOCK_N"]), 1)
    return tiles / (-(-tiles // device.sm_count) * device.sm_count)


def _worth_trying(shape: Shape, device: Device) -> list[Config]:
    """The widest tiles come first. With fewer rows, TMA spends too long on those past the edge."""
    if shape.m <= 32:
        return []
    bands = (16, 8, 2) if shape.m > 1024 else (8,)
    admit, prefetch_mb = overlaps(shape)[1 if shape.m <= 64 else 0]
    tiles = _SHORT_TILES if shape.m <= 64 else _TALL_TILES
    configs = (dict(zip(_KNOBS, (*tile, band, prefetch_mb, admit), strict=True)) for tile in tiles for band in bands)
    return [each for each in configs if _valid(shape, each, device) and _fill(shape, each, device) >= 0.6]


def _heuristic(shape: Shape, device: Device) -> Config | None:
    """Short tiles are bound by memory, which needs fewer of the SMs."""
    least = 0.7 if shape.m <= 64 else 0.85
    return next((each for each in _worth_trying(shape, device) if _fill(shape, each, device) >= least), None)


def gated_variant(plan: Callable[..., None]) -> Variant:
    return Variant(
        name="gated",
        knobs=_KNOBS,
        plan=plan,
        heuristic=_heuristic,
        valid=_valid,
        promising=lambda shape, config, device: {key: config[key] for key in _KNOBS} in _worth_trying(shape, device),
        shortlist=lambda shape, device: {
            knob: sorted({each[knob] for each in _worth_trying(shape, device)}) for knob in _KNOBS
        },
        misfit=lambda shape, config, device: 1 / _fill(shape, config, device),
        architectures=(90,),
        needs_proof=True,
    )
