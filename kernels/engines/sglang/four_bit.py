"""SGLang's 4-bit linear layers, repacked at load time for our kernel instead of Marlin.

A layer is taken or left once, whole: `linear` runs exactly those that a `repack_` function has marked.
"""

from typing import Any

import torch
from torch import Tensor

from tilefit import kernels

from .. import layers
from .support import is_fast_on, runs_on


def repack_awq(self: Any, layer: Any) -> Any:
    if _is_ours(layer):
        return None
    if self.quant_config.weight_bits != 4 or not _takes(layer.qweight.shape[0], layer.scales):
        return NotImplemented
    return _store(layer, qweight=kernels.awq_repack(layer.qweight.data), scales=layer.scales, qzeros=layer.qzeros)


def repack_gptq(self: Any, layer: Any) -> Any:
    """Marlin takes only symmetric GPTQ weights, and ignores their stored zeros."""
    if _is_ours(layer):
        return None
    config = self.quant_config
    if config.weight_bits != 4 or config.desc_act or not _takes(layer.qweight.shape[0] * 8, layer.scales):
        return NotImplemented
    qweight, zeros = layers.shuffled_4bit(layer.qweight.data), layers.zeros_4bit(layer.scales.data, None)
    return _store(layer, qweight=qweight, scales=layer.scales, qzeros=zeros)


def repack_compressed(self: Any, layer: Any) -> Any:
    """compressed-tensors stores each tensor as the transpose of GPTQ's."""
    if _is_ours(layer):
        return None
    qweight, scales = layer.weight_packed.data.T, layer.weight_scale.data.T
    if self.pack_factor != 8 or self.has_g_idx or not _takes(qweight.shape[0] * 8, scales):
        return NotImplemented
    layer.wna16_repacked = True  # From SGLang 1.0, this keeps MLA from dequantizing the weight in its old layout.
    zeros = layers.zeros_4bit(scales, None if self.symmetric else layer.weight_zero_point.data.T)
    return _store(layer, weight_packed=layers.shuffled_4bit(qweight), weight_scale=scales, weight_zero_point=zeros)


def linear(self: Any, layer: Any, x: Tensor, bias: Tensor | None) -> Any:
    if not _is_ours(layer):
        return NotImplemented
    qweight, scales, zeros = [getattr(layer, name) for name in layer.tilefit_parameters]
    return layers.linear_4bit(x, qweight, scales, zeros, bias)


def _is_ours(layer: Any) -> bool:
    return hasattr(layer, "tilefit_parameters")


def _takes(k: int, scales: Tensor) -> bool:
    groups, n = scales.shape
    return (
        layers.takes_4bit(k, n, k // groups, scales.dtype)
        and runs_on(scales.device, scales.dtype)
        and is_fast_on(scales.device, layers.FOUR_BIT_KERNEL)
    )


def _store(layer: Any, **tensors: Tensor) -> None:
    """Takes the weight, the scales and the zeros, in that order, under the names that SGLang gave them."""
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.data.contiguous(), requires_grad=False))
    layer.tilefit_parameters = tuple(tensors)
