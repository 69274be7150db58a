"""Activation quantization."""

from .groups import (
    per_token_quant_fp8_ue8m0,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    sgl_per_token_group_quant_int8,
)
from .per_token import sgl_per_token_quant_fp8
from .scatter import per_token_quant_fp8_ue8m0_scatter
from .swiglu import swiglu_quant

__all__ = [
    "per_token_quant_fp8_ue8m0",
    "per_token_quant_fp8_ue8m0_scatter",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "swiglu_quant",
]
