"""The variants of a grouped product, for a kernel whose problems give the `Work` that `work_of` says."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..core.device import Device
from ..core.hopper import descriptor
from ..core.plan import Descriptor, Plan, Unsupported, fits_tma
from ..core.spec import Config, Problem, Variant
from ..gemm.ring.kernel import Roles, launch_ring
from ..gemm.ring.stages import STEP_BYTES
from .hopper import PIECE, consume_gated, consume_groups
from .operands import Grouped, plan_depths, plan_rows, product_of
from .ring_schedule import produce_groups
from .schedule import Groups
from .tiling import KNOBS, Tiling, Work, guess, invariant

WorkOf = Callable[[Problem], Work]

# Below this many rows a group, the weights' bytes bound the product, and the portable kernel streams them as fast.
_BUSY_ROWS = 80
_PIECES = 4


def portable(work_of: WorkOf) -> Variant:
    def plan(plan: Plan, problem: Problem, args: Grouped, config: Config) -> None:
        if work_of(problem).splits_k:
            plan_depths(plan, args, Tiling.of(config))
        else:
            plan_rows(plan, args, Tiling.of(config), work_of(problem).rows)

    return Variant(
        name="triton",
        knobs=KNOBS,
        plan=plan,
        heuristic=lambda work, device: guess(work, device)._asdict(),
        valid=lambda work, config, device: Tiling.of(config).is_valid(work, device),
        promising=lambda work, config, device: Tiling.of(config).is_promising(work, device),
    ).by_shape(work_of)


def batch_invariant(work_of: WorkOf) -> Callable[[Problem, Device], Config]:
    return lambda problem, device: {"variant": "triton", **invariant(work_of(problem), device)._asdict()}


def _fits_hopper(work: Work) -> bool:
    return (work.blockwise or work.itemsize == 2) and not work.splits_k


def _hopper_heuristic(work: Work, device: Device) -> Config | None:
    # The portable kernel falls behind sooner where it must gate, or has only a step or two for each tile it finds.
    least_rows = 56 if work.gated or work.k * work.itemsize <= 2 * STEP_BYTES.value else _BUSY_ROWS
    return {"num_stages": 4, "band": 4} if _fits_hopper(work) and work.rows_per_group >= least_rows else None


def _hopper_promising(work: Work, config: Config, device: Device) -> bool:
    rows = work.rows_per_group
    return rows >= _BUSY_ROWS / 4 and config["num_stages"] == 4 and (config["band"] == 4 or rows > 512)


def _all_rows(tensor: torch.Tensor, rows: int, gated: bool = False) -> tuple[Descriptor]:
    """A descriptor that runs through one matrix after another, or through their halves."""
    evenly_spaced = tensor.dim() == 2 or len(tensor) == 1 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
    if not (evenly_spaced and fits_tma(tensor) and fits_tma(tensor.flatten(0, -2))):
        raise Unsupported("the operands must have aligned, contiguous and evenly spaced rows")
    flat, step = tensor.flatten(0, -2), STEP_BYTES.value // tensor.element_size()
    return (
        descriptor(flat.unflatten(0, (2 * len(tensor), -1)), 2, rows, step) if gated else descriptor(flat, rows, step),
    )


def ring_groups(plan: Plan, args: Grouped, steps: int, piece: int, band: int, surveyed: int = 32) -> Groups:
    """The producer looks at `surveyed` groups at once."""
    groups = Groups.of(args.sizes, args.sizes_are, len(args.w), steps)._replace(SETTLED=args.settled, PIECE=piece)
    return groups._replace(skipped=tl.constexpr(0), PADDED=surveyed, band=band, tickets=plan.counters(1))


def plan_ring(plan: Plan, problem: Problem, args: Grouped, config: Config) -> None:
    experts, k, is_quantized = len(args.w), args.w.shape[2], args.scale_out is not None
    if not (args.out.element_size() == 2 or is_quantized) or args.out.shape[-1] % 8 or not fits_tma(args.out):
        raise Unsupported("the result must have aligned, contiguous rows of 16-bit values, in multiples of 8")
    if args.sizes is not None and (args.sizes_are == "counts" or len(args.sizes) != experts):
        raise Unsupported("each weight must have an end or a mask")
    if args.sources is not None and args.a.stride(0) >= 2**31:
        raise Unsupported("gathered rows must lie within 2³¹ elements of each other")
    halves = 1 + args.gated
    product = product_of(args, _PIECES // halves * PIECE.value, 128, STEP_BYTES.value // args.w.element_size())
    groups = ring_groups(plan, args, triton.cdiv(k, product.BLOCK_K), PIECE.value, config["band"])
    product = product.by_tma(_all_rows(args.a, PIECE.value), _all_rows(args.w, product.BLOCK_N, args.gated))
    consume, staging = consume_gated if args.gated else consume_groups, int(not is_quantized)
    roles = Roles(consume, config["num_stages"], 168, 2, staging, PIECES=_PIECES // halves, produce=produce_groups)
    launch_ring(plan, product._replace(tiles=groups), plan.device.sm_count, roles)


HOPPER = Variant(
    name="gluon",
    knobs={"num_stages": (2, 3, 4), "band": (2, 4, 8)},
    plan=plan_ring,
    heuristic=_hopper_heuristic,
    valid=lambda work, config, device: _fits_hopper(work),
    promising=_hopper_promising,
    architectures=(90,),
    needs_proof=True,
)
"""Its rules take a `Work`."""
