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
        heuristic=lambda work, device: guess(work, device)._asdict(),
        sources=(rows_kernel, depth_kernel),
        valid=lambda work, config, device: Tiling.of(config).is_valid(work, device),
        promising=lambda work, config, device: Tiling.of(config).is_promising(work, device),
    ).by_shape(work_of)


def batch_invariant(work_of: WorkOf) -> Callable[[Problem, Device], Config]:
    return lambda problem, device: {"variant": "triton", **invariant(work_of(problem), device)._asdict()}


def _fits_hopper(work: Work) -> bool:
    return (work.blockwise or work.itemsize == 2) and not work.splits_k


def _hopper_heuristic(work: Work, device: Device) -> Config | None:
    # With a step or two, it is the portable kernel's search for each tile that bounds the product.
    least_rows = 56 if work.k * work.itemsize <= 2 * STEP_BYTES.value else _BUSY_ROWS
    return {"num_stages": 4, "band": 4} if _fits_hopper(work) and work.rows_per_group >= least_rows else None


def _hopper_promising(work: Work, config: Config, device: Device) -> bool:
    rows = work.rows_per_group
    return rows >= _BUSY_ROWS / 4 and config["num_stages"] == 4 and (config["band"] == 4 or rows > 512)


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


HOPPER = Variant(
    name="gluon",
    knobs={"num_stages": (2, 3, 4), "band": (2, 4, 8)},
    plan=_plan_hopper,
    heuristic=_hopper_heuristic,
    sources=(hopper_rows_kernel,),
    valid=lambda work, config, device: _fits_hopper(work),
    promising=_hopper_promising,
    architectures=(90,),
    needs_proof=True,
)
"""Its rules take a `Work`."""
