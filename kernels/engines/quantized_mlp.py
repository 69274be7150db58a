"""An 8-bit MLP without biases as one operator, so that its first product can apply SiLU and quantize.

Its weights and scales are as `blockwise_linear` takes them, or if not `blockwise`, as `per_token_linear` does.
"""

import torch
from torch import Tensor

from tilefit.kernels.core import checks
from tilefit.kernels.core.dtypes import FP8, NAMES
from tilefit.kernels.core.operator import Binding, Operator
from tilefit.kernels.mlp.gated_8bit import GATED_MM, GatedArgs, GatedProblem
from tilefit.kernels.products.blockwise import blocks
from tilefit.kernels.products.broadcast import per_row

from .quantized_linear import NORM, Quantized, normalized, product, quantized


def _gated(binding: Binding, x: Quantized, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Quantized:
    (m, k), blockwise = x.codes.shape, x.scales.dim() == 2
    weight = weight if blockwise else weight.T
    rows, _ = checks.tensor("gate_up", weight, FP8 if blockwise else (FP8, torch.int8), ("2N", k))
    checks.tensor("gate_up_scales", scales, torch.float32, (blocks(rows), blocks(k)) if blockwise else None)
    if weight.dtype == torch.int8:
        checks.int8_sum("K", k)
    scales = scales if blockwise else per_row("gate_up_scales", scales, rows)
    problem = GatedProblem(m, rows // 2, k, "fp8-block" if blockwise else NAMES[weight.dtype], NAMES[dtype])
    GATED_MM.check_problem(problem)
    hidden = Quantized.empty(binding, m, problem.n, weight.dtype, blockwise)
    binding.run(GATED_MM, problem, GatedArgs(x.codes, weight, x.scales, scales, *hidden))
    return hidden


def _bind(
    binding: Binding,
    x: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    blockwise: bool,
) -> Tensor:
    hidden = _gated(binding, quantized(binding, x, gate_up, blockwise), gate_up, gate_up_scales, x.dtype)
    return product(binding, hidden, down, down_scales, x.dtype)


def _bind_normed(
    binding: Binding,
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    eps: float,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    blockwise: bool,
) -> tuple[Tensor, Tensor]:
    normed, total = normalized(binding, x, residual, gains, eps, gate_up.dtype, blockwise)
    hidden = _gated(binding, normed, gate_up, gate_up_scales, x.dtype)
    return product(binding, hidden, down, down_scales, x.dtype), total


_WEIGHTS = "Tensor gate_up, Tensor gate_up_scales, Tensor down, Tensor down_scales, bool blockwise"
quantized_mlp = Operator("quantized_mlp", f"(Tensor x, {_WEIGHTS}) -> Tensor", _bind)
normed_quantized_mlp = Operator("normed_quantized_mlp", f"({NORM}, {_WEIGHTS}) -> (Tensor, Tensor)", _bind_normed)
