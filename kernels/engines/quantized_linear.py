"""8-bit linear layers that quantize their own input, each as one operator.

An eager prefill is bound by the host, which spends less on one operator than on two.
With `gated`, the input is twice as wide, and SiLU-and-multiply comes first, in the quantizer's launch. The `normed`
operators add the residual and normalize in that launch, and also return the sum.
"""

import torch
from torch import Tensor

from tilefit.kernels.core.dtypes import FP8, NAMES
from tilefit.kernels.core.operator import Binding, Operator, bind_within
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.quantization.per_token import TOKEN_QUANT, TokenQuant
from tilefit.kernels.quantization.row_kernels import RowArgs

from .layers import EPS, FP8_MAX


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


def _empty_blocks(binding: Binding, m: int, k: int) -> tuple[Tensor, Tensor]:
    """The scales are column-major and padded as in SGLang, so that both engines use the same binaries."""
    padded = (m + 3) // 4 * 4
    scales = binding.empty((k // BLOCK, padded), torch.float32).as_strided((m, k // BLOCK), (1, padded))
    return binding.empty((m, k), FP8), scales


def _bind_blockwise(binding: Binding, x: Tensor, weight: Tensor, weight_scales: Tensor, gated: bool) -> Tensor:
    """`x [..., K]` and fp8 `weight [N, K]` give `[tokens, N]`."""
    rows = _rows(x)
    codes, scales = _empty_blocks(binding, rows.shape[0], weight.shape[1])
    options = BLOCK, EPS, -FP8_MAX, FP8_MAX, False, gated, None, None, None
    bind_within(binding, "sgl_per_token_group_quant_8bit", rows, codes, scales, *options)
    return bind_within(binding, "fp8_blockwise_scaled_mm", codes, weight.T, scales, weight_scales.T, x.dtype)


def _bind_per_token(
    binding: Binding, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, gated: bool
) -> Tensor:
    """`x [..., K]` and fp8 or int8 `weight [K, N]` give `[tokens, N]`."""
    rows = _rows(x)
    m, k = rows.shape[0], weight.shape[0]
    if rows.shape[1] != k * (1 + gated):
        raise ValueError(f"x must have {k * (1 + gated)} columns, got shape {list(x.shape)}")
    codes, scales = binding.empty((m, k), weight.dtype), binding.empty((m,), torch.float32)
    if weight.dtype == FP8 and not gated:
        bind_within(binding, "sgl_per_token_quant_fp8", rows, codes, scales)
    else:
        problem = TokenQuant(m, k, NAMES[x.dtype], NAMES[weight.dtype], gated)
        binding.run(TOKEN_QUANT, problem, RowArgs(rows, codes, scales))
    return bind_within(binding, "cutlass_scaled_mm", codes, weight, scales, weight_scales, x.dtype, bias)


def _normalize(binding: Binding, x: Tensor, residual: Tensor, gains: Tensor, eps: float, *outputs: Tensor) -> Tensor:
    total = binding.empty(x.shape, x.dtype)
    bind_within(binding, "add_rms_norm_quant", _rows(x), _rows(residual), gains, eps, *outputs, _rows(total))
    return total


def _bind_normed_blockwise(
    binding: Binding, x: Tensor, residual: Tensor, gains: Tensor, eps: float, weight: Tensor, weight_scales: Tensor
) -> tuple[Tensor, Tensor]:
    codes, scales = _empty_blocks(binding, *_rows(x).shape)
    total = _normalize(binding, x, residual, gains, eps, codes, scales)
    return bind_within(binding, "fp8_blockwise_scaled_mm", codes, weight.T, scales, weight_scales.T, x.dtype), total


def _bind_normed_per_token(
    binding: Binding,
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    eps: float,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    m, k = _rows(x).shape
    codes, scales = binding.empty((m, k), weight.dtype), binding.empty((m, 1), torch.float32)
    total = _normalize(binding, x, residual, gains, eps, codes, scales)
    return bind_within(binding, "cutlass_scaled_mm", codes, weight, scales[:, 0], weight_scales, x.dtype, bias), total


_WEIGHTS = "Tensor weight, Tensor weight_scales"
_NORM = "Tensor x, Tensor residual, Tensor gains, float eps"
blockwise_linear = Operator("blockwise_linear", f"(Tensor x, {_WEIGHTS}, bool gated) -> Tensor", _bind_blockwise)
per_token_linear = Operator(
    "per_token_linear", f"(Tensor x, {_WEIGHTS}, Tensor? bias, bool gated) -> Tensor", _bind_per_token
)
normed_blockwise_linear = Operator(
    "normed_blockwise_linear", f"({_NORM}, {_WEIGHTS}) -> (Tensor, Tensor)", _bind_normed_blockwise
)
normed_per_token_linear = Operator(
    "normed_per_token_linear", f"({_NORM}, {_WEIGHTS}, Tensor? bias) -> (Tensor, Tensor)", _bind_normed_per_token
)
