"""The portable product as a variant, with its search space."""

import functools

from ...core.device import Device
from ...core.spec import Config, Variant
from ...gemm.dense import plan_portable
from ...gemm.operands import Shape
from ...gemm.portable_configs import KNOBS, heuristic, step_of, tilings, valid, warps_of
from ...gemm.tilings import Tiling, misfit, tiling_of
from .hopper import HOPPER
from .schedule import Shortlist, schedule_shortlist


@functools.lru_cache(16)
def _searched(shape: Shape, device: Device) -> list[Tiling]:
    # Where Gluon runs, it wins every blockwise product and most others.
    count = 8 if HOPPER.heuristic(shape, device) is None else 1 if shape.segment else 4
    return tilings(shape, device)[:count]


def _shortlist(shape: Shape, device: Device) -> Shortlist:
    step = step_of(shape)
    return schedule_shortlist(shape, _searched(shape, device), device) | {
        "BLOCK_K": (step,) if shape.segment or shape.k <= step else (step, 2 * step, 256)[: 1 + shape.dtype.itemsize],
        "num_stages": (1, 2, 3) if shape.k <= 2 * step else (3, 4, 6),
        "programs_per_sm": (0, 2) if shape.batch > 1 else (0,),
    }


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    return tiling_of(config) in _searched(shape, device) and config["num_warps"] == warps_of(shape, tiling_of(config))


PORTABLE = Variant(
    name="triton",
    knobs=KNOBS,
    plan=plan_portable,
    heuristic=heuristic,
    valid=valid,
    promising=_promising,
    shortlist=_shortlist,
    misfit=lambda shape, config, device: misfit(shape, config, tilings(shape, device), device),
)
