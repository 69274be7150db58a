"""The wide Gluon product's knobs, search space and heuristic."""

import functools
from typing import ClassVar

from ...core.device import Device
from ...core.dtypes import FP8
from ...core.spec import Config
from ...formats.fp8 import BLOCK
from ...gemm.estimate import Tiling, ranked_tilings, tiling_of
from ...gemm.operands import Shape
from ...gemm.schedule import SCHEDULE_KNOBS, split_is_valid
from ..hopper.kernel import hopper_product_kernel
from ..hopper.plan import SHARED_BYTES, Budget, plan_hopper
from .schedule import ADMITS, Shortlist, overlaps, schedule_shortlist

_STORING = Tiling(64, 128, 1)  # The largest of which two fit an SM, so that one stores while the other loads.


class Hopper:
    name = "gluon"
    sources = (hopper_product_kernel,)
    plan = staticmethod(plan_hopper)
    knobs: ClassVar[Shortlist] = {
        "BLOCK_M": (16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        "num_stages": (2, 3, 4, 5, 6, 8, 10, 16),
        **SCHEDULE_KNOBS,
        "admit": ADMITS,
    }

    @staticmethod
    def takes(shape: Shape) -> bool:
        return shape.batch == 1 and (not shape.segment or (shape.segment == BLOCK and shape.dtype == FP8))

    @staticmethod
    def _tiles(shape: Shape, promotes: bool) -> list[tuple[int, int]]:
        if not Hopper.takes(shape):
            return []
        small = [(block_m, block_n) for block_n in (64, 128) for block_m in (16, 32, 64, 128)]
        return small + ([(256, 64), (256, 128)] if promotes else [(128, 256)])

    @staticmethod
    @functools.lru_cache(256)
    def tilings(shape: Shape, device: Device) -> list[Tiling]:
        ranked = ranked_tilings(shape, Hopper._tiles(shape, shape.promotes(1)), device, 1.4)
        return [each for each in ranked if each[:2] in Hopper._tiles(shape, shape.promotes(each.split_k))][:10]

    @classmethod
    def valid(cls, shape: Shape, config: Config, device: Device) -> bool:
        return (
            tiling_of(config)[:2] in cls._tiles(shape, shape.promotes(config["split_k"]))
            and Budget.of(shape, config).shared <= SHARED_BYTES
            and split_is_valid(shape, config)
        )

    @classmethod
    def shortlist(cls, shape: Shape, device: Device) -> Shortlist:
        admits, prefetches = (sorted(set(values)) for values in zip(*overlaps(shape), strict=True))
        return schedule_shortlist(shape, cls.tilings(shape, device), device) | {
            "admit": admits,
            "prefetch_mb": prefetches,
        }

    @classmethod
    def _depths(cls, shape: Shape, tiling: Tiling) -> list[int]:
        """The deepest pipeline for each number of programs that share an SM, and the next one down for a lone one."""
        budgets = {
            depth: Budget.of(shape, tiling._asdict() | {"num_stages": depth}) for depth in cls.knobs["num_stages"][1:]
        }
        deepest = {budget.programs_per_sm: depth for depth, budget in budgets.items() if budget.programs_per_sm}
        depths = sorted(deepest.values())
        return depths if len(depths) > 1 else [depth for depth in budgets if depth <= depths[0]][-2:]

    @classmethod
    def promising(cls, shape: Shape, config: Config, device: Device) -> bool:
        tiling = tiling_of(config)
        if (config["admit"], config["prefetch_mb"]) not in overlaps(shape):
            return False
        if tiling not in cls.tilings(shape, device) or config["num_stages"] not in cls._depths(shape, tiling):
            return False
        units = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k
        resident = Budget.of(shape, config).programs_per_sm
        # A persistent grid either fills the SMs, or leaves half of each to the next launch.
        return config["programs_per_sm"] == resident or (config["programs_per_sm"] == 1 and units > device.sm_count)

    @classmethod
    def heuristic(cls, shape: Shape, device: Device) -> Config | None:
        if device.arch != 90 or not cls.tilings(shape, device):
            return None
        tiling = cls.tilings(shape, device)[0]
        row_bytes = shape.k * shape.dtype.itemsize
        if row_bytes <= 256 and _STORING in cls.tilings(shape, device):
            tiling = _STORING
        one_wave = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k <= device.sm_count
        # Half an SM leaves room for a second tile, or for the next launch to start in.
        if tiling.BLOCK_M <= 64:
            shallow = row_bytes <= 512 or not one_wave or (tiling.BLOCK_N == 64 and tiling.BLOCK_M < 64)
        else:
            shallow = not one_wave and tiling[:2] == (256, 128)  # The spare stage then buffers its stores.
        depths = cls._depths(shape, tiling)
        config = tiling._asdict() | {"num_stages": depths[-2 if shallow and len(depths) > 1 else -1]}
        admit, prefetch_mb = overlaps(shape)[1 if shape.m <= 64 else 0]  # With more rows, prefetching only costs.
        return config | {
            "programs_per_sm": Budget.of(shape, config).programs_per_sm,
            "band": 16 if shape.m > 1024 else 8,
            "prefetch_mb": prefetch_mb,
            "admit": admit,
        }
