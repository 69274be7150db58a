"""A batch of fp8 products that share one scale per operand."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..gemm.operands import SHORT_ACCUMULATOR, Operands, Shape, draw_scales, reference
from ..gemm.portable_configs import batch_invariant
from .variants import PORTABLE

_FP8_TYPES = (FP8, torch.float8_e5m2)


class BatchedProblem(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 128
    a: str = "fp8"
    b: str = "fp8"
    out: str = "bf16"


def _shape(problem: BatchedProblem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, FP8, batch=problem.batch)


def _check_problem(problem: BatchedProblem) -> None:
    if problem.a == problem.b == "e5m2":
        raise ValueError("a and b must not both be e5m2")


def _make_args(problem: BatchedProblem, draw: Draw) -> Operands:
    m, n, k, batch, a, b, out = problem
    return Operands(
        *(draw.normal((batch, m, k), DTYPES[a]), draw.normal((batch, n, k), DTYPES[b])),
        draw.empty((batch, m, n), DTYPES[out]),
        *(draw_scales(draw, (1,), FP8).expand(m), draw_scales(draw, (1,), FP8).expand(n)),
    )


def _torch_peer(problem: BatchedProblem, args: Operands) -> Callable[[], object]:
    a, b = args.a.bfloat16(), args.b.bfloat16().mT
    return lambda: torch.bmm(a, b)


BATCHED_MM = declare(
    Kernel(
        name="batched_mm",
        summary="Batch of fp8 products with one scale per operand",
        operators={"bmm_fp8": {}},
        problem=BatchedProblem,
        batch="m",
        sizes=("n", "k", "batch"),
        incidental=("a", "b", "out"),
        choices={"a": ("fp8", "e5m2"), "b": ("fp8", "e5m2"), "out": ("bf16", "fp16")},
        check_problem=_check_problem,
        min_arch=lambda problem: 89,
        variants=(PORTABLE.by_shape(_shape),),
        batch_invariant=batch_invariant(_shape),
        make_args=_make_args,
        reference=reference,
        outputs=lambda problem: {"out": SHORT_ACCUMULATOR},
        cost=lambda problem: _shape(problem).cost(DTYPES[problem.out]),
        peers={"torch.bmm, bf16": _torch_peer},
        examples=(BatchedProblem(5, 72, 1040, 2, a="e5m2"), BatchedProblem(66, 40, 100, 3, b="e5m2", out="fp16")),
        usual=(BatchedProblem(16, 512, 128), BatchedProblem(128, 128, 512)),
    )
)


def _out_shape(A: torch.Tensor, B: torch.Tensor) -> tuple[int, int, int]:
    batch, m, k = checks.tensor("A", A, _FP8_TYPES, ("Bt", "M", "K"))
    return batch, m, checks.tensor("B", B, _FP8_TYPES if A.dtype == FP8 else FP8, (batch, k, "N"))[2]


def _bind_out(
    binding: Binding, A: torch.Tensor, B: torch.Tensor, A_scale: torch.Tensor, B_scale: torch.Tensor, out: torch.Tensor
) -> None:
    batch, m, n = checks.tensor("out", out, HALF, _out_shape(A, B))
    scale_a = checks.vector("A_scale", A_scale, torch.float32, 1).expand(m)
    scale_b = checks.vector("B_scale", B_scale, torch.float32, 1).expand(n)
    problem = BatchedProblem(m, n, A.shape[2], batch, NAMES[A.dtype], NAMES[B.dtype], NAMES[out.dtype])
    binding.run(BATCHED_MM, problem, Operands(A, B.mT, out, scale_a, scale_b))


def _bind(
    binding: Binding, A: torch.Tensor, B: torch.Tensor, A_scale: torch.Tensor, B_scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    checks.one_of("dtype", dtype, HALF)
    out = binding.empty(_out_shape(A, B), dtype)
    _bind_out(binding, A, B, A_scale, B_scale, out)
    return out


_OPERANDS = "Tensor A, Tensor B, Tensor A_scale, Tensor B_scale"
_BMM_FP8 = Operator("bmm_fp8", f"({_OPERANDS}, ScalarType dtype) -> Tensor", _bind)
_BMM_FP8_OUT = Operator("bmm_fp8_out", f"({_OPERANDS}, Tensor(a!) out) -> ()", _bind_out)


def bmm_fp8(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scale: torch.Tensor,
    B_scale: torch.Tensor,
    dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`out[i] = (A[i] @ B[i]) · A_scale · B_scale`, rounded once to fp16 or bf16.

    `A [Bt, M, K]` and `B [Bt, K, N]` are e4m3 or e5m2, but not both e5m2. Each scale is one fp32 element on the device.
    A given `out` is filled and returned, and its dtype overrides `dtype`.
    """
    if out is None:
        return _BMM_FP8(A, B, A_scale, B_scale, dtype)
    _BMM_FP8_OUT(A, B, A_scale, B_scale, out)
    return out
