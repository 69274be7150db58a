"""The steps that quantization kernels share, and their PyTorch twins for the references."""

import torch
import triton
import triton.language as tl

from ..core.dtypes import FP8
from ..core.numerics import widen

FP8_MAX = tl.constexpr(448.0)
LIMITS = {FP8: (-FP8_MAX.value, FP8_MAX.value), torch.int8: (-128.0, 127.0)}
DEFAULT_EPS = tl.constexpr(1e-10)

_FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0, eviction_policy=EVICT))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def finite_ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """An exact quotient that stops short of infinity, so that all-zero input times it gives codes of 0."""
    return tl.minimum(tl.div_rn(numerator, tl.where(denominator > 0, denominator, 1.0)), _FP32_MAX)


@triton.jit
def ue8m0(ratio: tl.tensor) -> tl.tensor:
    """`ceil(log2(ratio)) + 127`: any mantissa bit carries into the exponent."""
    return (ratio.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """`2^(exponent − 127)`, which is subnormal for 0."""
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def exponent_pointers(word_ptr: tl.tensor, row_offsets: tl.tensor, groups: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Where the bytes of `groups` lie among packed int32 words."""
    words = row_offsets + (groups >> 2).to(tl.int64) * stride
    return word_ptr.to(tl.pointer_type(tl.uint8)) + (words * 4 + (groups & 3))


def divided(numerator: torch.Tensor, denominator: float) -> torch.Tensor:
    """An exact quotient. Given a Python number, PyTorch on a GPU would multiply by its reciprocal."""
    return numerator / torch.full_like(numerator, denominator)


def finite_ratio_reference(numerator: float, denominator: torch.Tensor) -> torch.Tensor:
    quotient = torch.full_like(denominator, numerator) / torch.where(denominator > 0, denominator, 1.0)
    return quotient.clamp(max=_FP32_MAX.value)


def ue8m0_reference(ratio: torch.Tensor) -> torch.Tensor:
    word = ratio.view(torch.int32)
    return (word >> 23) + ((word & 0x7FFFFF) != 0)


def power_of_two_reference(exponent: torch.Tensor) -> torch.Tensor:
    return ((exponent.long() - 127 + 1023) << 52).view(torch.float64).float()


def pack_exponents(exponents: torch.Tensor) -> torch.Tensor:
    """`[..., G]` exponents as `[..., ceil(G / 4)]` int32 words, whose spare bytes are 0."""
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    quads = padded.to(torch.uint8).unflatten(-1, (padded.shape[-1] // 4, 4))
    return quads.contiguous().view(torch.int32).squeeze(-1)
