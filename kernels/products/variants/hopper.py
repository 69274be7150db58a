"""The wide Gluon product's knobs, search space and heuristic."""

import functools

from ...core.device import Device
from ...core.dtypes import FP8
from ...core.spec import Config, Variant
from ...formats.fp8 import BLOCK
from ...gemm.dense import split_is_valid
from ...gemm.operands import Shape
from ...gemm.tilings import SCHEDULE_KNOBS, Tiling, misfit, ranked_tilings, tiling_of
from ..ring_plans import SHARED_BYTES, Budget, plan_wide
from .schedule import ADMITS, Shortlist, overlaps, schedule_shortlist

_STORING = Tiling(64, 128, 1)  # The largest of which two fit an SM, so that one stores while the other loads.


_KNOBS: Shortlist = {
    "BLOCK_M": (16, 32, 64, 128, 256),
    "BLOCK_N": (64, 128, 256),
    "num_stages": (2, 3, 4, 5, 6, 8, 10, 16),
    **SCHEDULE_KNOBS,
    "admit": ADMITS,
}


def takes(shape: Shape) -> bool:
    return shape.batch == 1 and (not shape.segment or (shape.segment == BLOCK and shape.dtype == FP8))


def _tiles(shape: Shape, promotes: bool) -> list[tuple[int, int]]:
    if not takes(shape):
        return []
    small = [(block_m, block_n) for block_n in (64, 128) for block_m in (16, 32, 64, 128)]
    return small + ([(256, 64), (256, 128)] if promotes else [(128, 256)])


@functools.lru_cache(16)
def _tilings(shape: Shape, device: Device) -> list[Tiling]:
    ranked = ranked_tilings(shape, _tiles(shape, shape.promotes(1)), device, 1.4)
    return [each for each in ranked if each[:2] in _tiles(shape, shape.promotes(each.split_k))][:10]


def _valid(shape: Shape, config: Config, device: Device) -> bool:
    return (
        tiling_of(config)[:2] in _tiles(shape, shape.promotes(config["split_k"]))
        and Budget.of(shape, config).shared <= SHARED_BYTES
        and split_is_valid(shape, config)
    )


def _shortlist(shape: Shape, device: Device) -> Shortlist:
    admits, prefetches = (sorted(set(values)) for values in zip(*overlaps(shape), strict=True))
    return schedule_shortlist(shape, _tilings(shape, device), device) | {
        "admit": admits,
        "prefetch_mb": prefetches,
    }


def _depths(shape: Shape, tiling: Tiling) -> list[int]:
    """The deepest pipeline for each number of programs that share an SM, and the next one down for a lone one."""
    budgets = {depth: Budget.of(shape, tiling._asdict() | {"num_stages": depth}) for depth in _KNOBS["num_stages"][1:]}
    deepest = {budget.programs_per_sm: depth for depth, budget in budgets.items() if budget.programs_per_sm}
    depths = sorted(deepest.values())
    return depths if len(depths) > 1 else [depth for depth in budgets if depth <= depths[0]][-2:]


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    tiling = tiling_of(config)
    if (config["admit"], config["prefetch_mb"]) not in overlaps(shape):
        return False
    if tiling not in _tilings(shape, device) or config["num_stages"] not in _depths(shape, tiling):
        return False
    units = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k
    resident = Budget.of(shape, config).programs_per_sm
    # A persistent grid either fills the SMs, or leaves half of each to the next launch.
    return config["programs_per_sm"] == resident or (config["programs_per_sm"] == 1 and units > device.sm_count)


def _heuristic(shape: Shape, device: Device) -> Config | None:
    if device.arch != 90 or not _tilings(shape, device):
        return None
    tiling = _tilings(shape, device)[0]
    row_bytes = shape.k * shape.dtype.itemsize
    if row_bytes <= 256 and _STORING in _tilings(shape, device):
        tiling = _STORING
    one_wave = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k <= device.sm_count
    # Half an SM leaves room for a second tile, or for the next launch to start in.
    if tiling.BLOCK_M <= 64:
        shallow = row_bytes <= 512 or not one_wave or (tiling.BLOCK_N == 64 and tiling.BLOCK_M < 64)
    else:
        shallow = not one_wave and tiling[:2] == (256, 128)  # The spare stage then buffers its stores.
    depths = _depths(shape, tiling)
    config = tiling._asdict() | {"num_stages": depths[-2 if shallow and len(depths) > 1 else -1]}
    admit, prefetch_mb = overlaps(shape)[1 if shape.m <= 64 else 0]  # With more rows, prefetching only costs.
    return config | {
        "programs_per_sm": Budget.of(shape, config).programs_per_sm,
        "band": 16 if shape.m > 1024 else 8,
        "prefetch_mb": prefetch_mb,
        "admit": admit,
    }


HOPPER = Variant(
    name="gluon",
    knobs=_KNOBS,
    plan=plan_wide,
    heuristic=_heuristic,
    valid=_valid,
    promising=_promising,
    shortlist=_shortlist,
    misfit=lambda shape, config, device: misfit(shape, config, _tilings(shape, device), device),
    architectures=(90,),
    needs_proof=True,
    absent_knobs={"admit": "early"},
)
