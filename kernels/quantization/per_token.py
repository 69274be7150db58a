"""8-bit codes with one scale for each token."""

from functools import partial
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, FP8, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close, Codes, Tolerance, exact
from ..formats.scaling import quantize_rows_reference
from .row_kernels import RowArgs, row_variants


class TokenQuant(NamedTuple):
    m: int
    k: int
    dtype: str = "bf16"
    quant: str = "fp8"
    fused: bool = False
    """Whether the input is twice as wide, and SiLU-and-multiply comes first, in fp32."""


def _reference(problem: TokenQuant, args: RowArgs) -> None:
    x = args.x.float()
    if problem.fused:
        x = torch.nn.functional.silu(x[:, : problem.k]) * x[:, problem.k :]
    codes, scales = quantize_rows_reference(x, args.q.dtype)
    args.q.copy_(codes)
    args.s.copy_(scales)


def _make_args(problem: TokenQuant, draw: Draw) -> RowArgs:
    m, k, dtype, quant, fused = problem
    x = draw.normal((m, k * (1 + fused)), DTYPES[dtype])
    return RowArgs(x, draw.empty((m, k), DTYPES[quant]), draw.empty((m,), torch.float32))


def _outputs(problem: TokenQuant) -> dict[str, Tolerance]:
    if problem.fused:  # The kernel's `exp` is the fast one.
        return {"q": Codes(0.005), "s": Close(1e-5, 1e-5)}
    # A fused multiply-add may break an int8 tie the other way.
    return {"q": exact if problem.quant == "fp8" else Codes(0.01), "s": exact}


def _cost(problem: TokenQuant) -> Cost:
    read = DTYPES[problem.dtype].itemsize * (1 + problem.fused)
    return Cost(problem.m * (problem.k * (read + 1) + 4))


TOKEN_QUANT = declare(
    Kernel(
        name="token_quant",
        summary="8-bit codes with a scale for each row, optionally after SiLU-and-multiply",
        operators={"sgl_per_token_quant_fp8": {"fused": False}},
        problem=TokenQuant,
        batch="m",
        sizes=("k",),
        incidental=("dtype", "quant"),
        choices={"dtype": ("bf16", "fp16", "fp32"), "quant": ("fp8", "int8")},
        min_arch=lambda problem: 89 if problem.quant == "fp8" else 80,
        variants=row_variants(lambda problem: problem.fused, has_dead_rows=False),
        make_args=_make_args,
        reference=_reference,
        outputs=_outputs,
        cost=_cost,
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(
            TokenQuant(9, 384),
            TokenQuant(5, 37, "fp32"),
            TokenQuant(2, 8200, "fp16"),
            TokenQuant(7, 500, quant="int8"),
            TokenQuant(6, 600, fused=True),
            TokenQuant(2, 8200, "fp16", "int8", fused=True),
        ),
        usual=tuple(TokenQuant(m, k) for k in (7168, 4096, 14336) for m in (16, 512, 8192)),
    )
)


def _matrix_shape(name: str, x: torch.Tensor) -> tuple[int, int]:
    m, k = checks.tensor(name, x, FLOATS, ("T", "H"))
    if k == 0:
        raise ValueError(f"{name} must have at least one column, got shape {list(x.shape)}")
    return m, k


def _bind(call: Binding, input: torch.Tensor, output_q: torch.Tensor, output_s: torch.Tensor) -> None:
    m, k = _matrix_shape("input", input)
    checks.tensor("output_q", output_q, FP8, (m, k))
    scales = checks.vector("output_s", output_s, torch.float32, m)
    call.run(TOKEN_QUANT, TokenQuant(m, k, NAMES[input.dtype]), RowArgs(input, output_q, scales))


_operator = Operator("sgl_per_token_quant_fp8", "(Tensor input, Tensor(a!) output_q, Tensor(b!) output_s) -> ()", _bind)


def sgl_per_token_quant_fp8(input: torch.Tensor, output_q: torch.Tensor, output_s: torch.Tensor) -> None:
    """Quantizes each row to fp8 with the scale `s = max |x| / 448`, into `output_q` and `output_s`.

    The codes are those of `x · (1 / s)`, rounded to nearest even. An all-zero row gets the scale 0 and codes of 0.

    Args:
        input: fp16, bf16 or fp32 `[T, H]`.
        output_q: fp8 `[T, H]`.
        output_s: fp32 `[T]` or `[T, 1]`.
    """
    _operator(input, output_q, output_s)


def _bind_int8(call: Binding, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    m, k = _matrix_shape("x", x)
    q, s = call.empty((m, k), torch.int8), call.empty((m, 1), torch.float32)
    call.run(TOKEN_QUANT, TokenQuant(m, k, NAMES[x.dtype], "int8"), RowArgs(x, q, s[:, 0]))
    return q, s


_int8 = Operator("per_token_quant_int8", "(Tensor x) -> (Tensor, Tensor)", _bind_int8)


def per_token_quant_int8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For the engines' int8 layers: int8 `[T, H]` rounded to nearest, and fp32 scales `max |x| / 127`, `[T, 1]`."""
    return _int8(x)
