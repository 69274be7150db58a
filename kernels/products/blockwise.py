"""8-bit products whose scales change along K."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..formats.fp8 import BLOCK
from ..gemm.operands import ROUNDED_ONCE, Groups, Operands, Shape, draw_group_scales, reference
from ..gemm.portable_configs import batch_invariant
from .scaled import MEASURED_SHAPES
from .variants import FOLDED, HOPPER, PORTABLE


class BlockwiseProblem(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str = "fp8"
    group_k: int = BLOCK
    group_n: int = BLOCK
    out: str = "bf16"
    bias: bool = False


def _shape(problem: BlockwiseProblem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, DTYPES[problem.dtype], problem.group_k)


def _check_problem(problem: BlockwiseProblem) -> None:
    if min(problem.group_k, problem.group_n) < 1:
        raise ValueError(f"group_k and group_n must be at least 1, got {problem.group_k} and {problem.group_n}")


def _make_args(problem: BlockwiseProblem, draw: Draw) -> Operands:
    m, n, k, dtype, segment, _ = shape = _shape(problem)
    groups = Groups(1, segment, segment, problem.group_n)
    return Operands(
        *(draw.normal((m, k), dtype), draw.normal((n, k), dtype)),
        draw.empty((m, n), DTYPES[problem.out]),
        *draw_group_scales(draw, shape, groups),
        draw.normal((n,), DTYPES[problem.out], std=k**0.5) if problem.bias else None,
        groups,
    )


def _torch_peer(problem: BlockwiseProblem, args: Operands) -> Callable[[], object]:
    assert args.scale_a is not None and args.scale_b is not None
    operands = args.a, args.b.T, args.scale_a, args.scale_b.T
    return lambda: torch._scaled_mm(*operands, out_dtype=args.out.dtype)


BLOCKWISE_MM = declare(
    Kernel(
        name="blockwise_mm",
        summary="fp8 or int8 product with scales per block",
        operators={"fp8_blockwise_scaled_mm": {"dtype": "fp8", "group_k": BLOCK, "group_n": BLOCK, "bias": False}},
        problem=BlockwiseProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("out", "bias"),
        choices={"dtype": ("fp8", "int8"), "out": ("bf16", "fp16")},
        check_problem=_check_problem,
        min_arch=lambda problem: 89 if problem.dtype == "fp8" else 80,
        variants=(FOLDED.by_shape(_shape), HOPPER.by_shape(_shape), PORTABLE.by_shape(_shape)),
        batch_invariant=batch_invariant(_shape),
        make_args=_make_args,
        reference=reference,
        outputs=lambda problem: {"out": ROUNDED_ONCE},
        cost=lambda problem: _shape(problem).cost(DTYPES[problem.out]),
        peers={"torch._scaled_mm": _torch_peer},
        examples=(
            BlockwiseProblem(7, 200, 1040),
            BlockwiseProblem(131, 576, 272, out="fp16", bias=True),
            BlockwiseProblem(5, 136, 384),
            BlockwiseProblem(20, 96, 192, group_k=64, group_n=24),
            BlockwiseProblem(3, 40, 120, "int8", group_k=40, group_n=8, bias=True),
        ),
        usual=tuple(BlockwiseProblem(*sizes) for sizes in MEASURED_SHAPES),
    )
)


def run_blockwise(binding: Binding, args: Operands) -> None:
    assert args.groups is not None
    m, n, k, dtype, segment, _ = Shape.of(args)
    if dtype == torch.int8:
        checks.int8_sum("the length of a scale group along K", segment)
    options = NAMES[dtype], segment, args.groups.b_n, NAMES[args.out.dtype], args.bias is not None
    binding.run(BLOCKWISE_MM, BlockwiseProblem(m, n, k, *options), args)


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _bind(
    binding: Binding,
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    m, k = checks.tensor("mat_a", mat_a, FP8, ("M", "K"))
    _, n = checks.tensor("mat_b", mat_b, FP8, (k, "N"))
    checks.tensor("scales_a", scales_a, torch.float32, (m, blocks(k)))
    checks.tensor("scales_b", scales_b, torch.float32, (blocks(k), blocks(n)))
    checks.one_of("out_dtype", out_dtype, HALF)
    out = binding.empty((m, n), out_dtype)
    groups = Groups(1, BLOCK, BLOCK, BLOCK)
    run_blockwise(binding, Operands(mat_a, mat_b.T, out, scales_a, scales_b.T, None, groups))
    return out


_FP8_BLOCKWISE_SCALED_MM = Operator(
    "fp8_blockwise_scaled_mm",
    "(Tensor mat_a, Tensor mat_b, Tensor scales_a, Tensor scales_b, ScalarType out_dtype) -> Tensor",
    _bind,
)


def fp8_blockwise_scaled_mm(
    mat_a: torch.Tensor, mat_b: torch.Tensor, scales_a: torch.Tensor, scales_b: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """`mat_a @ mat_b`, where each 128 columns of a row of `mat_a`, and each 128 × 128 block of `mat_b`, has a scale.

    `mat_a [M, K]` and `mat_b [K, N]` are fp8 e4m3, fastest when `mat_b` is column-major. `scales_a [M, ⌈K/128⌉]` and
    `scales_b [⌈K/128⌉, ⌈N/128⌉]` are fp32 with any strides. Blocks are summed in fp32 and rounded once to fp16 or bf16.
    """
    return _FP8_BLOCKWISE_SCALED_MM(mat_a, mat_b, scales_a, scales_b, out_dtype)
