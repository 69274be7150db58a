"""Our linear kernels for vLLM. The 8-bit ones extend its CUTLASS classes, whose weight layouts they share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm._custom_ops import scaled_int8_quant
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import (
    CutlassFp8BlockScaledMMKernel,
    CutlassFP8ScaledMMLinearKernel,
    CutlassInt8ScaledMMLinearKernel,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

from tilefit import kernels
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.formats.fp8 import BLOCK

from .. import layers, requested_families
from ..quantized_linear import blockwise_linear, per_token_linear
from .support import Verdict, compiles_every_mlp, model_type, supports, verdict


def _as_rows_of(x: Tensor, out: Tensor) -> Tensor:
    return out.view(*x.shape[:-1], out.shape[-1])


class TilefitFp8Kernel(CutlassFP8ScaledMMLinearKernel):
    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.quantizes = c.activation_quant_key == kFp8DynamicTokenSym and "quantization" in requested_families()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return supports(FP8, compute_capability)

    @classmethod
    def can_implement(cls, c: Any) -> Verdict:
        return verdict(c.out_dtype in HALF, "needs fp16 or bf16 output")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Unlike CUTLASS, we need no padding."""

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: Tensor | None = None) -> Tensor:
        weight, weight_scale, _, upper_bound = self._get_layer_params(layer)
        if self.quantizes and upper_bound is None and isinstance(x, Tensor) and x.dtype == self.config.out_dtype:
            return _as_rows_of(x, per_token_linear(x, weight, weight_scale, bias, False))
        return super().apply_weights(layer, x, bias)

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:
        return layers.scaled_linear(A, As, B, Bs, out_dtype, bias).view(*output_shape)


class TilefitFp8BlockKernel(CutlassFp8BlockScaledMMKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.quantizes = "quantization" in requested_families()
        self.fuses_silu = self.quantizes and compiles_every_mlp()

    def input_quant_key(self) -> Any:
        """Given a key, vLLM applies SiLU and quantizes in a kernel of its own, out of our compiler pass's reach."""
        return None if self.fuses_silu else super().input_quant_key()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        if model_type().startswith("deepseek_v4"):
            return False, "cannot serve a model that hands these weights to DeepGEMM itself"
        return supports(FP8, compute_capability, layers.BLOCKWISE_KERNEL)

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        blocks = config.weight_quant_key.scale.group_shape == (BLOCK, BLOCK) and config.weight_shape[1] % BLOCK == 0
        if not (blocks and config.out_dtype in HALF):
            return False, f"needs whole blocks of {BLOCK} inputs by {BLOCK} outputs, and fp16 or bf16 output"
        return super().can_implement(config)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        parameters = self._get_layer_params(layer)
        if parameters.block_scale.dtype != torch.float32:
            replace_parameter(layer, parameters.block_scale_attr, parameters.block_scale.float())

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: Tensor | None = None, **kwargs: Any) -> Tensor:
        if not (self.quantizes and isinstance(x, Tensor) and x.dtype == self.config.out_dtype):
            return super().apply_weights(layer, x, bias, **kwargs)
        parameters = self._get_layer_params(layer)
        out = blockwise_linear(x, parameters.weight, parameters.block_scale, False)
        return _as_rows_of(x, out if bias is None else (out + bias).to(x.dtype))

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return kernels.fp8_blockwise_scaled_mm(A, B.T, As, Bs.T, self.config.out_dtype)


class TilefitInt8Kernel(CutlassInt8ScaledMMLinearKernel):
    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.quantizes = not c.is_static_input_scheme and "quantization" in requested_families()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return supports(torch.int8, compute_capability)

    @classmethod
    def can_implement(cls, c: Any) -> Verdict:
        return verdict(c.input_symmetric, "takes no zero point")

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, weight_scale, static_scale, _, _ = self._get_layer_params(layer)
        if self.quantizes:
            rows = x if x.dim() == 2 else x.contiguous()
            return _as_rows_of(x, per_token_linear(rows, weight, weight_scale, bias, False))
        codes, scales, _ = scaled_int8_quant(x.contiguous(), static_scale)
        return layers.scaled_linear(codes.view(x.shape), scales, weight, weight_scale, x.dtype, bias)


class Tilefit4BitKernel(MPLinearKernel):
    """AWQ, GPTQ and compressed-tensors weights, which vLLM has all brought to GPTQ's packing by now."""

    w_zp_name: str | None

    @classmethod
    def get_min_capability(cls) -> int:
        return layers.least_arch(torch.float16)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return supports(torch.float16, compute_capability, layers.FOUR_BIT_KERNEL)

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        k, n = config.partition_weight_shape
        group = k if config.group_size == -1 else config.group_size
        four_bits = config.weight_type == (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8)
        fits = layers.takes_4bit(k, n, group, config.act_type) and config.out_type in (None, config.act_type)
        return verdict(four_bits and fits, "needs 4-bit weights in whole groups, and fp16 or bf16 activations")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        def inputs_first(parameter: Tensor) -> Tensor:
            return permute_param_layout_(parameter, input_dim=0, output_dim=1).data

        self._transform_param(layer, self.w_q_name, lambda weight: layers.shuffled_4bit(inputs_first(weight)))
        self._transform_param(layer, self.w_s_name, lambda scales: inputs_first(scales).contiguous())
        scales = getattr(layer, self.w_s_name).data
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, lambda zeros: layers.zeros_4bit(scales, zeros.data.T))
        else:
            self._retire_unused_zp(layer)
            self.w_zp_name = "w_zp"
            replace_parameter(layer, self.w_zp_name, layers.zeros_4bit(scales, None))

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        qweight, scales, zeros = self._get_weight_params(layer)
        return layers.linear_4bit(x, qweight, scales, zeros, bias)
