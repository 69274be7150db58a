"""SGLang's unquantized linear layers, under its own parameter names."""

from typing import Any

import torch
from sglang.srt.layers.quantization import unquant
from torch import Tensor

from tilefit.kernels.core.choice import deterministic

from .. import layers, unquantized_linear
from .support import is_fast_on, runs_on


def linear(self: Any, layer: Any, x: Tensor, bias: Tensor | None) -> Any:
    runs = unquantized_linear.takes(x, layer.weight, bias) and runs_on(x.device, x.dtype)
    if runs and _is_left_to_choose() and is_fast_on(x.device, layers.UNQUANTIZED_KERNEL):
        return unquantized_linear.linear(x, layer.weight, bias)
    return NotImplemented


@torch.compiler.assume_constant_result
def _is_left_to_choose() -> bool:
    """Not if SGLang has picked a backend, or if the kernel may not change with the batch."""
    return unquant.get_bf16_gemm_backend().is_auto() and not deterministic()
