"""8-bit products with a scale per tensor, row or column."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..gemm.operands import ROUNDED_ONCE, SHORT_ACCUMULATOR, Operands, Shape, draw_scales, reference
from ..gemm.portable_configs import batch_invariant
from .variants import FOLDED, HOPPER, PORTABLE

MEASURED_SHAPES = (
    *((1, 7168, 2048), (16, 2176, 7168), (16, 7168, 16384), (128, 7168, 2048)),
    *((512, 4096, 7168), (4096, 7168, 2048), (4096, 4096, 7168)),
)


class ScaledProblem(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str = "fp8"
    out: str = "bf16"
    bias: bool = False


def _shape(problem: ScaledProblem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, DTYPES[problem.dtype])


def _make_args(problem: ScaledProblem, draw: Draw) -> Operands:
    m, n, k, dtype, _, _ = _shape(problem)
    return Operands(
        *(draw.normal((m, k), dtype), draw.normal((n, k), dtype)),
        draw.empty((m, n), DTYPES[problem.out]),
        *(draw_scales(draw, (m,), dtype), draw_scales(draw, (n,), dtype)),
        draw.normal((n,), DTYPES[problem.out], std=k**0.5) if problem.bias else None,
    )


def _torch_peer(fast_accum: bool) -> Callable[[ScaledProblem, Operands], Callable[[], object]]:
    def prepare(problem: ScaledProblem, args: Operands) -> Callable[[], object]:
        assert args.scale_a is not None and args.scale_b is not None
        operands = args.a, args.b.T, args.scale_a[:, None], args.scale_b[None, :], args.bias
        return lambda: torch._scaled_mm(*operands, out_dtype=args.out.dtype, use_fast_accum=fast_accum)

    return prepare


def _int_mm_peer(problem: ScaledProblem, args: Operands) -> Callable[[], object]:
    return lambda: torch._int_mm(args.a, args.b.T)


SCALED_MM = declare(
    Kernel(
        name="scaled_mm",
        summary="fp8 or int8 product with scales per tensor, row or column",
        operators={
            "fp8_scaled_mm": {"dtype": "fp8"},
            "int8_scaled_mm": {"dtype": "int8"},
            "cutlass_scaled_mm": {},
            "cutlass_scaled_mm_vacc": {},
        },
        problem=ScaledProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("out", "bias"),
        choices={"dtype": ("fp8", "int8"), "out": ("bf16", "fp16")},
        min_arch=lambda problem: 89 if problem.dtype == "fp8" else 80,
        variants=(FOLDED.by_shape(_shape), HOPPER.by_shape(_shape), PORTABLE.by_shape(_shape)),
        batch_invariant=batch_invariant(_shape),
        make_args=_make_args,
        reference=reference,
        outputs=lambda problem: {"out": SHORT_ACCUMULATOR if problem.dtype == "fp8" else ROUNDED_ONCE},
        cost=lambda problem: _shape(problem).cost(DTYPES[problem.out]),
        peers={
            "torch._scaled_mm": _torch_peer(fast_accum=False),
            "torch._scaled_mm, fast accumulation": _torch_peer(fast_accum=True),
            "torch._int_mm, unscaled": _int_mm_peer,
        },
        peer_applies=lambda name, problem: ("_int_mm" in name) == (problem.dtype == "int8"),
        examples=(
            ScaledProblem(5, 72, 1040),
            ScaledProblem(150, 136, 912, out="fp16", bias=True),
            ScaledProblem(19, 70, 1100, "int8", bias=True),
            ScaledProblem(70, 264, 1056, "int8", "fp16"),
            ScaledProblem(9, 40, 384, bias=True),
        ),
        usual=tuple(ScaledProblem(*sizes, dtype) for dtype in ("fp8", "int8") for sizes in MEASURED_SHAPES),
    )
)


def run_scaled(binding: Binding, args: Operands) -> None:
    m, n, k, dtype, _, _ = Shape.of(args)
    if dtype == torch.int8:
        checks.int8_sum("K", k)
    binding.run(SCALED_MM, ScaledProblem(m, n, k, NAMES[dtype], NAMES[args.out.dtype], args.bias is not None), args)


def _operator(name: str, dtype: torch.dtype) -> Operator:
    def bind(
        binding: Binding,
        mat_a: torch.Tensor,
        mat_b: torch.Tensor,
        scales_a: torch.Tensor,
        scales_b: torch.Tensor,
        out_dtype: torch.dtype,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        m, k = checks.tensor("mat_a", mat_a, dtype, ("M", "K"))
        _, n = checks.tensor("mat_b", mat_b, dtype, (k, "N"))
        scales_a = checks.vector("scales_a", scales_a, torch.float32, m)
        scales_b = checks.vector("scales_b", scales_b, torch.float32, n)
        checks.one_of("out_dtype", out_dtype, HALF)
        bias = None if bias is None else checks.vector("bias", bias, out_dtype, n)
        out = binding.empty((m, n), out_dtype)
        run_scaled(binding, Operands(mat_a, mat_b.T, out, scales_a, scales_b, bias))
        return out

    schema = "(Tensor mat_a, Tensor mat_b, Tensor scales_a, Tensor scales_b, ScalarType out_dtype, Tensor? bias)"
    return Operator(name, f"{schema} -> Tensor", bind)


_FP8_SCALED_MM = _operator("fp8_scaled_mm", FP8)
_INT8_SCALED_MM = _operator("int8_scaled_mm", torch.int8)


def fp8_scaled_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`out[m, n] = (mat_a @ mat_b)[m, n] · scales_a[m] · scales_b[n] + bias[n]`, rounded once to fp16 or bf16.

    `mat_a [M, K]` and `mat_b [K, N]` are fp8 e4m3, fastest when `mat_b` is column-major. The fp32 scales have `M` and
    `N` elements in any shape; `bias` has `N` of `out_dtype`. Up to 16,384 products are summed in the tensor cores'
    short accumulator, which keeps the relative error under 5e-3.
    """
    return _FP8_SCALED_MM(mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


def int8_scaled_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `fp8_scaled_mm`, for int8 operands without a zero point. The sum is exact, in int32, so `K` < 131,072."""
    return _INT8_SCALED_MM(mat_a, mat_b, scales_a, scales_b, out_dtype, bias)
