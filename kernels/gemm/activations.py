"""The activations that an epilogue or a quantizer applies, and the same in PyTorch for the references."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda y: y,
    "relu": F.relu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "gelu_sigmoid": lambda y: y * torch.sigmoid(1.702 * y),
    "silu": F.silu,
}


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.maximum(y, 0.0)
    elif ACTIVATION == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh u) / 2 is sigmoid(2u).
    elif ACTIVATION == "gelu_sigmoid":
        y *= tl.sigmoid(1.702 * y)
    elif ACTIVATION == "silu":
        y = silu(y)
    return y
