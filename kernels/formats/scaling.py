"""From values to 8-bit codes with a scale for each row of a tile, and the same steps in PyTorch for the references."""

import torch
import triton
import triton.language as tl

from ..core.dtypes import FP8
from ..core.numerics import cast
from .fp8 import FP8_MAX
from .ue8m0 import power_of_two, ue8m0

LIMITS = {FP8: (-FP8_MAX.value, FP8_MAX.value), torch.int8: (-128.0, 127.0)}
DEFAULT_EPS = tl.constexpr(1e-10)

_FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def row_amax(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(x), 1), eps)


@triton.jit
def finite_ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """An exact quotient that stops short of infinity, so that all-zero input times it gives codes of 0."""
    return tl.minimum(tl.div_rn(numerator, tl.where(denominator > 0, denominator, 1.0)), _FP32_MAX)


@triton.jit
def by_amax(x: tl.tensor, eps: tl.tensor, limit: tl.tensor, inverse_limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` with each row's largest value at `limit`, and the scales that undo that."""
    amax = row_amax(x, eps)
    return x * finite_ratio(limit, amax)[:, None], amax * inverse_limit


@triton.jit
def by_power_of_two(x: tl.tensor, ratio: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` over the power of two that is at least each row's `ratio`, and its UE8M0 exponent."""
    exponent = ue8m0(ratio)
    return x * power_of_two(254 - exponent)[:, None], exponent


@triton.jit
def quantize(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp8 codes and their scales."""
    y, scales = by_amax(x, DEFAULT_EPS, FP8_MAX, 1 / FP8_MAX)
    return cast(y, tl.float8e4nv), scales


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest codes, given each row's scale. A scale of 0 gives codes of 0."""
    y = x * finite_ratio(1.0, scale)[:, None]
    if dtype == tl.int8:
        # Adding 1.5 · 2^23 leaves the nearest integer in the low bits, and spares the slow conversion unit.
        codes = (y + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        codes = cast(y, dtype)
    return codes


def divided(numerator: torch.Tensor, denominator: float) -> torch.Tensor:
    """An exact quotient. Given a Python number, PyTorch on a GPU would multiply by its reciprocal."""
    return numerator / torch.full_like(numerator, denominator)


def finite_ratio_reference(numerator: float, denominator: torch.Tensor) -> torch.Tensor:
    quotient = torch.full_like(denominator, numerator) / torch.where(denominator > 0, denominator, 1.0)
    return quotient.clamp(max=_FP32_MAX.value)


def quantize_rows_reference(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of fp32 `x`, and a scale for each run along its last axis."""
    least, most = LIMITS[dtype]
    scales = divided(x.abs().amax(-1), most)
    y = (x * finite_ratio_reference(1.0, scales)[..., None]).clamp_(least, most)
    return (y.round_() if dtype == torch.int8 else y).to(dtype), scales
