"""The knobs, search spaces and heuristics of the dense products' variants."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.plan import MAX_COUNTERS, Plan
from tilefit.kernels.core.spec import Config, Problem, Variant
from tilefit.kernels.products.estimate import SPLITS, Tiling, cycles, ranked_tilings
from tilefit.kernels.products.hopper.kernel import hopper_product_kernel
from tilefit.kernels.products.hopper.plan import SHARED_BYTES, Budget, plan_hopper
from tilefit.kernels.products.operands import SCALE_BLOCK, Operands, Shape
from tilefit.kernels.products.portable import plan_portable, product_kernel, shared_bytes
from tilefit.kernels.products.rowwise import plan_rowwise, rowwise_kernel
from tilefit.kernels.products.tiling import COUNTERS_PER_TILE, can_split

Shortlist = Mapping[str, Sequence[Any]]

_SCHEDULE_KNOBS = {
    "split_k": SPLITS,
    "programs_per_sm": (0, 1, 2, 3),
    "band": (2, 4, 8, 16, 32),
    "prefetch_mb": (0, 1, 4, 16),
}


def _tiling(config: Config) -> Tiling:
    return Tiling(*(config[knob] for knob in Tiling._fields))


def _split_is_valid(shape: Shape, config: Config) -> bool:
    block_m, block_n, split_k = _tiling(config)
    counters = shape.tiles(block_m, block_n) * COUNTERS_PER_TILE
    return split_k == 1 or (can_split(block_m, block_n) and counters <= MAX_COUNTERS)


def _schedule_shortlist(shape: Shape, tilings: Sequence[Tiling], device: Device) -> dict[str, Sequence[Any]]:
    narrowed: dict[str, Sequence[Any]] = {
        knob: sorted({each[i] for each in tilings}) for i, knob in enumerate(Tiling._fields)
    }
    small = shape.batch * shape.n * shape.k * shape.dtype.itemsize <= 16 << 20
    prefetches = (0, 1, 4) if shape.m > 64 else (0, 4, 16) if small else (0, 4)
    return narrowed | {
        "band": (4, 8, 16, 32) if shape.m > 2048 else (4, 8, 16) if shape.m > 1024 else (8,),
        "prefetch_mb": (0,) if shape.m > 1024 or not device.has_pdl else prefetches,
    }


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
        **_SCHEDULE_KNOBS,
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
        ranked = ranked_tilings(shape, tiles, device, 1.4)[:count]
        # The estimate is too hard on narrow tiles that fill the card without the second pass that splitting takes.
        narrow = [Tiling(16, width, split_k) for width in (16, 32) for split_k in (1, 2) if (16, width) in tiles]
        fills = [each for each in narrow if 0.7 < shape.tiles(*each[:2]) * each.split_k / device.sm_count <= 1]
        return ranked + [each for each in fills if shape.m <= 16 and each not in ranked]

    @staticmethod
    def valid(shape: Shape, config: Config, device: Device) -> bool:
        accumulators = config["BLOCK_M"] * config["BLOCK_N"] * (2 if shape.promotes(config["split_k"]) else 1)
        return (
            accumulators <= 4096 * config["num_warps"]
            and (config["BLOCK_N"] >= 64 or shape.dtype.itemsize == 2)
            and shared_bytes(shape, config, device) <= device.shared_memory
            and _split_is_valid(shape, config)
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
        return _schedule_shortlist(shape, cls.tilings(shape, device), device) | {
            "BLOCK_K": (step,)
            if shape.segment or shape.k <= step
            else (step, 2 * step, 256)[: 1 + shape.dtype.itemsize],
            "num_stages": (1, 2, 3) if shape.k <= 2 * step else (3, 4, 6),
            "programs_per_sm": (0, 2) if shape.batch > 1 else (0,),
        }

    @classmethod
    def promising(cls, shape: Shape, config: Config, device: Device) -> bool:
        return _tiling(config) in cls.tilings(shape, device) and config["num_warps"] == cls._warps(
            shape, _tiling(config)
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
        config = tiling._asdict() | {
            "BLOCK_K": 2 * step if tiling.BLOCK_M < 64 and not shape.segment and shape.k > 4 * step else step,
            "num_warps": cls._warps(shape, tiling),
            "programs_per_sm": 0,
            "band": 8,
            "prefetch_mb": 0,
        }
        depths = (
            (2, 1) if shape.k <= 2 * step else (6, 4, 3, 2) if shape.segment and tiling.BLOCK_M <= 64 else (4, 3, 2)
        )
        return next(each for depth in depths if cls.valid(shape, each := config | {"num_stages": depth}, device))


class Hopper:
    name = "gluon"
    sources = (hopper_product_kernel,)
    plan = staticmethod(plan_hopper)
    knobs: ClassVar[Shortlist] = {
        "BLOCK_M": (16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        "num_stages": (2, 3, 4, 5, 6, 8, 10, 16),
        **_SCHEDULE_KNOBS,
    }

    @staticmethod
    def _tiles(shape: Shape, promotes: bool) -> list[tuple[int, int]]:
        if shape.batch > 1 or (shape.segment and (shape.segment != SCALE_BLOCK or shape.dtype != FP8)):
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
            _tiling(config)[:2] in cls._tiles(shape, shape.promotes(config["split_k"]))
            and Budget.of(shape, config).shared <= SHARED_BYTES
            and _split_is_valid(shape, config)
        )

    @classmethod
    def shortlist(cls, shape: Shape, device: Device) -> Shortlist:
        return _schedule_shortlist(shape, cls.tilings(shape, device), device)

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
        tiling = _tiling(config)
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
        depths = cls._depths(shape, tiling)
        config = tiling._asdict() | {"num_stages": depths[-2 if tiling.BLOCK_M <= 64 and len(depths) > 1 else -1]}
        return config | {
            "programs_per_sm": Budget.of(shape, config).programs_per_sm,
            "band": 16 if shape.m > 1024 else 8,
            "prefetch_mb": 0,
        }


class Rowwise:
    name = "rowwise"
    sources = (rowwise_kernel,)
    plan = staticmethod(plan_rowwise)
    knobs: ClassVar[Shortlist] = {
        "BLOCK_N": (1, 2, 4, 8),
        "BLOCK_K": (1024, 2048, 8192),
        "num_warps": (4, 8),
        "prefetch_mb": (0, 4, 8, 16),
    }

    @staticmethod
    def valid(shape: Shape, config: Config, device: Device) -> bool:
        return shape.m <= 16 and config["BLOCK_N"] * config["BLOCK_K"] <= 2048 * config["num_warps"]

    @staticmethod
    def shortlist(shape: Shape, device: Device) -> Shortlist:
        return {"prefetch_mb": (4, 8, 16) if shape.n > 512 else (8,)}

    @staticmethod
    def promising(shape: Shape, config: Config, device: Device) -> bool:
        return shape.m == 1 or shape.m * shape.n <= 2048

    @staticmethod
    def heuristic(shape: Shape, device: Device) -> Config | None:
        if shape.m <= 16 and shape.m * shape.n <= 1024 <= shape.k:
            return {"BLOCK_N": 2, "BLOCK_K": 8192, "num_warps": 8, "prefetch_mb": 8}
        if shape.m == 1 and shape.k >= 2048:
            return {"BLOCK_N": 4, "BLOCK_K": 2048, "num_warps": 4, "prefetch_mb": 4}
        return None


def _misfit(rules: Any, shape: Shape, config: Config, device: Device) -> float:
    if rules is Rowwise:
        return 1.0 if Rowwise.heuristic(shape, device) else 2.0
    estimates = [cycles(shape, each, device) for each in (_tiling(config), *rules.tilings(shape, device)[:1])]
    return estimates[0] / estimates[-1]


def variant(rules: Any, shape_of: Callable[[Problem], Shape]) -> Variant:
    """One of the classes above, for a kernel whose problems have the shapes that `shape_of` gives."""
    return Variant(
        name=rules.name,
        knobs=rules.knobs,
        sources=rules.sources,
        plan=lambda plan, problem, args, config: rules.plan(plan, args, config),
        heuristic=lambda problem, device: rules.heuristic(shape_of(problem), device),
        valid=lambda problem, config, device: rules.valid(shape_of(problem), config, device),
        promising=lambda problem, config, device: rules.promising(shape_of(problem), config, device),
        shortlist=lambda problem, device: rules.shortlist(shape_of(problem), device),
        misfit=lambda problem, config, device: _misfit(rules, shape_of(problem), config, device),
        architectures=(90,) if rules is Hopper else None,
        needs_proof=rules is Hopper,
    )


def batch_invariant(shape_of: Callable[[Problem], Shape]) -> Callable[[Problem, Device], Config]:
    """Tiles that all use the same instruction, each over the whole of K in steps that the weights alone decide."""

    def config(problem: Problem, device: Device) -> Config:
        shape = shape_of(problem)
        tiles = [(16, 64), (32, 64), (64, 64), (64, 128), (128, 128)]
        tiling = next(each for each in ranked_tilings(shape, tiles, device, torch.inf) if each.split_k == 1)
        return {
            "variant": Portable.name,
            **Portable.with_tiling(shape, tiling, device),
            "BLOCK_K": Portable._step(shape),
        }

    return config


def plan_product(plan: Plan, args: Operands) -> None:
    """An untuned, portable product, for kernels that unpack their weights first."""
    plan_portable(plan, args, Portable.heuristic(Shape.of(args), plan.device))
