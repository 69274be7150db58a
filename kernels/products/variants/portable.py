"""The plain Triton product's knobs, search space and heuristic."""

import functools
from typing import ClassVar

from ...core.device import Device
from ...core.spec import Config
from ...gemm.estimate import Tiling, ranked_tilings, tiling_of
from ...gemm.operands import Shape
from ...gemm.portable import plan_portable, product_kernel, shared_bytes
from ...gemm.schedule import SCHEDULE_KNOBS, split_is_valid
from .hopper import Hopper
from .schedule import Shortlist, schedule_shortlist


class Portable:
    name = "triton"
    sources = (product_kernel,)
    plan = staticmethod(plan_portable)
    knobs: ClassVar[Shortlist] = {
        "BLOCK_M": (16, 32, 64, 128, 256),
        "BLOCK_N": (16, 32, 64, 128, 256),
        "BLOCK_K": (32, 64, 128, 256),
        "num_warps": (4, 8),
        "num_stages": (1, 2, 3, 4, 6),
        **SCHEDULE_KNOBS,
    }

    @staticmethod
    @functools.lru_cache(256)
    def tilings(shape: Shape, device: Device) -> list[Tiling]:
        tiles = [(16, 64), (16, 128), (32, 64), (32, 128), (64, 64), (64, 128), (128, 64), (128, 128)]
        if shape.dtype.itemsize == 2:
            tiles += [(16, 16), (16, 32), (32, 32)]
        if not shape.promotes(1) and device.shared_memory > 200 * 1024:
            tiles.append((128, 256))
        # Where Gluon runs, it wins every blockwise product and most others.
        count = 8 if Hopper.heuristic(shape, device) is None else 1 if shape.segment else 4
        return ranked_tilings(shape, tiles, device, 1.4)[:count]

    @staticmethod
    def valid(shape: Shape, config: Config, device: Device) -> bool:
        accumulators = config["BLOCK_M"] * config["BLOCK_N"] * (2 if shape.promotes(config["split_k"]) else 1)
        return (
            accumulators <= 4096 * config["num_warps"]
            and (config["BLOCK_N"] >= 64 or shape.dtype.itemsize == 2)
            and shared_bytes(shape, config, device) <= device.shared_memory
            and split_is_valid(shape, config)
        )

    @staticmethod
    def _step(shape: Shape) -> int:
        """The BLOCK_K of 128 bytes, or a shorter one that scale groups call for."""
        step = 128 // shape.dtype.itemsize
        while step > 32 and shape.segment % step and (shape.segment % 32 == 0 or shape.segment <= step // 2):
            step //= 2
        return step

    @classmethod
    def shortlist(cls, shape: Shape, device: Device) -> Shortlist:
        step = cls._step(shape)
        return schedule_shortlist(shape, cls.tilings(shape, device), device) | {
            "BLOCK_K": (step,)
            if shape.segment or shape.k <= step
            else (step, 2 * step, 256)[: 1 + shape.dtype.itemsize],
            "num_stages": (1, 2, 3) if shape.k <= 2 * step else (3, 4, 6),
            "programs_per_sm": (0, 2) if shape.batch > 1 else (0,),
        }

    @classmethod
    def promising(cls, shape: Shape, config: Config, device: Device) -> bool:
        return tiling_of(config) in cls.tilings(shape, device) and config["num_warps"] == cls._warps(
            shape, tiling_of(config)
        )

    @staticmethod
    def _warps(shape: Shape, tiling: Tiling) -> int:
        return 8 if tiling.BLOCK_M * tiling.BLOCK_N * (2 if shape.promotes(1) else 1) > 128 * 128 else 4

    @classmethod
    def heuristic(cls, shape: Shape, device: Device) -> Config:
        return cls.with_tiling(shape, cls.tilings(shape, device)[0], device)

    @classmethod
    def with_tiling(cls, shape: Shape, tiling: Tiling, device: Device) -> Config:
        step = cls._step(shape)
        area = tiling.BLOCK_M * tiling.BLOCK_N
        one_wave = shape.tiles(tiling.BLOCK_M, tiling.BLOCK_N) * tiling.split_k <= device.sm_count
        small = tiling.BLOCK_M < 64 or (one_wave and area <= 64 * 64)
        config = tiling._asdict() | {
            "BLOCK_K": 2 * step if small and not shape.segment and shape.k > 4 * step else step,
            "num_warps": cls._warps(shape, tiling),
            "programs_per_sm": 0,
            "band": 8,
            "prefetch_mb": 4 if shape.m <= 128 and device.has_pdl else 0,
        }
        if shape.k <= 2 * step:
            deepest = 2
        elif tiling.BLOCK_M <= 64 and (shape.segment or shape.k <= 4 * step):
            deepest = 6
        elif shape.k <= 4 * step or (not one_wave and area == 128 * 128 and not shape.promotes(1)):
            deepest = 3  # So that a second program fills the SM while this one stores.
        else:
            deepest = 6 if one_wave else 4
        depths = [depth for depth in reversed(cls.knobs["num_stages"]) if depth <= deepest]
        return next(each for depth in depths if cls.valid(shape, each := config | {"num_stages": depth}, device))
