"""Group quantization as the tuner sees it: reference, inputs, cost and problems."""

from functools import partial

import torch
from triton import cdiv

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.dtypes import DTYPES
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import bits, exact
from ..formats.scaling import LIMITS, divided, finite_ratio_reference
from ..formats.ue8m0 import pack_exponents, power_of_two_reference, ue8m0_reference
from .group_kernel import TILED, V1_LEAST_RATIO, GroupArgs, GroupQuant

SCALE_LAYOUTS = ("row", "column", "packed_row", "packed")
"""fp32 or packed UE8M0, each row-major or column-major with columns padded to a multiple of 4."""


def reference(problem: GroupQuant, args: GroupArgs) -> None:
    x = args.x
    if problem.fused:
        x = torch.nn.functional.silu(x[..., : problem.k]) * x[..., problem.k :]
    x = x.float().unflatten(-1, (problem.k // problem.group, problem.group))
    amax = x.abs().amax(-1).clamp(min=args.eps)
    if problem.ue8m0:
        least_ratio = V1_LEAST_RATIO.value if problem.version == 1 else 0.0
        exponents = ue8m0_reference(divided(amax, args.high).clamp(min=least_ratio))
        scales = pack_exponents(exponents) if args.s.dtype == torch.int32 else power_of_two_reference(exponents)
        y = x * power_of_two_reference(254 - exponents)[..., None]
    elif problem.version == 1:
        scales = divided(amax, args.high)
        y = x / torch.where(scales > 0, scales, 1.0)[..., None]
    else:
        scales = amax * (1 / args.high)
        y = x * finite_ratio_reference(args.high, amax)[..., None]
    codes = y.clamp_(*args.bounds).flatten(-2).to(args.q.dtype)

    for output, values in (bits(args.q), bits(codes)), (bits(args.s), bits(scales)):
        if args.masked_m is not None:
            live = torch.arange(output.shape[1], device=output.device) < args.masked_m[:, None]
            values = torch.where(live[..., None], values, output)
        output.copy_(values)


def empty_scales(draw: Draw, layout: str, experts: int, rows: int, groups: int) -> torch.Tensor:
    columns, dtype = (cdiv(groups, 4), torch.int32) if layout.startswith("packed") else (groups, torch.float32)
    if layout.endswith("row"):
        return draw.empty((experts, rows, columns), dtype)
    return draw.empty((experts, columns, 4 * cdiv(rows, 4)), dtype).mT[:, :rows]


def gates_and_ups(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Input `[..., 2k]` whose fused result is the same to the bit under a fast `exp` and a precise one.

    The gates are eighths, none of whose SiLUs lies near a rounding boundary of either half type.
    """
    x = draw.normal(shape, dtype)
    if not x.is_meta:
        x[..., : shape[-1] // 2].mul_(8).round_().div_(8)
    return x


def _skewed_loads(draw: Draw, rows: int, experts: int) -> torch.Tensor:
    """Counts that sum to `rows` and range from none to about twice the mean."""
    weights = draw.permutation(experts, torch.int64) + (experts == 1)
    ends = weights.cumsum(0) * rows // weights.sum()
    return ends.diff(prepend=ends.new_zeros(1))


def _make_args(problem: GroupQuant, draw: Draw) -> GroupArgs:
    experts, rows, masked_m = problem.experts, problem.m, None
    if problem.masked:
        rows = 4 * cdiv(problem.m, experts)
        masked_m = draw.computed((experts,), torch.int32, lambda: _skewed_loads(draw, problem.m, experts))
    shape, dtype = (experts, rows, problem.k * (1 + problem.fused)), DTYPES[problem.dtype]
    x = gates_and_ups(draw, shape, dtype) if problem.fused else draw.normal(shape, dtype)
    q = draw.empty((experts, rows, problem.k), DTYPES[problem.quant])
    s = empty_scales(draw, problem.scales, experts, rows, problem.k // problem.group)
    low, high = LIMITS[q.dtype]
    return GroupArgs(x, q, s, masked_m, low=low, high=high)


def _check_problem(problem: GroupQuant) -> None:
    if problem.group < 1 or problem.k % problem.group:
        raise ValueError(f"group must divide k={problem.k}, got {problem.group}")
    if problem.experts != 1 and not problem.masked:
        raise ValueError(f"experts={problem.experts} needs masked=true")
    if problem.scales.startswith("packed") and not problem.ue8m0:
        raise ValueError(f"scales={problem.scales} needs ue8m0=true")
    if problem.version == 1 and (problem.fused or problem.masked):
        raise ValueError("fused and masked need version=2")
    if problem.fused and problem.dtype == "fp32":
        raise ValueError("fused needs dtype=bf16 or fp16, got fp32")


def _cost(problem: GroupQuant) -> Cost:
    read = problem.k * DTYPES[problem.dtype].itemsize * (1 + problem.fused)
    scales = problem.k // problem.group * (1 if problem.scales.startswith("packed") else 4)
    return Cost(problem.m * (read + problem.k + scales))


GROUP_QUANT = declare(
    Kernel(
        name="group_quant",
        summary="8-bit codes with a scale for each group of columns, optionally after SiLU-and-multiply",
        operators={
            "sgl_per_token_group_quant_8bit": {},
            "sgl_per_token_group_quant_fp8": {},
            "sgl_per_token_group_quant_int8": {"quant": "int8"},
            "per_token_quant_fp8_ue8m0": {"ue8m0": True, "scales": "packed_row"},
        },
        problem=GroupQuant,
        batch="m",
        sizes=("k", "group", "experts"),
        incidental=("dtype", "quant", "scales", "ue8m0", "version"),
        choices={
            "dtype": ("bf16", "fp16", "fp32"),
            "quant": ("fp8", "int8"),
            "scales": SCALE_LAYOUTS,
            "version": (1, 2),
        },
        check_problem=_check_problem,
        min_arch=lambda problem: 89 if problem.quant == "fp8" else 80,
        variants=(TILED,),
        make_args=_make_args,
        reference=reference,
        outputs=lambda problem: {"q": exact, "s": exact},
        cost=_cost,
        peers={"torch": lambda problem, args: partial(reference, problem, args)},
        examples=(
            GroupQuant(5, 384),
            GroupQuant(7, 160, 16, dtype="fp16", quant="int8", scales="column"),
            GroupQuant(3, 120, 24, dtype="fp32", version=1),
            GroupQuant(3, 512, 256, scales="packed", ue8m0=True, version=1),
            GroupQuant(6, 256, 32, scales="packed_row", ue8m0=True),
            GroupQuant(9, 320, 64, fused=True, masked=True, experts=4, scales="packed", ue8m0=True),
            GroupQuant(5, 256, fused=True, dtype="fp16", quant="int8", ue8m0=True),
            GroupQuant(6, 128, masked=True, experts=3, scales="column"),
        ),
        usual=(
            *(GroupQuant(m, k) for k in (7168, 2048) for m in (16, 512, 8192)),
            *(GroupQuant(m, 2048, fused=True) for m in (128, 8192)),
            *(GroupQuant(m, 2048, fused=True, masked=True, experts=32) for m in (256, 8192)),
        ),
    )
)
