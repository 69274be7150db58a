"""Where SGLang's calls are offered to us, through its hook registry."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import sglang
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import layers, sglang_4bit, sglang_8bit
from .signatures import around

RELEASE = sglang.__version__
TESTED_RELEASE = "0.5.23"
LEFT = (
    "packed UE8M0 and MX scales, act-order weights, and MoE layers that have another runner than triton, "
    "per-tensor scales, a bias or more than plain SiLU"
)

_KERNELS = "sglang.kernels.ops"
_METHODS = "sglang.srt.layers.quantization"
_SCHEMES = f"{_METHODS}.compressed_tensors.schemes"
_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
_PACKED = "sglang.srt.hardware_backend.gpu.quantization"
_AWQ = f"{_PACKED}.awq_kernels.AWQLinearKernel"
_AWQ_MARLIN = f"{_PACKED}.awq_kernels.AWQMarlinLinearKernel"
_GPTQ_MARLIN = f"{_PACKED}.gptq_kernels.GPTQMarlinLinearKernel"

_HOOKS: dict[str, dict[str, Callable[..., Any]]] = {
    "products": {
        f"{_KERNELS}.gemm.fp8_kernel.w8a8_block_fp8_matmul_deepgemm": sglang_8bit.block_product,
        f"{_KERNELS}.gemm.fp8_kernel.w8a8_block_fp8_matmul_triton": sglang_8bit.block_product,
        f"{_METHODS}.fp8_utils.apply_fp8_linear": sglang_8bit.fp8_linear,
        f"{_METHODS}.w8a8_int8.W8A8Int8LinearMethod.apply": sglang_8bit.int8_linear,
        f"{_SCHEMES}.CompressedTensorsW8A8Int8.apply_weights": sglang_8bit.int8_linear,
    },
    "quantization": {
        f"{_KERNELS}.quantization.fp8_kernel.per_token_group_quant_fp8": sglang_8bit.quantize_blocks,
        f"{_KERNELS}.quantization.fp8_kernel.sglang_per_token_group_quant_fp8": sglang_8bit.quantize_blocks,
        f"{_KERNELS}.quantization.fp8_kernel.sglang_per_token_quant_fp8": sglang_8bit.quantize_fp8_rows,
        f"{_KERNELS}.quantization.int8_kernel.per_token_quant_int8": sglang_8bit.quantize_int8_rows,
    },
    "grouped": {
        f"{_MOE}.inplace_fused_experts": partial(sglang_8bit.experts, True),
        f"{_MOE}.outplace_fused_experts": partial(sglang_8bit.experts, False),
    },
    "packed": {
        f"{_AWQ}.process_weights_after_loading": sglang_4bit.repack_awq,
        f"{_AWQ}.apply": sglang_4bit.linear,
        f"{_AWQ_MARLIN}.process_weights_after_loading": sglang_4bit.repack_awq,
        f"{_AWQ_MARLIN}.apply": sglang_4bit.linear,
        f"{_GPTQ_MARLIN}.process_weights_after_loading": sglang_4bit.repack_gptq,
        f"{_GPTQ_MARLIN}.apply": sglang_4bit.linear,
        f"{_SCHEMES}.CompressedTensorsWNA16.process_weights_after_loading": sglang_4bit.repack_compressed,
        f"{_SCHEMES}.CompressedTensorsWNA16.apply_weights": sglang_4bit.linear,
    },
}


def _hooks(family: str) -> dict[str, Callable[..., Any]]:
    return {target: around(pkgutil.resolve_name(target), ours) for target, ours in _HOOKS[family].items()}


def check(family: str) -> None:
    _hooks(family)


def install(families: tuple[str, ...]) -> tuple[str, ...]:
    layers.require_nvidia()
    hooks = {target: hook for family in families for target, hook in _hooks(family).items()}
    # The launcher turns --enable-deterministic-inference into this variable before it starts the ranks.
    if envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get():
        layers.become_batch_invariant()
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    return families
