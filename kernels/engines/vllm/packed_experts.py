"""Our 4-bit MoE backend for vLLM.

vLLM asks plugins only about fp8 experts. So once it has chosen the method that creates and loads a 4-bit layer, we put
the same question to its oracle, and on a yes that one method prepares the weights for us instead of its own backend.
The method keeps its class, by whose name the weight loaders go.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle, make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w4a8_mxfp4,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.utils import move_parameter, refill_derived, replace_parameter

from tilefit.kernels.core.dtypes import HALF
from tilefit.kernels.grouped.gating import ACTIVATIONS
from tilefit.kernels.grouped.layer_4bit import Weights

from ..layers import FP4_STEP, PACKED_EXPERTS_KERNEL, round_up_to_fp4_step
from ..packed_experts import Packing, repacked, takes_experts, weight_arguments
from ..signatures import around, check_overrides
from .experts import TilefitExperts
from .support import Verdict, supports, supports_fp4


class _Format(NamedTuple):
    """The names are those of a layer's parameters, after `w13_` or `w2_`."""

    quant: str
    codes: str = "weight"
    scales: str = "weight_scale"
    zeros: str | None = None
    global_scale: str | None = None
    divides: bool = False
    """Whether the global scale is a divisor."""
    packing: Packing = "rows"
    group: int | None = FP4_STEP
    padded: bool = False
    """Whether the loader deals whole groups out to the ranks, and leaves zeros in the rest."""


def _compressed(method: Any) -> _Format | None:
    if method.num_bits != 4 or method.weight_quant.actorder == "group":
        return None
    zeros = None if method.symmetric else "weight_zero_point"
    return _Format("int4", "weight_packed", zeros=zeros, group=method.group_size)


def _gptq(method: Any) -> _Format | None:
    config = method.quant_config
    if config.weight_bits != 4 or config.desc_act or not config.is_sym:
        return None
    return _Format("int4", "qweight", "scales", packing="columns", group=config.group_size)


def _awq(method: Any) -> _Format | None:
    config = method.quant_config
    zeros = "qzeros" if config.zero_point else None
    return _Format("int4", "qweight", "scales", zeros, packing="awq", group=config.group_size)


_COMPRESSED_MXFP4 = _Format("mxfp4", "weight_packed")
_COMPRESSED_NVFP4 = _Format("nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True)
# By exact class: a model's own subclass is written for one backend.
_FORMATS: dict[Any, Callable[[Any], _Format | None]] = {
    compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod: _compressed,
    auto_gptq.AutoGPTQMoEMethod: _gptq,
    auto_awq.AutoAWQMoEMethod: _awq,
    mxfp4.Mxfp4MoEMethod: lambda method: _Format("mxfp4"),
    mxfp4.GptOssMxfp4MoEMethod: lambda method: _Format("mxfp4", padded=True),
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: lambda method: _COMPRESSED_MXFP4,
    compressed_tensors_moe_w4a8_mxfp4.CompressedTensorsW4A8Mxfp4MoEMethod: lambda method: _COMPRESSED_MXFP4,
    compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: lambda method: _COMPRESSED_NVFP4,
    modelopt.ModelOptNvFp4FusedMoE: lambda method: _Format("nvfp4", global_scale="weight_scale_2"),
}


def _has_our_constants(config: Any) -> bool:
    """Those of the activation."""
    alpha_beta, limit = (config.swiglu_alpha, config.swiglu_beta), config.swiglu_limit
    if config.activation == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return alpha_beta == (1.702, 1) and (limit or 0) > 0
    return alpha_beta == (None, None) and (limit is None or (config.activation == MoEActivation.SILU and limit > 0))


class TilefitPackedExperts(TilefitExperts):
    """Its `weight_key` is a `_Format`."""

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> Verdict:
        width = moe_config.intermediate_size_per_partition
        if weight_key.quant != "int4" and not (verdict := supports_fp4(kernel=PACKED_EXPERTS_KERNEL))[0]:
            return verdict
        if not takes_experts(
            weight_key.group, round_up_to_fp4_step(width) if weight_key.padded else width, moe_config.hidden_dim
        ):
            return False, "kernel needs sizes that are whole groups of 32, 64 or 128"
        if not _has_our_constants(moe_config):
            return False, "kernel does not support this activation's constants"
        if moe_config.in_dtype not in HALF:
            return False, f"kernel does not support {moe_config.in_dtype} activations"
        if moe_config.moe_parallel_config.enable_eplb:
            return False, "kernel does not support moving experts between ranks"
        arguments = moe_config, weight_key, activation_key, activation_format
        return FusedMoEExpertsModular.is_supported_config(cls, *arguments)

    @staticmethod
    def _supports_current_device() -> bool:
        return supports(torch.float16, kernel=PACKED_EXPERTS_KERNEL)[0]

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return activation_key is None

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation.value in ACTIVATIONS


class _Oracle(MoEKernelOracle):
    name, oot_backend = "4-bit", "tilefit"

    @classmethod
    def get_oot_backends(cls) -> dict[str, type]:
        return {"tilefit": TilefitPackedExperts}


def _sizes(
    self: Any, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
) -> tuple[int, int]:
    """vLLM's own backends would pad more."""
    return hidden_size, round_up_to_fp4_step(intermediate_size_per_partition)


def _prepare(self: Any, layer: Any) -> None:
    stored = _FORMATS[type(self)](self)
    assert stored is not None
    up, down = (_prepared(layer, prefix, stored) for prefix in ("w13_", "w2_"))
    self.moe_quant_config = FusedMoEQuantConfig.make(weight_dtype=stored.quant)
    self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, layer._expert_routing_tables())
    activation = {"activation": self.moe.activation.value, "gemm1_clamp_limit": self.moe.swiglu_limit}
    self.moe_kernel.fused_experts.arguments = weight_arguments(stored.quant, up, down) | activation


def _prepared(layer: Any, prefix: str, stored: _Format) -> Weights:
    """vLLM's helpers write the new layout over the old, so that only this matrix is held twice, and only briefly."""

    def parameter(name: str | None) -> Any:
        return name and getattr(layer, prefix + name)

    names = stored.codes, stored.scales, stored.zeros
    codes, scales, zeros = map(parameter, names)
    if (global_scale := parameter(stored.global_scale)) is not None:
        global_scale = 1 / global_scale.data if stored.divides else global_scale.data
        if layer.activation == MoEActivation.SWIGLUOAI:  # Gates and ups are then one stored matrix.
            global_scale = global_scale.reshape(len(codes), -1)[:, 0]
    weights = repacked(stored.packing, Weights(codes.data, scales.data, zeros, global_scale, None))
    for name, tensor in zip(names, weights, strict=False):
        if name:
            replace_parameter(layer, prefix + name, tensor)
    if stored.codes != "weight":
        move_parameter(layer, prefix + stored.codes, f"{prefix}weight")
    codes, scales, zeros = map(parameter, names)
    # GPTQ's method makes room for biases whether or not the checkpoint has any.
    has_bias = layer.moe_config.has_bias or f"{prefix}bias" in layer._loaded_expert_biases
    bias = getattr(layer, f"{prefix}bias", None) if has_bias else None
    return Weights(codes, scales, zeros, refill_derived(layer, f"{prefix}alphas", weights.global_scale), bias)


def _quant_config(self: Any, layer: Any) -> Any:
    """vLLM's warm-up asks every MoE layer. The method's own answer needs the weights of the backend that it chose."""
    return self.moe_quant_config


_REPLACED: dict[str, Callable[..., Any]] = {
    "maybe_roundup_sizes": _sizes,
    "process_weights_after_loading": _prepare,
    "get_fused_moe_quant_config": _quant_config,
}
_choose_method = RoutedExperts._get_quant_method


def _choose_with_ours(layer: Any, *args: Any, **kwargs: Any) -> Any:
    method = _choose_method(layer, *args, **kwargs)
    if type(method) in _FORMATS and (stored := _FORMATS[type(method)](method)):
        activations, _ = user_activation_override("moe", get_current_vllm_config_or_none())
        if chosen := _Oracle(method.moe, stored, activations).select_oot_backend():
            _, method.experts_cls = chosen
            for name, ours in _REPLACED.items():
                setattr(method, name, MethodType(ours, method))
    return method


def check() -> None:
    for ours in TilefitExperts, TilefitPackedExperts, _Oracle:
        check_overrides(ours)
    for method in _FORMATS:
        for name, replacement in _REPLACED.items():
            around(getattr(method, name), replacement)


def register() -> None:
    RoutedExperts._get_quant_method = _choose_with_ours
