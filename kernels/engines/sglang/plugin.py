"""Where SGLang's calls are offered to us, through its hook registry."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import sglang
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .. import layers
from ..signatures import around
from . import eight_bit, four_bit, marlin, unquantized

RELEASE = sglang.__version__
TESTED_RELEASE = "0.5.23"
LEFT = (
    "packed UE8M0 scales, MXFP8, act-order weights, 4-bit MoE layers that have another runner than marlin, and fp8 "
    "ones that have another than triton, a bias or more than plain SiLU"
)

_KERNELS = "sglang.kernels.ops"
_METHODS = "sglang.srt.layers.quantization"
_SCHEMES = f"{_METHODS}.compressed_tensors.schemes"
_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
_MARLIN_FP4 = f"{_METHODS}.marlin_utils_fp4"
_PACKED = "sglang.srt.hardware_backend.gpu.quantization"
_AWQ = f"{_PACKED}.awq_kernels.AWQLinearKernel"
_AWQ_MARLIN = f"{_PACKED}.awq_kernels.AWQMarlinLinearKernel"
_GPTQ_MARLIN = f"{_PACKED}.gptq_kernels.GPTQMarlinLinearKernel"

_HOOKS: dict[str, dict[str, Any]] = {
    "products": {
        f"{_KERNELS}.gemm.fp8_kernel.w8a8_block_fp8_matmul_deepgemm": eight_bit.block_product,
        f"{_KERNELS}.gemm.fp8_kernel.w8a8_block_fp8_matmul_triton": eight_bit.block_product,
        f"{_METHODS}.fp8_utils.apply_fp8_linear": eight_bit.fp8_linear,
        f"{_METHODS}.w8a8_int8.W8A8Int8LinearMethod.apply": eight_bit.int8_linear,
        f"{_SCHEMES}.CompressedTensorsW8A8Int8.apply_weights": eight_bit.int8_linear,
    },
    "quantization": {
        f"{_KERNELS}.quantization.fp8_kernel.per_token_group_quant_fp8": eight_bit.quantize_blocks,
        f"{_KERNELS}.quantization.fp8_kernel.sglang_per_token_group_quant_fp8": eight_bit.quantize_blocks,
        f"{_KERNELS}.quantization.fp8_kernel.sglang_per_token_quant_fp8": eight_bit.quantize_fp8_rows,
        f"{_KERNELS}.quantization.int8_kernel.per_token_quant_int8": eight_bit.quantize_int8_rows,
    },
    "grouped": {
        f"{_MOE}.inplace_fused_experts": partial(eight_bit.experts, True, False),
        f"{_MOE}.outplace_fused_experts": partial(eight_bit.experts, False, False),
    },
    "packed": {
        f"{_AWQ}.process_weights_after_loading": four_bit.repack_awq,
        f"{_AWQ}.apply": four_bit.linear,
        f"{_AWQ_MARLIN}.process_weights_after_loading": four_bit.repack_awq,
        f"{_AWQ_MARLIN}.apply": four_bit.linear,
        f"{_GPTQ_MARLIN}.process_weights_after_loading": four_bit.repack_gptq,
        f"{_GPTQ_MARLIN}.apply": four_bit.linear,
        f"{_SCHEMES}.CompressedTensorsWNA16.process_weights_after_loading": four_bit.repack_compressed,
        f"{_SCHEMES}.CompressedTensorsWNA16.apply_weights": four_bit.linear,
    },
    "fp4": {
        f"{_MARLIN_FP4}.prepare_nvfp4_layer_for_marlin": marlin.prepare_linear,
        f"{_MARLIN_FP4}.apply_fp4_marlin_linear": marlin.linear,
    },
    "packed_experts": {
        f"{_PACKED}.awq_kernels.AWQMoEKernel.process_weights_after_loading": marlin.repack_awq,
        f"{_PACKED}.gptq_kernels.GPTQMarlinMoEKernel.process_weights_after_loading": marlin.repack_gptq,
        f"{_SCHEMES}.CompressedTensorsWNA16MoE.process_weights_after_loading": marlin.repack_compressed,
        f"{_MARLIN_FP4}.prepare_moe_nvfp4_layer_for_marlin": marlin.prepare_nvfp4_experts,
        f"{_MARLIN_FP4}.prepare_moe_mxfp4_layer_for_marlin": marlin.prepare_mxfp4_experts,
        "sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe.fused_marlin_moe": marlin.experts,
    },
    "tensor_experts": {
        f"{_MOE}.inplace_fused_experts": partial(eight_bit.experts, True, True),
        f"{_MOE}.outplace_fused_experts": partial(eight_bit.experts, False, True),
    },
    "linear": {f"{_METHODS}.unquant.UnquantizedLinearMethod.apply": unquantized.linear},
}


def _hooks(family: str) -> dict[str, Callable[..., Any]]:
    return {target: around(pkgutil.resolve_name(target), ours) for target, ours in _HOOKS.get(family, {}).items()}


def _in_turn(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    """SGLang warns of a target that has two hooks."""
    return lambda original, /, *args, **kwargs: first(partial(second, original), *args, **kwargs)


def check(family: str) -> None:
    _hooks(family)
    if family == "packed_experts":
        for name in "get_lora", "get_exec":
            pkgutil.resolve_name(f"sglang.srt.runtime_context.{name}")
    if family == "linear":
        pkgutil.resolve_name(f"{_METHODS}.unquant.Bf16GemmBackend.is_auto")
        pkgutil.resolve_name(f"{_METHODS}.unquant.get_bf16_gemm_backend")


def install(families: tuple[str, ...]) -> tuple[str, ...]:
    layers.require_nvidia()
    hooks: dict[str, Callable[..., Any]] = {}
    for family in families:
        for target, hook in _hooks(family).items():
            hooks[target] = _in_turn(hooks[target], hook) if target in hooks else hook
    # The launcher turns --enable-deterministic-inference into this variable before it starts the ranks.
    if envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get():
        layers.become_batch_invariant()
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    return tuple(family for family in families if family in _HOOKS)
