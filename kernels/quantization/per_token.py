"""fp8 codes with one scale for each token."""

from functools import partial
from typing import NamedTuple

import torch

from tilefit.db.records import Cost
from tilefit.kernels.core import checks
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import DTYPES, FLOATS, FP8, NAMES
from tilefit.kernels.core.operator import Binding, Operator
from tilefit.kernels.core.registry import declare
from tilefit.kernels.core.spec import Kernel
from tilefit.kernels.core.tolerance import exact
from tilefit.kernels.quantization.arithmetic import FP8_MAX, LIMITS, divided, finite_ratio_reference
from tilefit.kernels.quantization.row_kernels import RowArgs, row_variants


class TokenQuant(NamedTuple):
    m: int
    k: int
    dtype: str = "bf16"


def _reference(problem: TokenQuant, args: RowArgs) -> None:
    x = args.x.float()
    scales = divided(x.abs().amax(1), FP8_MAX.value)
    args.q.copy_((x * finite_ratio_reference(1.0, scales)[:, None]).clamp_(*LIMITS[FP8]))
    args.s.copy_(scales)


def _make_args(problem: TokenQuant, draw: Draw) -> RowArgs:
    m, k, dtype = problem
    return RowArgs(draw.normal((m, k), DTYPES[dtype]), draw.empty((m, k), FP8), draw.empty((m,), torch.float32))


TOKEN_QUANT = declare(
    Kernel(
        name="token_quant",
        summary="fp8 codes with a scale for each row",
        operators={"sgl_per_token_quant_fp8": {}},
        problem=TokenQuant,
        batch="m",
        sizes=("k",),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16", "fp32")},
        min_arch=lambda problem: 89,
        variants=row_variants(gated=False),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"q": exact, "s": exact},
        cost=lambda problem: Cost(problem.m * (problem.k * (DTYPES[problem.dtype].itemsize + 1) + 4)),
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(TokenQuant(9, 384), TokenQuant(5, 37, "fp32"), TokenQuant(2, 8200, "fp16")),
        usual=tuple(TokenQuant(m, k) for k in (7168, 4096, 14336) for m in (16, 512, 8192)),
    )
)


def _bind(call: Binding, input: torch.Tensor, output_q: torch.Tensor, output_s: torch.Tensor) -> None:
    m, k = checks.tensor("input", input, FLOATS, ("T", "H"))
    if k == 0:
        raise ValueError(f"input must have at least one column, got shape {list(input.shape)}")
    checks.tensor("output_q", output_q, FP8, (m, k))
    scales = checks.vector("output_s", output_s, torch.float32, m)
    checks.writable("output_q", output_q)
    checks.writable("output_s", output_s)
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
