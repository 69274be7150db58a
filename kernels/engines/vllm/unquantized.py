"""Our product for vLLM's unquantized linear layers, routers included. It reads their weights as they are."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.utils import dispatch_unquantized_gemm

from .. import layers, unquantized_linear
from ..direct_calls import call_directly
from ..signatures import after_init, around, check_init_sets
from .support import supports


def _apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None) -> Any:
    # For a router's fp32 logits vLLM has kernels of its own.
    is_ours = getattr(self, "runs_on_tilefit", False) and getattr(layer, "out_dtype", None) != torch.float32
    if is_ours and unquantized_linear.takes(x, layer.weight, bias):
        return unquantized_linear.linear(x, layer.weight, bias)
    return NotImplemented


def _claim(method: UnquantizedLinearMethod) -> None:
    """Not under a `--linear-backend` that has such a product, nor where the kernel may not change with the batch."""
    is_default = method._gemm_impl is dispatch_unquantized_gemm() and not envs.VLLM_BATCH_INVARIANT
    method.runs_on_tilefit = is_default and supports(torch.float16, kernel=layers.UNQUANTIZED_KERNEL)[0]


def check() -> None:
    around(UnquantizedLinearMethod.apply, _apply)
    check_init_sets(UnquantizedLinearMethod, "_gemm_impl")


def register() -> None:
    theirs = UnquantizedLinearMethod.apply
    hook = around(theirs, _apply)

    @functools.wraps(theirs)
    def apply_ours_first(*args: Any, **kwargs: Any) -> Tensor:
        return hook(theirs, *args, **kwargs)

    after_init(UnquantizedLinearMethod, _claim)
    UnquantizedLinearMethod.apply = apply_ours_first
    call_directly(unquantized_linear.few_tokens_linear.name)
