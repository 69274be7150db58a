"""Our kernels for vLLM's MXFP4 and NVFP4 linear layers. Like its Marlin ones, they do not quantize the activations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel, NvFp4LinearLayerConfig
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from tilefit.kernels.core.dtypes import HALF

from .. import layers
from ..direct_calls import call_directly
from ..signatures import around, check_overrides
from .support import Verdict, supports_fp4, verdict

_CHOOSE = "init_nvfp4_linear_kernel"
_CHOOSERS = modelopt, compressed_tensors_w4a4_nvfp4


def _takes_the_models_dtype() -> Verdict:
    """The configs of these layers do not say."""
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return verdict(model is not None and model.dtype in HALF, "needs fp16 or bf16 activations")


class TilefitMxfp4Kernel(MxFp4LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return supports_fp4(compute_capability)

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _takes_the_models_dtype()

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return weight_key == kMxfp4Static

    def process_weights_after_loading(self, layer: Any) -> None:
        replace_parameter(layer, "weight_scale", layers.channels_adjacent(layer.weight_scale.data))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layers.linear_fp4(x, layer.weight, layer.weight_scale, None, bias)


class TilefitNvfp4Kernel(NvFp4LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return supports_fp4(compute_capability)

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _takes_the_models_dtype()

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        for name, tensor in layers.prepared_nvfp4(layer).items():
            replace_parameter(layer, name, tensor)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layers.linear_fp4(x, layer.weight, layer.weight_scale, layer.weight_global_scale, bias)


def _weight_only_kernel(use_a16: bool, act_dtype: torch.dtype | None) -> Any:
    """For a checkpoint without quantized activations, vLLM looks only at a fixed few of its list."""
    config = NvFp4LinearLayerConfig(act_dtype)
    is_open = (
        use_a16 and not envs.VLLM_BATCH_INVARIANT and linear._get_linear_backend(quantization="nvfp4_w4a16") == "auto"
    )
    if is_open and linear.is_supported_and_can_implement_kernel(TilefitNvfp4Kernel, config, None)[0]:
        return TilefitNvfp4Kernel(config)
    return NotImplemented


def check() -> None:
    for kernel in TilefitMxfp4Kernel, TilefitNvfp4Kernel:
        check_overrides(kernel)
    for name in "_POSSIBLE_MXFP4_KERNELS", "_POSSIBLE_NVFP4_KERNELS", "is_supported_and_can_implement_kernel":
        getattr(linear, name)
    for module in _CHOOSERS:
        around(getattr(module, _CHOOSE), _weight_only_kernel)
    linear._get_linear_backend(quantization="nvfp4_w4a16")


def register() -> None:
    call_directly("fp4_w4a16_gemm")
    platform = current_platform._enum
    linear._POSSIBLE_MXFP4_KERNELS.setdefault(platform, []).insert(0, TilefitMxfp4Kernel)
    linear._POSSIBLE_NVFP4_KERNELS.setdefault(platform, []).insert(0, TilefitNvfp4Kernel)
    for module in _CHOOSERS:
        theirs = getattr(module, _CHOOSE)
        setattr(module, _CHOOSE, partial(around(theirs, _weight_only_kernel), theirs))
