"""SGLang's 4-bit MoE layers and NVFP4 linear ones, which we take where it would prepare them for Marlin.

A layer is taken or left once, at load time. A call tells which by the codes: ours are in bytes, and Marlin's in int32.
"""

from typing import Any

import torch
from sglang.srt import runtime_context
from torch import Tensor

from tilefit import kernels
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.formats import fp4
from tilefit.kernels.grouped.layer_4bit import Weights

from .. import layers
from ..packed_experts import Packing, repacked, takes_experts, weight_arguments
from .eight_bit import expert_ranks
from .support import is_fast_on, runs_on

_MATRICES = "w13_", "w2_"


def prepare_linear(layer: Any) -> Any:
    weight, scales = layer.weight, layer.weight_scale
    is_nvfp4 = scales.dtype == FP8 and 2 * weight.shape[1] == fp4.GROUP["nvfp4"] * scales.shape[1]
    takes = is_nvfp4 and _takes_fp4(weight.device, getattr(layer, "params_dtype", None))
    if not (takes and is_fast_on(weight.device, layers.FP4_KERNEL)):
        return NotImplemented
    _store(layer, layers.prepared_nvfp4(layer))
    layer.workspace = None
    return None


def linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_global_scale: Tensor,
    workspace: Tensor | None,
    size_n: int,
    size_k: int,
    bias: Tensor | None,
) -> Any:
    if weight.dtype != torch.uint8:
        return NotImplemented
    return layers.linear_fp4(input, weight, weight_scale, weight_global_scale, bias)


def repack_awq(self: Any, layer: Any) -> Any:
    config = self.quant_config
    return _repack_int4(layer, config.weight_bits, config.group_size, "awq", "qweight", "scales", "qzeros")


def repack_gptq(self: Any, layer: Any) -> Any:
    config = self.quant_config
    if config.desc_act or not config.is_sym:
        return NotImplemented
    return _repack_int4(layer, config.weight_bits, config.group_size, "columns", "qweight", "scales")


def repack_compressed(self: Any, layer: Any) -> Any:
    """SGLang does not load zero points in the shape that compressed-tensors stores, so their meaning is left to it."""
    if self.actorder == "group" or not self.sym:
        return NotImplemented
    return _repack_int4(layer, self.num_bits, self.group_size, "columns", "weight_packed", "weight_scale")


def _repack_int4(layer: Any, bits: int, group: int, packing: Packing, *names: str) -> Any:
    """`names` are those of the codes, the scales and any zeros."""
    codes, scales = (getattr(layer, f"w2_{name}") for name in names[:2])
    if codes.dtype == torch.uint8:
        return None
    n, k = layer.intermediate_size_per_partition, layer.hidden_size
    # Under tensor parallelism, some layers keep the down projection's scales of all ranks.
    fits = bits == 4 and takes_experts(group, n, k) and scales.shape[1:] == (n // group, k)
    if not (fits and scales.dtype == layer.moe_runner_config.params_dtype and _takes_layer(layer, codes.device)):
        return NotImplemented
    for prefix in _MATRICES:
        codes, scales, *zeros = (getattr(layer, prefix + name).data for name in names)
        weights = repacked(packing, Weights(codes, scales, zeros[0] if zeros else None, None, None))
        _store(layer, {prefix + name: tensor for name, tensor in zip(names, weights, strict=False)})
        for unused in "g_idx", "weight_g_idx", "g_idx_sort_indices":
            setattr(layer, prefix + unused, None)
    layer.workspace = None
    return None


def prepare_nvfp4_experts(layer: Any, group_size: int | None) -> Any:
    if not _takes_fp4_experts(layer, "nvfp4"):
        return NotImplemented
    for prefix in _MATRICES:
        name, codes = f"{prefix}weight_scale_2", getattr(layer, f"{prefix}weight")
        _store(layer, {name: layers.for_each_channel(getattr(layer, name).data, codes)})
    return _turn_scales(layer)


def prepare_mxfp4_experts(layer: Any) -> Any:
    """DeepSeek-V4's are in int8 and stay, since its method counts on Marlin's shapes."""
    return _turn_scales(layer) if _takes_fp4_experts(layer, "mxfp4") else NotImplemented


def _turn_scales(layer: Any) -> None:
    for name in (f"{prefix}weight_scale" for prefix in _MATRICES):
        _store(layer, {name: layers.channels_adjacent(getattr(layer, name).data)})


def _takes_fp4_experts(layer: Any, quant: str) -> bool:
    codes, scales = layer.w2_weight, getattr(layer, "w2_weight_scale", None)
    k, n = codes.shape[1], 2 * codes.shape[2]
    return (
        codes.dtype == torch.uint8
        and scales is not None
        and (scales.dtype, scales.shape[2]) == (fp4.SCALE_DTYPE[quant], n // fp4.GROUP[quant])
        and takes_experts(layers.FP4_STEP, n, k)
        and _takes_fp4(codes.device, layer.moe_runner_config.params_dtype)
        and _takes_layer(layer, codes.device)
    )


def _takes_fp4(device: torch.device, dtype: Any) -> bool:
    return dtype in HALF and runs_on(device, dtype) and identify(device).arch < layers.FP4_ARCH


def _takes_layer(layer: Any, device: torch.device) -> bool:
    """LoRA and paging use Marlin's layout themselves."""
    config, lora = layer.moe_runner_config, runtime_context.get_lora()
    return (
        _activation(config.activation, config.is_gated, config.gemm1_alpha) is not None
        and (config.gemm1_alpha is None or config.gemm1_clamp_limit is not None)
        and not (config.no_combine or config.apply_router_weight_on_input)
        and not (lora.enable_lora or lora.lora_paths or runtime_context.get_exec().moe.enable_paged_experts)
        and config.params_dtype in HALF
        and runs_on(device, config.params_dtype)
        and is_fast_on(device, layers.PACKED_EXPERTS_KERNEL)
    )


def _activation(name: str, is_gated: bool, alpha: float | None) -> str | None:
    """Ours for Marlin's. SGLang has put gpt-oss's gates before its ups by now."""
    if (name, is_gated) == ("silu", True):
        return "silu" if alpha is None else "swigluoai_uninterleave" if alpha == 1.702 else None
    return "relu2_no_mul" if (name, is_gated) == ("relu2", False) else None


def _store(layer: Any, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))


def experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    global_num_experts: int,
    expert_map: Tensor | None,
    w1_zeros: Tensor | None,
    w2_zeros: Tensor | None,
    w1_global_scale: Tensor | None,
    w2_global_scale: Tensor | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    workspace: Tensor | None,
    num_bits: int,
    is_k_full: bool,
    routed_scaling_factor: float | None,
    clamp_limit: float | None,
    gemm1_alpha: float | None,
    activation: str,
    is_gated: bool,
) -> Any:
    """The ids are local, with -1 for other ranks' experts, even beside an `expert_map`."""
    if w1.dtype != torch.uint8 or (ours := _activation(activation, is_gated, gemm1_alpha)) is None:
        return NotImplemented
    quant = "nvfp4" if w1_scale.dtype == FP8 else "mxfp4" if w1_scale.dtype == torch.uint8 else "int4"
    up = Weights(w1, w1_scale, w1_zeros, w1_global_scale, w1_bias)
    down = Weights(w2, w2_scale, w2_zeros, w2_global_scale, w2_bias)
    return kernels.fused_experts(
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        activation=ours,
        gemm1_clamp_limit=clamp_limit if clamp_limit and is_gated else None,
        routed_scaling_factor=None if quant == "mxfp4" else routed_scaling_factor,  # Then the router has applied it.
        global_num_experts=len(w1) * expert_ranks(),
        **weight_arguments(quant, up, down),
    )
