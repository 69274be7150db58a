"""The knobs, search space and heuristic of the product without tensor cores."""

from ...core.device import Device
from ...core.spec import Config, Variant
from ...gemm.operands import Shape
from ..rowwise import plan_rowwise, rowwise_kernel
from .schedule import Shortlist

_KNOBS: Shortlist = {
    "BLOCK_N": (1, 2, 4, 8),
    "BLOCK_K": (1024, 2048, 8192),
    "num_warps": (4, 8),
    "prefetch_mb": (0, 4, 8, 16),
}


def _valid(shape: Shape, config: Config, device: Device) -> bool:
    return shape.m <= 16 and config["BLOCK_N"] * config["BLOCK_K"] <= 2048 * config["num_warps"]


def _shortlist(shape: Shape, device: Device) -> Shortlist:
    return {"prefetch_mb": (4, 8, 16) if shape.n > 512 else (8,)}


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    return shape.m == 1 or shape.m * shape.n <= 2048


def _heuristic(shape: Shape, device: Device) -> Config | None:
    outputs, long = shape.m * shape.n, shape.k > 2048
    if shape.m > 16 or shape.k < 1024:
        return None
    if long and outputs <= 512:
        return {"BLOCK_N": 2, "BLOCK_K": 8192, "num_warps": 8, "prefetch_mb": 8}
    if outputs <= (1024 if long else 256):
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 8, "prefetch_mb": 8}
    if (shape.m == 1 and shape.k >= 2048) or (outputs <= 2048 and not long):
        return {"BLOCK_N": 4, "BLOCK_K": 2048, "num_warps": 4, "prefetch_mb": 4}
    return None


ROWWISE = Variant(
    name="rowwise",
    knobs=_KNOBS,
    plan=plan_rowwise,
    sources=(rowwise_kernel,),
    heuristic=_heuristic,
    valid=_valid,
    promising=_promising,
    shortlist=_shortlist,
    misfit=lambda shape, config, device: 1.0 if _heuristic(shape, device) else 2.0,
)
