"""The first half of a 4-bit MLP: the gate and up product, and SiLU-and-multiply.

The ring does both in one launch. The other variants write out the gates and ups, and leave the rest to a second.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.operator import Binding, Operator
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..core.tolerance import Close
from ..movement.silu import SILU_MUL, SiluArgs, SiluMul
from ..packed.gptq import GPTQ_GEMM, GptqProblem, awq_problem, dequantized
from ..packed.gptq_variants import DENSE, FUSED, GATING_RING, STREAM, GptqArgs, shape_of
from ..packed.variants import batch_invariant

# A result has the errors of a gate and of an up, and each is magnified by the other's size.
_TOLERANCES = {"fp16": Close(rms=1.2e-3, worst=1.2e-2), "bf16": Close(rms=1e-2, worst=8e-2)}


class GatedProblem(NamedTuple):
    m: int
    n: int
    """The width of the output. The weights have twice as many columns: the gates', then the ups'."""
    k: int
    group: int = 128
    dtype: str = "fp16"


def _product(problem: GatedProblem) -> GptqProblem:
    return GptqProblem(problem.m, 2 * problem.n, problem.k, group=problem.group, dtype=problem.dtype, awq=True)


def _plan_in_one(
    plan_product: Callable[..., None], plan: Plan, problem: GatedProblem, args: GptqArgs, config: Config
) -> None:
    plan_product(plan, _product(problem), args, config)


def _plan_apart(
    plan_product: Callable[..., None], plan: Plan, problem: GatedProblem, args: GptqArgs, config: Config
) -> None:
    halves = plan.empty((problem.m, 2 * problem.n), args.out.dtype)
    plan_product(plan, _product(problem), args._replace(out=halves), config)
    SILU_MUL.plan_guess(plan, SiluMul(problem.m, problem.n, problem.dtype), SiluArgs(halves, args.out))


def _adapted(variant: Variant) -> Variant:
    plan = _plan_in_one if variant is GATING_RING else _plan_apart
    return replace(variant.by_shape(_product), plan=partial(plan, variant.plan))


def _make_args(problem: GatedProblem, draw: Draw) -> GptqArgs:
    args = GPTQ_GEMM.make_args(_product(problem), draw)
    args.scales.mul_(25 * problem.k**-0.5)  # Gates of about unit size, where SiLU bends.
    return args._replace(out=draw.empty(problem[:2], args.a.dtype))


def _reference(problem: GatedProblem, args: GptqArgs) -> None:
    gates, ups = (args.a.float() @ dequantized(_product(problem), args)).chunk(2, 1)
    args.out.copy_(F.silu(gates) * ups)


def _cost(problem: GatedProblem) -> Cost:
    cost = GPTQ_GEMM.cost(_product(problem))
    return cost._replace(bytes=cost.bytes - 2 * problem.m * problem.n)


GATED_AWQ_GEMM = declare(
    Kernel(
        name="gated_awq_gemm",
        summary="A gate and up product of half activations and AWQ weights, and SiLU-and-multiply",
        operators={},
        problem=GatedProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("dtype",),
        choices={"dtype": ("fp16", "bf16")},
        check_problem=lambda problem: GPTQ_GEMM.check_problem(_product(problem)),
        variants=tuple(map(_adapted, (STREAM, GATING_RING, DENSE, FUSED))),
        batch_invariant=batch_invariant(lambda problem: shape_of(_product(problem))),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": _TOLERANCES[problem.dtype]},
        cost=_cost,
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(
            GatedProblem(3, 68, 384),
            GatedProblem(7, 32, 640, 32),
            GatedProblem(70, 96, 256, dtype="bf16"),
            GatedProblem(13, 160, 192, 96),
        ),
        usual=tuple(GatedProblem(m, 12288, 4096) for m in (16, 512, 8192)),
    )
)


def _bind(
    binding: Binding, a: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
) -> torch.Tensor:
    """The arguments are those of `awq_gemm`."""
    product = awq_problem(a, qweight, scales, qzeros)
    problem = GatedProblem(product.m, product.n // 2, product.k, product.group, product.dtype)
    out = binding.empty(problem[:2], a.dtype)
    binding.run(GATED_AWQ_GEMM, problem, GptqArgs(a, qweight, qzeros, scales, None, out))
    return out


OPERATOR = Operator("gated_awq_gemm", "(Tensor a, Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor", _bind)
