"""Our backend for vLLM's fp8 MoE layers that have one scale for each weight.

`fused_experts` gives each token a scale of its own, whatever the checkpoint has stored. vLLM is told, and warns of it.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym, kFp8StaticTensorSym

from ..layers import for_each_channel
from ..signatures import check_overrides
from .experts import TilefitExperts, offer


class TilefitTensorExperts(TilefitExperts):
    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return activation_key and kFp8DynamicTokenSym

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) == (kFp8StaticTensorSym, kFp8DynamicTokenSym)

    @staticmethod
    def prepare_fp8_weights(
        layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *input_scales: Tensor | None
    ) -> tuple[Tensor, ...]:
        return w13, w2, for_each_channel(w13_scale, w13)[..., None], for_each_channel(w2_scale, w2)[..., None]


def check() -> None:
    check_overrides(TilefitExperts)
    check_overrides(TilefitTensorExperts, optional="prepare_fp8_weights")


def register() -> None:
    offer("tilefit_per_tensor", TilefitTensorExperts)
