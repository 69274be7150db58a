"""The first half of an 8-bit MLP: the gate and up product, SiLU-and-multiply, and the down product's quantization.

The dense products' own variants write out the gates and ups, and leave the rest to a quantizer. `gated` applies SiLU in
its epilogue, and quantizes there too if a tile is one scale group wide.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8
from ..core.matrix import matrix
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..core.tolerance import Close
from ..formats.fp8 import BLOCK
from ..formats.scaling import quantize_rows_reference
from ..gemm.operands import Groups, Operands, Shape, draw_group_scales, draw_scales, reference
from ..gemm.portable_configs import batch_invariant
from ..gemm.product import Output
from ..products.ring_plans import plan_gated
from ..products.variants import FOLDED, HOPPER, PORTABLE
from ..products.variants.gated import gated_variant
from ..quantization.group_kernel import GroupArgs, GroupQuant
from ..quantization.group_spec import GROUP_QUANT, empty_scales
from ..quantization.per_token import TOKEN_QUANT, TokenQuant
from ..quantization.row_kernels import RowArgs

# The variants round at different points, which moves about one code in twenty by a whole step: 6 to 12% in fp8.
_TOLERANCES = {"q": Close(3.5e-2, 0.3), "s": Close(1e-2, 3e-2)}


class GatedProblem(NamedTuple):
    m: int
    n: int
    """The width of the output. The weights have twice as many rows: the gates', then the ups'."""
    k: int
    quant: str = "fp8-block"
    dtype: str = "bf16"
    """What values are rounded to before they are quantized."""


class GatedArgs(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor
    scale_b: torch.Tensor
    q: torch.Tensor
    s: torch.Tensor
    """`[M, N / 128]` with block scales, and else `[M]`."""


def _shape(problem: GatedProblem) -> Shape:
    dtype = torch.int8 if problem.quant == "int8" else FP8
    return Shape(problem.m, 2 * problem.n, problem.k, dtype, BLOCK if problem.quant == "fp8-block" else 0)


def _operands(problem: GatedProblem, args: GatedArgs, out: torch.Tensor) -> Operands:
    groups = Groups(1, BLOCK, BLOCK, BLOCK) if problem.quant == "fp8-block" else None
    return Operands(args.a, args.b, out, args.scale_a, args.scale_b, None, groups)


def _plan_quantizer(plan: Plan, problem: GatedProblem, x: torch.Tensor, args: GatedArgs) -> None:
    m, n, _, quant, dtype = problem
    fused = x.shape[1] > n
    if quant == "fp8-block":
        by_group = GroupQuant(m, n, BLOCK, fused, dtype=dtype, scales="column")
        GROUP_QUANT.plan_guess(plan, by_group, GroupArgs(x[None], args.q[None], args.s[None]))
    else:
        TOKEN_QUANT.plan_guess(plan, TokenQuant(m, n, dtype, quant, fused), RowArgs(x, args.q, args.s))


def _plan_apart(
    plan_product: Callable[..., None], plan: Plan, problem: GatedProblem, args: GatedArgs, config: Config
) -> None:
    halves = plan.empty((problem.m, 2 * problem.n), DTYPES[problem.dtype])
    plan_product(plan, problem, _operands(problem, args, halves), config)
    _plan_quantizer(plan, problem, halves, args)


def _plan_in_epilogue(plan: Plan, problem: GatedProblem, args: GatedArgs, config: Config) -> None:
    if problem.quant == "fp8-block" and config["BLOCK_N"] == BLOCK:
        rounding = tl.bfloat16 if problem.dtype == "bf16" else tl.float16
        out = Output(matrix(args.q), scales=matrix(args.s, varying=True), ROUNDING=rounding)
        plan_gated(plan, _operands(problem, args, args.q), out, config)
    else:  # A scale spans several tiles.
        hidden = plan.empty(args.q.shape, DTYPES[problem.dtype])
        plan_gated(plan, _operands(problem, args, hidden), Output(matrix(hidden)), config)
        _plan_quantizer(plan, problem, hidden, args)


def _apart(variant: Variant) -> Variant:
    return replace(variant.by_shape(_shape), plan=partial(_plan_apart, variant.plan))


def _check_problem(problem: GatedProblem) -> None:
    if problem.quant == "fp8-block" and problem.n % BLOCK:
        raise ValueError(f"n must be a multiple of {BLOCK} with quant=fp8-block, got {problem.n}")


def _make_args(problem: GatedProblem, draw: Draw) -> GatedArgs:
    m, rows, k, dtype, segment, _ = shape = _shape(problem)
    if segment:
        scale_a, scale_b = draw_group_scales(draw, shape, Groups(1, BLOCK, BLOCK, BLOCK))
        scales = empty_scales(draw, "column", 1, m, problem.n // BLOCK)[0]
    else:
        scale_a, scale_b = draw_scales(draw, (m,), dtype), draw_scales(draw, (rows,), dtype)
        scales = draw.empty((m,), torch.float32)
    scale_b.mul_(k**-0.5)  # Gates of about unit size, where SiLU bends.
    operands = draw.normal((m, k), dtype), draw.normal((rows, k), dtype), scale_a, scale_b
    return GatedArgs(*operands, draw.empty((m, problem.n), dtype), scales)


def _reference(problem: GatedProblem, args: GatedArgs) -> None:
    halves = args.a.new_empty((problem.m, 2 * problem.n), dtype=torch.float32)
    reference(problem, _operands(problem, args, halves))
    gates, ups = halves.chunk(2, 1)
    hidden = (F.silu(gates) * ups).to(DTYPES[problem.dtype]).float()
    if problem.quant == "fp8-block":
        hidden = hidden.unflatten(1, (problem.n // BLOCK, BLOCK))
    codes, scales = quantize_rows_reference(hidden, args.q.dtype)
    args.q.copy_(codes.flatten(1))
    args.s.copy_(scales)


def _cost(problem: GatedProblem) -> Cost:
    m, n, k = problem[:3]
    return _shape(problem).cost(FP8)._replace(bytes=(m + 2 * n) * k + m * n)


GATED_MM = declare(
    Kernel(
        name="gated_mm",
        summary="An 8-bit gate and up product, SiLU-and-multiply, and the 8-bit codes of that",
        operators={},
        problem=GatedProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("dtype",),
        choices={"quant": ("fp8-block", "fp8", "int8"), "dtype": ("bf16", "fp16")},
        check_problem=_check_problem,
        min_arch=lambda problem: 80 if problem.quant == "int8" else 89,
        variants=(gated_variant(_plan_in_epilogue).by_shape(_shape), *map(_apart, (FOLDED, HOPPER, PORTABLE))),
        batch_invariant=batch_invariant(_shape),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: _TOLERANCES,
        cost=_cost,
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(
            GatedProblem(7, 128, 384),
            GatedProblem(131, 256, 272, dtype="fp16"),
            GatedProblem(70, 72, 528, "fp8"),
            GatedProblem(19, 136, 400, "int8", "fp16"),
        ),
        usual=tuple(GatedProblem(m, 12288, 4096, quant) for quant in ("fp8-block", "fp8") for m in (16, 512, 8192)),
    )
)
