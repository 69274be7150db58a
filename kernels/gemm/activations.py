"""The activations that an epilogue or a quantizer applies, and the same in PyTorch for the references."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..core.numerics import INTERPRETED

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda y: y,
    "relu": F.relu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "gelu_sigmoid": lambda y: y * torch.sigmoid(1.702 * y),
    "silu": F.silu,
}


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr = 1.0) -> tl.tensor:
    """Of `SLOPE · x`. Triton's own takes three times the instructions, to keep results under 2^-126."""
    exponent = x * (-1.4426950408889634 * SLOPE)
    if INTERPRETED:
        y = 1.0 / (1.0 + tl.exp2(exponent))
    else:
        ASSEMBLY: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(ASSEMBLY, "=f,f", [exponent], tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.maximum(y, 0.0)
    elif ACTIVATION == "gelu_tanh":
        y *= _sigmoid(y + 0.044715 * y * y * y, 1.5957691216057308)  # (1 + tanh u) / 2 is sigmoid(2u).
    elif ACTIVATION == "gelu_sigmoid":
        y *= _sigmoid(y, 1.702)
    elif ACTIVATION == "silu":
        y = silu(y)
    return y
