"""The step between two halves of a decoder layer: the residual add, RMSNorm and the next product's quantization."""

from functools import partial

import torch
import torch.nn.functional as F

from tilefit.db.records import Cost

from ..core import checks
from ..core.device import Device
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.tolerance import Close, Codes, Tolerance, exact
from ..formats.fp8 import BLOCK
from ..formats.scaling import quantize_rows_reference
from .group_spec import empty_scales
from .norm_kernel import WHOLE, NormArgs, NormQuant
from .row_kernels import WIDEST_WHOLE


def _reference(problem: NormQuant, args: NormArgs) -> None:
    total = args.x.float() + args.residual.float()
    normed = F.rms_norm(total, (problem.k,), args.weight.float(), args.eps)
    args.total.copy_(total)
    if args.s is None:
        args.q.copy_(normed)
    else:
        codes, scales = quantize_rows_reference(normed.unflatten(1, (-1, problem.group or problem.k)), args.q.dtype)
        args.q.copy_(codes.flatten(1))
        args.s.copy_(scales)


def _make_args(problem: NormQuant, draw: Draw) -> NormArgs:
    m, k, group = problem[:3]
    dtype = DTYPES[problem.dtype]
    inputs = draw.normal((m, k), dtype), draw.normal((m, k), dtype), draw.uniform((k,), dtype, 0.5, 1.5)
    if problem.quant == "none":
        return NormArgs(*inputs, draw.empty((m, k), dtype), draw.empty((m, k), dtype), None)
    scales = empty_scales(draw, "column", 1, m, k // group)[0] if group else draw.empty((m, 1), torch.float32)
    return NormArgs(*inputs, draw.empty((m, k), dtype), draw.empty((m, k), DTYPES[problem.quant]), scales)


def _check(problem: NormQuant) -> None:
    if problem.k > WIDEST_WHOLE:
        raise ValueError(f"k must be at most {WIDEST_WHOLE}, got {problem.k}")
    if problem.group and problem.k % problem.group:
        raise ValueError(f"group must divide k={problem.k}, got {problem.group}")
    if problem.group and problem.quant == "none":
        raise ValueError(f"group must be 0 with quant=none, got {problem.group}")


def _outputs(problem: NormQuant) -> dict[str, Tolerance]:
    if problem.quant == "none":
        step = torch.finfo(DTYPES[problem.dtype]).eps
        return {"total": exact, "q": Close(step / 4, step)}
    return {"total": exact, "q": Codes(0.005), "s": Close(1e-5, 1e-5)}


def _cost(problem: NormQuant) -> Cost:
    m, k, group = problem[:3]
    written = 2 * k if problem.quant == "none" else k + 4 * (k // (group or k))
    return Cost(m * (6 * k + written) + 2 * k)


def _batch_invariant(problem: NormQuant, device: Device) -> Config:
    """The tile and its threads set the order of a row's sum, so every batch gets those of one row."""
    return NORM_QUANT.heuristics(problem._replace(m=1), device)[0]


NORM_QUANT: Kernel = declare(
    Kernel(
        name="norm_quant",
        summary="The residual add and RMSNorm, and optionally 8-bit codes with a scale for each row or group",
        operators={"add_rms_norm_quant": {}, "add_rms_norm": {"group": 0, "quant": "none"}},
        problem=NormQuant,
        batch="m",
        sizes=("k",),
        incidental=("dtype", "quant"),
        choices={"group": (0, BLOCK), "dtype": ("bf16", "fp16"), "quant": ("fp8", "int8", "none")},
        check_problem=_check,
        min_arch=lambda problem: 89 if problem.quant == "fp8" else 80,
        variants=(WHOLE,),
        batch_invariant=_batch_invariant,
        make_args=_make_args,
        reference=_reference,
        outputs=_outputs,
        cost=_cost,
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(
            NormQuant(9, 384, BLOCK),
            NormQuant(5, 300, dtype="fp16"),
            NormQuant(7, 40, quant="int8"),
            NormQuant(2, 2304, BLOCK, "fp16", "int8"),
            NormQuant(6, 200, quant="none"),
        ),
        usual=tuple(NormQuant(m, 7168, group) for group in (0, BLOCK) for m in (16, 512, 8192)),
    )
)


def _checked(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[int, int]:
    m, k = checks.tensor("input", input, HALF, ("T", "H"))
    if not 0 < k <= WIDEST_WHOLE:
        raise ValueError(f"input must have 1 to {WIDEST_WHOLE} columns, got shape {list(input.shape)}")
    checks.tensor("residual", residual, input.dtype, (m, k))
    checks.tensor("weight", weight, input.dtype, (k,))
    return m, k


def _bind_plain(
    call: Binding, input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    summands = checks.rows("input", input, HALF), checks.rows("residual", residual, input.dtype, input.shape)
    m, k = _checked(*summands, weight)
    normed, total = call.empty(input.shape, input.dtype), call.empty(input.shape, input.dtype)
    args = NormArgs(*summands, weight, total.view(m, k), normed.view(m, k), None, eps)
    call.run(NORM_QUANT, NormQuant(m, k, 0, NAMES[input.dtype], "none"), args)
    return normed, total


def _bind(
    call: Binding,
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    output_q: torch.Tensor,
    output_s: torch.Tensor,
    total: torch.Tensor | None = None,
) -> None:
    """A compiled model gives a new tensor as `total`, and keeps its residual."""
    m, k = _checked(input, residual, weight)
    checks.tensor("output_q", output_q, (FP8, torch.int8), (m, k))
    _, groups = checks.tensor("output_s", output_s, torch.float32, (m, "groups"))
    if groups != 1 and groups * BLOCK != k:
        raise ValueError(f"output_s must have 1 column or H / {BLOCK}, got shape {list(output_s.shape)} for H = {k}")
    problem = NormQuant(m, k, 0 if groups == 1 else BLOCK, NAMES[input.dtype], NAMES[output_q.dtype])
    args = NormArgs(input, residual, weight, residual if total is None else total, output_q, output_s, eps)
    call.run(NORM_QUANT, problem, args)


_operator = Operator(
    "add_rms_norm_quant",
    "(Tensor input, Tensor(a!) residual, Tensor weight, float eps, Tensor(b!) output_q, Tensor(c!) output_s) -> ()",
    _bind,
)
PLAIN_OPERATOR = Operator(
    "add_rms_norm", "(Tensor input, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)", _bind_plain
)


def add_rms_norm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of `add_rms_norm_quant`, unquantized, and `input + residual`: two new tensors like `input`.

    `input` and `residual` may also be contiguous `[..., H]`.
    """
    return PLAIN_OPERATOR(input, residual, weight, float(eps))


def add_rms_norm_quant(
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    output_q: torch.Tensor,
    output_s: torch.Tensor,
) -> None:
    """Adds `input` to `residual` in place, and quantizes the sum's RMSNorm into `output_q` and `output_s`.

    With `x = input + residual`, the values are `y = x · weight / sqrt(mean(x²) + eps)`, all in fp32. A scale is
    `max |y|` over 448 for fp8 or 127 for int8, and the codes are those nearest to `y` over it. Values that are all
    zero get the scale 0 and codes of 0.

    Args:
        input: fp16 or bf16 `[T, H]`, where `H` is at most 32,768.
        residual: `[T, H]`, of the same dtype.
        weight: `[H]`, of the same dtype.
        output_q: fp8 or int8 `[T, H]`.
        output_s: fp32 `[T, 1]` for a scale a row, or `[T, H / 128]` for groups of 128.
    """
    _operator(input, residual, weight, float(eps), output_q, output_s)
