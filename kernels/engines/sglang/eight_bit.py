"""SGLang's fp8 and int8 calls, under its own parameter names. Each returns `NotImplemented` for one that it leaves.

They read the weights as SGLang has laid them out and never change them, so SGLang can take any call back.
"""

from typing import Any

import torch
from sglang.kernels.ops.quantization import fp8_kernel, int8_kernel
from sglang.kernels.ops.quantization.fp8_kernel import create_per_token_group_quant_fp8_output_scale, static_quant_fp8
from sglang.srt.distributed.device_communicators import pynccl_allocator
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from tilefit import kernels
from tilefit.kernels.core.dtypes import FLOATS, FP8, HALF
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.quantization.per_token import per_token_quant_int8

from .. import layers
from .support import is_fast_on, runs_on


def quantize_blocks(
    x: Tensor, group_size: int, eps: float, column_major_scales: bool, scale_tma_aligned: bool, scale_ue8m0: bool
) -> Any:
    packs_scales = scale_ue8m0 and column_major_scales
    if group_size != BLOCK or packs_scales or not _is_float_matrix(x, FP8):
        return NotImplemented
    layout = column_major_scales, scale_tma_aligned, scale_ue8m0
    scales = create_per_token_group_quant_fp8_output_scale(x.shape, x.device, group_size, *layout)
    return layers.quantize_blocks(x, scales, eps, scale_ue8m0)


def quantize_fp8_rows(x: Tensor) -> Any:
    return layers.quantize_rows(x) if _is_float_matrix(x, FP8) else NotImplemented


def quantize_int8_rows(x: Tensor) -> Any:
    return per_token_quant_int8(x) if _is_float_matrix(x, torch.int8) else NotImplemented


def _is_float_matrix(x: Tensor, codes: torch.dtype) -> bool:
    return x.dim() == 2 and x.dtype in FLOATS and runs_on(x.device, codes)


def block_product(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype
) -> Any:
    plain = list(block_size) == [BLOCK, BLOCK] and As.dtype == Bs.dtype == torch.float32
    if not (plain and A.dim() == 2 and A.dtype == B.dtype == FP8 and output_dtype in HALF and runs_on(A.device, FP8)):
        return NotImplemented
    if not is_fast_on(A.device, layers.BLOCKWISE_KERNEL):
        return NotImplemented
    return kernels.fp8_blockwise_scaled_mm(A, B.T, As, Bs.T, output_dtype)


def fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    cutlass_fp8_supported: bool,
    use_per_token_if_dynamic: bool,
    pad_output: bool | None,
    compressed_tensor_quant: bool,
    pre_quant_output_dtype: torch.dtype | None,
) -> Any:
    quantized = input.dtype == FP8
    dtype = (pre_quant_output_dtype or torch.bfloat16) if quantized else input.dtype
    if not _takes_linear(FP8, weight, weight_scale, dtype, bias):
        return NotImplemented
    rows = input.view(-1, input.shape[-1])
    if input_scale is None:
        if quantized or (compressed_tensor_quant and not use_per_token_if_dynamic):
            return NotImplemented
        # Looked up at each call: this is our quantizer or SGLang's, as TILEFIT_ENABLE says.
        codes, scales = fp8_kernel.sglang_per_token_quant_fp8(rows.contiguous())
    elif input_scale.dtype != torch.float32:
        return NotImplemented
    elif quantized:
        codes, scales = rows, input_scale
    elif input_scale.numel() == 1:
        codes, scales = static_quant_fp8(rows.contiguous(), input_scale)
    else:
        return NotImplemented
    return layers.scaled_linear(codes.view(input.shape), scales, weight, weight_scale, dtype, bias)


def int8_linear(self: Any, layer: Any, x: Tensor, bias: Tensor | None) -> Any:
    if not _takes_linear(torch.int8, layer.weight, layer.weight_scale, x.dtype, bias):
        return NotImplemented
    codes, scales = int8_kernel.per_token_quant_int8(x.reshape(-1, x.shape[-1]).contiguous())
    return layers.scaled_linear(codes.view(x.shape), scales, layer.weight, layer.weight_scale, x.dtype, bias)


def _takes_linear(codes: torch.dtype, weight: Tensor, scale: Tensor, dtype: torch.dtype, bias: Tensor | None) -> bool:
    return (
        weight.dtype == codes
        and scale.dtype == torch.float32
        and scale.numel() in (1, weight.shape[1])
        and dtype in HALF
        and (bias is None or bias.dtype == dtype)
        and runs_on(weight.device, codes)
    )


def experts(
    inplace: bool,
    per_tensor: bool,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    use_fp8_w8a8: bool,
    per_channel_quant: bool,
    w1_scale: Tensor,
    w2_scale: Tensor,
    a1_scale: Tensor | None,
    a2_scale: Tensor | None,
    block_shape: list[int] | None,
    routed_scaling_factor: float | None,
    filter_expert: bool,
    gate_up_interleaved: bool,
) -> Any:
    """`gate_up_interleaved` matters only beside `gemm1_alpha`. The ids are local, with -1 for other ranks' experts.

    `per_tensor` takes those layers instead of the others. Their tokens get scales of their own, not the stored ones.
    """
    if not (use_fp8_w8a8 and activation == "silu" and hidden_states.dtype in HALF and runs_on(w1.device, FP8)):
        return NotImplemented
    if not inplace and _needs_symmetric_output():
        return NotImplemented
    count, hidden, intermediate = w2.shape
    if per_tensor:
        scaled_as_ours = block_shape is None and not per_channel_quant and w1_scale.numel() == w2_scale.numel() == count
    elif a1_scale is not None or a2_scale is not None:
        return NotImplemented
    elif block_shape is None:
        scaled_as_ours = per_channel_quant and w1_scale.numel() == count * 2 * intermediate
    else:
        scaled_as_ours = list(block_shape) == [BLOCK, BLOCK] and intermediate % BLOCK == 0
    plain = w1.dtype == w2.dtype == FP8 and w1_scale.dtype == w2_scale.dtype == torch.float32
    if not (scaled_as_ours and plain and w1.shape == (count, 2 * intermediate, hidden)):
        return NotImplemented
    if per_tensor:
        w1_scale, w2_scale = layers.for_each_channel(w1_scale, w1), layers.for_each_channel(w2_scale, w2)
    return kernels.fused_experts(
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        use_fp8_w8a8=True,
        per_channel_quant=block_shape is None,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        block_shape=block_shape,
        routed_scaling_factor=routed_scaling_factor,
        global_num_experts=count * expert_ranks() if filter_expert else count,
        out=hidden_states if inplace else None,
    )


@torch.compiler.assume_constant_result
def _needs_symmetric_output() -> bool:
    """SGLang then allocates the output in NCCL's pool, for the all-reduce that follows."""
    return pynccl_allocator.is_symmetric_memory_enabled()


@torch.compiler.assume_constant_result
def expert_ranks() -> int:
    """Only a hint for speed, which SGLang cannot give outside a server."""
    try:
        return get_parallel().moe_ep_size
    except (AttributeError, RuntimeError, ValueError):
        return 1
