"""The dense products' variants. Each class holds one's rules, in terms of a `Shape`."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.device import Device
from ...core.plan import Plan
from ...core.spec import Config, Problem, Variant
from ...gemm.estimate import cycles, ranked_tilings, tiling_of
from ...gemm.operands import Operands, Shape
from ...gemm.portable import plan_portable
from .folded import Folded
from .hopper import Hopper
from .portable import Portable
from .rowwise import Rowwise

__all__ = ["Folded", "Hopper", "Portable", "Rowwise", "batch_invariant", "plan_product", "variant"]


def _misfit(rules: Any, shape: Shape, config: Config, device: Device) -> float:
    if rules in (Rowwise, Folded):
        return 1.0 if rules.heuristic(shape, device) else 2.0
    estimates = [cycles(shape, each, device) for each in (tiling_of(config), *rules.tilings(shape, device)[:1])]
    return estimates[0] / estimates[-1]


def variant(rules: Any, shape_of: Callable[[Problem], Shape]) -> Variant:
    """One of the classes above, for a kernel whose problems have the shapes that `shape_of` gives."""
    is_gluon = rules in (Hopper, Folded)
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
        architectures=(90,) if is_gluon else None,
        needs_proof=is_gluon,
        absent_knobs={"admit": "early"} if rules is Hopper else {},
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
