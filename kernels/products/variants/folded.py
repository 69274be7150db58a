"""The folded Gluon product's knobs, search space and heuristic."""

from ...core.device import Device
from ...core.spec import Config, Variant
from ...gemm.operands import Shape
from ...gemm.ring.stages import STEP_BYTES
from ..ring_plans import plan_folded
from .hopper import takes
from .schedule import ADMITS, Shortlist, overlaps

_KNOBS: Shortlist = {"BLOCK_N": (16, 32), "prefetch_mb": (0, 4, 6), "admit": ADMITS}
_MOST_ROWS = 256


def _valid(shape: Shape, config: Config, device: Device) -> bool:
    block_n = config["BLOCK_N"]
    return (
        takes(shape)
        and shape.m <= _MOST_ROWS
        and shape.k * shape.dtype.itemsize % STEP_BYTES.value == 0
        and not (shape.promotes(64 // block_n) and not shape.segment)
    )


def _tiles(shape: Shape, block_n: int) -> int:
    """They are no taller than wide."""
    return max(shape.tiles(block_n, block_n), 1)


def _fill(shape: Shape, block_n: int, device: Device) -> float:
    """The share of the SMs that are busy, on average."""
    return _tiles(shape, block_n) / (-(-_tiles(shape, block_n) // device.sm_count) * device.sm_count)


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    """Tiles above each other read the same weights, which pays only while each SM gets one."""
    block_n, overlap = config["BLOCK_N"], (config["admit"], config["prefetch_mb"])
    reads_little = shape.m <= block_n or _tiles(shape, block_n) <= device.sm_count
    return overlap in overlaps(shape) and reads_little and _fill(shape, block_n, device) > 0.4


def _heuristic(shape: Shape, device: Device) -> Config | None:
    """Where its tiles load the SMs evenly. Elsewhere splitting K does that better."""
    block_n = 16 if shape.m <= 16 and shape.n <= 16 * 2 * device.sm_count else 32
    config: Config = {"BLOCK_N": block_n, "prefetch_mb": 4, "admit": "late"}
    one_wave = shape.n <= block_n * device.sm_count
    even = _fill(shape, block_n, device) >= (0.6 if shape.m <= 16 and one_wave else 0.7)
    folds_are_full = shape.k * shape.dtype.itemsize >= 64 // block_n * STEP_BYTES.value
    suits = even and folds_are_full and shape.m <= block_n
    return config if device.arch == 90 and suits and _valid(shape, config, device) else None


FOLDED = Variant(
    name="folded",
    knobs=_KNOBS,
    plan=plan_folded,
    heuristic=_heuristic,
    valid=_valid,
    promising=_promising,
    misfit=lambda shape, config, device: 1.0 if _heuristic(shape, device) else 2.0,
    architectures=(90,),
    needs_proof=True,
)
