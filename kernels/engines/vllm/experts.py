"""Our fp8 MoE backend for vLLM. The router has already folded the routed scaling factor in, or the layer applies it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
)

from tilefit import kernels
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.formats.fp8 import BLOCK

from ..signatures import check_overrides
from .support import Verdict, supports

_SCHEMES = (kFp8Static128BlockSym, kFp8Dynamic128Sym), (kFp8StaticChannelSym, kFp8DynamicTokenSym)
_DEEP_GEMM_SWITCHES = "VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"


def check() -> None:
    check_overrides(TilefitExperts)


def register() -> None:
    offer("tilefit", TilefitExperts)


def offer(name: str, experts: type) -> None:
    others = Fp8MoEKernelOracle.get_oot_backends
    Fp8MoEKernelOracle.get_oot_backends = staticmethod(lambda: {name: experts, **others()})


def _deep_gemm_was_asked_for() -> bool:
    """vLLM takes either switch, when it is set, for a choice of backend, but asks plugins first."""
    return any(map(envs.is_set, _DEEP_GEMM_SWITCHES)) and all(getattr(envs, name) for name in _DEEP_GEMM_SWITCHES)


class TilefitExperts(FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> Verdict:
        if weight_key == kFp8Static128BlockSym and moe_config.moe_backend == "auto" and _deep_gemm_was_asked_for():
            return False, f"DeepGEMM was asked for with {' or '.join(_DEEP_GEMM_SWITCHES)}"
        modifiers = moe_config.swiglu_limit, moe_config.swiglu_alpha, moe_config.swiglu_beta
        if moe_config.has_bias or any(each is not None for each in modifiers):
            return False, "kernel does not support a bias or a modified SiLU"
        if moe_config.in_dtype not in HALF:
            return False, f"kernel does not support {moe_config.in_dtype} activations"
        if weight_key == kFp8Static128BlockSym and moe_config.intermediate_size_per_partition % BLOCK:
            return False, f"kernel does not support an intermediate size that is no multiple of {BLOCK}"
        arguments = moe_config, weight_key, activation_key, activation_format
        return FusedMoEExpertsModular.is_supported_config(cls, *arguments)

    @staticmethod
    def _supports_current_device() -> bool:
        return supports(FP8)[0]

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in _SCHEMES

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation == MoEActivation.SILU

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """We quantize the tokens ourselves, which would double what ranks send each other."""
        exchanges = moe_parallel_config.use_all2all_kernels or moe_parallel_config.use_passthrough_all2all
        return not exchanges and moe_parallel_config.dp_size == 1

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: MoEActivation,
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """What `fused_experts` must know of the layer besides its codes."""
        scales = {"w1_scale": self.w1_scale, "w2_scale": self.w2_scale, "block_shape": self.block_shape}
        return {"use_fp8_w8a8": True, "per_channel_quant": self.block_shape is None, **scales}

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        kernels.fused_experts(
            hidden_states,
            w1,
            w2,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            topk_ids,
            expert_map=expert_map,
            out=output,
            **self.arguments,
        )
