"""The variants of a grouped product, for a kernel whose problems give the `Work` that `work_of` says."""

from collections.abc import Callable

import torch
import triton

from ..core.device import Device
from ..core.hopper import descriptor
from ..core.plan import Descriptor, Plan, Unsupported, fits_tma
from ..core.spec import Config, Problem, Variant
from ..gemm.ring import STEP_BYTES
from .depth import depth_kernel, plan_depth
from .hopper import PIECE, WIDTH, hopper_rows_kernel
from .product import Product, plan_rows, strides_of
from .rows import rows_kernel
from .tiling import KNOBS, Tiling, Work, guess, invariant

WorkOf = Callable[[Problem], Work]

# Below this many rows a group, the weights' bytes bound the product, and the portable kernel streams them as fast.
_BUSY_ROWS = 80


def portable(work_of: WorkOf) -> Variant:
    def plan(plan: Plan, problem: Problem, args: Product, config: Config) -> None:
        if work_of(problem).splits_k:
            plan_depth(plan, args, Tiling.of(config))
        else:
            plan_rows(plan, args, Tiling.of(config), work_of(problem).rows)

    return Variant(
        name="triton",
        knobs=KNOBS,
        plan=plan,
        heuristic=lambda problem, device: guess(work_of(problem), device)._asdict(),
        sources=(rows_kernel, depth_kernel),
        valid=lambda problem, config, device: Tiling.of(config).is_valid(work_of(problem), device),
        promising=lambda problem, config, device: Tiling.of(config).is_promising(work_of(problem), device),
    )


def batch_invariant(work_of: WorkOf) -> Callable[[Problem, Device], Config]:
    return lambda problem, device: {"variant": "triton", **invariant(work_of(problem), device)._asdict()}


def hopper(work_of: WorkOf) -> Variant:
    def fits(problem: Problem) -> bool:
        work = work_of(problem)
        return (work.blockwise or work.itemsize == 2) and not work.splits_k

    def heuristic(problem: Problem, device: Device) -> Config | None:
        work = work_of(problem)
        # With a step or two, it is the portable kernel's search for each tile that bounds the product.
        least_rows = 56 if work.k * work.itemsize <= 2 * STEP_BYTES.value else _BUSY_ROWS
        return {"num_stages": 4, "band": 4} if fits(problem) and work.rows_per_group >= least_rows else None

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        rows = work_of(problem).rows_per_group
        return rows >= _BUSY_ROWS / 4 and config["num_stages"] == 4 and (config["band"] == 4 or rows > 512)

    return Variant(
        name="gluon",
        knobs={"num_stages": (2, 3, 4), "band": (2, 4, 8)},
        plan=_plan_hopper,
        heuristic=heuristic,
        sources=(hopper_rows_kernel,),
        valid=lambda problem, config, device: fits(problem),
        promising=promising,
        architectures=(90,),
        needs_proof=True,
    )


def _all_rows(tensor: torch.Tensor, rows: int) -> Descriptor:
    """A descriptor that runs through one matrix after another."""
    evenly_spaced = tensor.dim() == 2 or len(tensor) == 1 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
    if not (evenly_spaced and fits_tma(tensor) and fits_tma(tensor.flatten(0, -2))):
        raise Unsupported("the operands must have aligned, contiguous and evenly spaced rows")
    return descriptor(tensor.flatten(0, -2), rows, STEP_BYTES.value // tensor.element_size())


def _plan_hopper(plan: Plan, problem: Problem, args: Product, config: Config) -> None:
    groups, n, k = args.w.shape
    if args.bias is not None or args.activation != "none" or args.out.element_size() != 2:
        raise Unsupported("the result must be of 16 bits, with no bias or activation")
    if n % 8 or not fits_tma(args.out):
        raise Unsupported("the result must have aligned, contiguous rows of a multiple of 16 bytes")
    if args.sizes is not None and (args.sizes_are == "counts" or len(args.sizes) != groups):
        raise Unsupported("each weight must have an end or a mask")
    for scales in (args.scale_a, args.scale_w):
        if (
            scales is not None
            and sum(size * step for size, step in zip(scales.shape, scales.stride(), strict=True)) >= 2**31
        ):
            raise Unsupported("the scales must lie within 2³¹ elements")
    plan.launch(
        hopper_rows_kernel,
        (plan.device.sm_count,),
        *(_all_rows(args.a, PIECE.value), _all_rows(args.w, WIDTH.value)),
        *(args.out, args.sizes, args.scale_a, args.scale_w, plan.counters(1)),
        *(groups, args.out.shape[-2], n, triton.cdiv(k * args.w.element_size(), STEP_BYTES.value), config["band"]),
        *(*strides_of(args.out, 3)[:2], *strides_of(args.scale_a, 3), *strides_of(args.scale_w, 3)),
        *strides_of(args.sizes, 1),
        SIZES=args.sizes_are,
        STAGES=config["num_stages"],
        num_warps=4,
        maxnreg=168,
    )
