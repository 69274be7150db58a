"""8-bit linear layers that quantize their own input, each as one operator.

An eager prefill is bound by the host, which spends less on one operator than on two.
With `gated`, the input is twice as wide, and SiLU-and-multiply comes first, in the quantizer's launch. The `normed`
operators add the residual and normalize in that launch, and also return the sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tilefit.kernels.core.dtypes import FP8, NAMES
from tilefit.kernels.core.operator import Binding, Operator, bind_within
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.quantization.per_token import TOKEN_QUANT, TokenQuant
from tilefit.kernels.quantization.row_kernels import RowArgs

from .layers import EPS, FP8_MAX


class Quantized(NamedTuple):
    """Rows of 8-bit codes. Their scales are `[M, K / 128]` for blockwise weights, and else `[M]`."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, binding: Binding, m: int, k: int, dtype: torch.dtype, blockwise: bool) -> "Quantized":
        """Block scales are column-major and padded as in SGLang, so that both engines use the same binaries."""
        if not blockwise:
            return cls(binding.empty((m, k), dtype), binding.empty((m,), torch.float32))
        padded = (m + 3) // 4 * 4
        scales = binding.empty((k // BLOCK, padded), torch.float32).as_strided((m, k // BLOCK), (1, padded))
        return cls(binding.empty((m, k), dtype), scales)


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


def quantized(binding: Binding, x: Tensor, weight: Tensor, blockwise: bool, gated: bool = False) -> Quantized:
    """`x [..., K]` as the input of blockwise `weight [N, K]`, or else of `weight [K, N]`."""
    rows, k = _rows(x), weight.shape[int(blockwise)]
    if rows.shape[1] != k * (1 + gated):
        raise ValueError(f"x must have {k * (1 + gated)} columns, got shape {list(x.shape)}")
    into = Quantized.empty(binding, rows.shape[0], k, weight.dtype, blockwise)
    if blockwise:
        options = BLOCK, EPS, -FP8_MAX, FP8_MAX, False, gated, None, None, None
        bind_within(binding, "sgl_per_token_group_quant_8bit", rows, *into, *options)
    elif weight.dtype == FP8 and not gated:
        bind_within(binding, "sgl_per_token_quant_fp8", rows, *into)
    else:
        problem = TokenQuant(rows.shape[0], k, NAMES[x.dtype], NAMES[weight.dtype], gated)
        binding.run(TOKEN_QUANT, problem, RowArgs(rows, *into))
    return into


def normalized(
    binding: Binding, x: Tensor, residual: Tensor, gains: Tensor, eps: float, dtype: torch.dtype, blockwise: bool
) -> tuple[Quantized, Tensor]:
    """The norm of `x + residual` in codes of `dtype`, and that sum."""
    m, k = _rows(x).shape
    into, total = Quantized.empty(binding, m, k, dtype, blockwise), binding.empty(x.shape, x.dtype)
    outputs = into.codes, into.scales if blockwise else into.scales[:, None], _rows(total)
    bind_within(binding, "add_rms_norm_quant", _rows(x), _rows(residual), gains, eps, *outputs)
    return into, total


def product(
    binding: Binding, x: Quantized, weight: Tensor, scales: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    if x.scales.dim() == 2:
        return bind_within(binding, "fp8_blockwise_scaled_mm", x.codes, weight.T, x.scales, scales.T, dtype)
    return bind_within(binding, "cutlass_scaled_mm", x.codes, weight, x.scales, scales, dtype, bias)


def _bind_blockwise(binding: Binding, x: Tensor, weight: Tensor, weight_scales: Tensor, gated: bool) -> Tensor:
    """`x [..., K]` and fp8 `weight [N, K]` give `[tokens, N]`."""
    return product(binding, quantized(binding, x, weight, True, gated), weight, weight_scales, x.dtype)


def _bind_per_token(
    binding: Binding, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, gated: bool
) -> Tensor:
    """`x [..., K]` and fp8 or int8 `weight [K, N]` give `[tokens, N]`."""
    return product(binding, quantized(binding, x, weight, False, gated), weight, weight_scales, x.dtype, bias)


def _bind_normed_blockwise(
    binding: Binding, x: Tensor, residual: Tensor, gains: Tensor, eps: float, weight: Tensor, weight_scales: Tensor
) -> tuple[Tensor, Tensor]:
    normed, total = normalized(binding, x, residual, gains, eps, FP8, blockwise=True)
    return product(binding, normed, weight, weight_scales, x.dtype), total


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
    normed, total = normalized(binding, x, residual, gains, eps, weight.dtype, blockwise=False)
    return product(binding, normed, weight, weight_scales, x.dtype, bias), total


_WEIGHTS = "Tensor weight, Tensor weight_scales"
NORM = "Tensor x, Tensor residual, Tensor gains, float eps"
blockwise_linear = Operator("blockwise_linear", f"(Tensor x, {_WEIGHTS}, bool gated) -> Tensor", _bind_blockwise)
per_token_linear = Operator(
    "per_token_linear", f"(Tensor x, {_WEIGHTS}, Tensor? bias, bool gated) -> Tensor", _bind_per_token
)
normed_blockwise_linear = Operator(
    "normed_blockwise_linear", f"({NORM}, {_WEIGHTS}) -> (Tensor, Tensor)", _bind_normed_blockwise
)
normed_per_token_linear = Operator(
    "normed_per_token_linear", f"({NORM}, {_WEIGHTS}, Tensor? bias) -> (Tensor, Tensor)", _bind_normed_per_token
)
