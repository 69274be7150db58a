"""Products of 16-bit operands: linear layers, and DeepSeek-V3's narrow products."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.out_operator import with_out_operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..gemm.operands import ROUNDED_ONCE, UNROUNDED, Operands, Shape, reference
from ..gemm.portable_configs import batch_invariant
from .variants import FOLDED, HOPPER, PORTABLE, ROWWISE

FUSED_A_SHAPE = 2112, 7168
"""`n` and `k` of DeepSeek-V3's fused A projection, for which the engines have a kernel of their own."""
_BF16 = torch.bfloat16


class UnscaledProblem(NamedTuple):
    m: int
    n: int
    k: int
    out: str = "bf16"
    """The operands' dtype too, except that fp32 comes from bf16."""
    bias: bool = False


def _shape(problem: UnscaledProblem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, torch.float16 if problem.out == "fp16" else _BF16)


def _make_args(problem: UnscaledProblem, draw: Draw) -> Operands:
    m, n, k, dtype, _, _ = _shape(problem)
    args = Operands(draw.normal((m, k), dtype), draw.normal((n, k), dtype), draw.empty((m, n), DTYPES[problem.out]))
    return args._replace(bias=draw.normal((n,), dtype, std=k**0.5)) if problem.bias else args


def _check_problem(problem: UnscaledProblem) -> None:
    if problem.bias and problem.out == "fp32":
        raise ValueError("an fp32 output takes no bias")


def _torch_peer(problem: UnscaledProblem, args: Operands) -> Callable[[], object]:
    if args.out.dtype == args.a.dtype:
        return lambda: torch.nn.functional.linear(args.a, args.b, args.bias)
    return lambda: torch.mm(args.a, args.b.T, out_dtype=args.out.dtype)


BF16_MM = declare(
    Kernel(
        name="bf16_mm",
        summary="bf16 or fp16 product, made for few rows",
        operators={
            "dsv3_fused_a_gemm": {"out": "bf16", "bias": False},
            "dsv3_router_gemm": {"bias": False},
            "linear": {},
        },
        problem=UnscaledProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("out", "bias"),
        choices={"out": ("bf16", "fp32", "fp16")},
        check_problem=_check_problem,
        variants=(*(each.by_shape(_shape) for each in (ROWWISE, FOLDED, HOPPER, PORTABLE)),),
        batch_invariant=batch_invariant(_shape),
        make_args=_make_args,
        reference=reference,
        outputs=lambda problem: {"out": UNROUNDED if problem.out == "fp32" else ROUNDED_ONCE},
        cost=lambda problem: _shape(problem).cost(DTYPES[problem.out]),
        peers={"torch.mm": _torch_peer},
        examples=(
            UnscaledProblem(2, 11, 1096, "fp32"),
            UnscaledProblem(70, 72, 520),
            UnscaledProblem(19, 40, 192),
            UnscaledProblem(1, 24, 1088, "fp16", bias=True),
            UnscaledProblem(75, 136, 200, "fp16", bias=True),
        ),
        usual=tuple(UnscaledProblem(m, n, 7168) for n in (2112, 256, 384) for m in (1, 16)),
    )
)


def _run(
    binding: Binding, a: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None = None
) -> None:
    m, n = out.shape
    problem = UnscaledProblem(m, n, a.shape[1], NAMES[out.dtype], bias is not None)
    binding.run(BF16_MM, problem, Operands(a, weights, out, bias=bias))


def _bind_linear(
    binding: Binding, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    m, k = checks.tensor("input", input, HALF, ("M", "K"))
    n, _ = checks.tensor("weight", weight, input.dtype, ("N", k))
    bias = None if bias is None else checks.vector("bias", bias, input.dtype, n)
    out = binding.empty((m, n), input.dtype)
    _run(binding, input, weight, out, bias)
    return out


def _bind_fused_a(
    binding: Binding, mat_a: torch.Tensor, mat_b: torch.Tensor, output: torch.Tensor | None = None
) -> torch.Tensor:
    m, k = checks.tensor("mat_a", mat_a, _BF16, ("M", "K"))
    _, n = checks.tensor("mat_b", mat_b, _BF16, (k, "N"))
    output = binding.empty((m, n), _BF16) if output is None else output
    checks.tensor("output", output, _BF16, (m, n))
    _run(binding, mat_a, mat_b.T, output)
    return output


def _bind_router(
    binding: Binding, hidden_states: torch.Tensor, router_weights: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    m, k = checks.tensor("hidden_states", hidden_states, _BF16, ("M", "K"))
    experts, _ = checks.tensor("router_weights", router_weights, _BF16, ("E", k))
    checks.one_of("out_dtype", out_dtype, (_BF16, torch.float32))
    out = binding.empty((m, experts), out_dtype)
    _run(binding, hidden_states, router_weights, out)
    return out


_LINEAR = Operator("linear", "(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _bind_linear)
_FUSED_A = with_out_operator("dsv3_fused_a_gemm", "Tensor mat_a, Tensor mat_b", _bind_fused_a)
_ROUTER = Operator(
    "dsv3_router_gemm", "(Tensor hidden_states, Tensor router_weights, ScalarType out_dtype) -> Tensor", _bind_router
)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`input [..., K] @ weight [N, K]ᵀ + bias [N]`, as in `torch.nn.functional.linear`, all in bf16 or all in fp16."""
    if len(shape := checks.tensor("input", input, HALF)) in (0, 2):
        return _LINEAR(input, weight, bias)
    out = _LINEAR(input.reshape(math.prod(shape[:-1]), shape[-1]), weight, bias)
    return out.view(*shape[:-1], out.shape[1])


def dsv3_fused_a_gemm(mat_a: torch.Tensor, mat_b: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
    """`mat_a [M, K] @ mat_b [K, N]` in bf16, summed in fp32. A given `output [M, N]` is filled and returned."""
    return _FUSED_A(mat_a, mat_b, out=output)


def dsv3_router_gemm(
    hidden_states: torch.Tensor, router_weights: torch.Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """`hidden_states [M, K] @ router_weights [E, K]ᵀ` for bf16 operands. An fp32 output is the unrounded sum."""
    return _ROUTER(hidden_states, router_weights, out_dtype)
