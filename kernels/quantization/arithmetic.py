"""The steps that quantization kernels share, and the same in PyTorch for the references."""

import torch
import triton
import triton.language as tl

from ..core.dtypes import FP8
from ..core.numerics import widen
from ..formats.fp8 import FP8_MAX

LIMITS = {FP8: (-FP8_MAX.value, FP8_MAX.value), torch.int8: (-128.0, 127.0)}
DEFAULT_EPS = tl.constexpr(1e-10)

_FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0, eviction_policy=EVICT))


@triton.jit
def finite_ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """An exact quotient that stops short of infinity, so that all-zero input times it gives codes of 0."""
    return tl.minimum(tl.div_rn(numerator, tl.where(denominator > 0, denominator, 1.0)), _FP32_MAX)


def divided(numerator: torch.Tensor, denominator: float) -> torch.Tensor:
    """An exact quotient. Given a Python number, PyTorch on a GPU would multiply by its reciprocal."""
    return numerator / torch.full_like(numerator, denominator)


def finite_ratio_reference(numerator: float, denominator: torch.Tensor) -> torch.Tensor:
    quotient = torch.full_like(denominator, numerator) / torch.where(denominator > 0, denominator, 1.0)
    return quotient.clamp(max=_FP32_MAX.value)
