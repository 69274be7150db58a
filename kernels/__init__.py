"""Triton operators for quantized LLM inference, each of which looks its tuned config up at launch."""

from .core.choice import override
from .core.operator import reload
from .custom import register
from .grouped import fused_experts, grouped_fp8_blockwise_mm, grouped_mm, inductor_options, npu_grouped_matmul
from .movement import concat_and_cache_mla, shuffle_rows
from .packed import (
    awq_dequantize,
    awq_gemm,
    awq_pack,
    awq_repack,
    gptq_gemm,
    gptq_pack,
    gptq_shuffle,
    qserve_pack_per_chn,
    qserve_pack_per_group,
    qserve_w4a8_per_chn_gemm,
    qserve_w4a8_per_group_gemm,
)
from .products import (
    bmm_fp8,
    cutlass_scaled_mm,
    cutlass_scaled_mm_vacc,
    dsv3_fused_a_gemm,
    dsv3_router_gemm,
    fp8_blockwise_scaled_mm,
    fp8_scaled_mm,
    int8_scaled_mm,
)
from .quantization import (
    per_token_quant_fp8_ue8m0,
    per_token_quant_fp8_ue8m0_scatter,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    sgl_per_token_group_quant_int8,
    sgl_per_token_quant_fp8,
    swiglu_quant,
)
from .traffic import record

__all__ = [
    "awq_dequantize",
    "awq_gemm",
    "awq_pack",
    "awq_repack",
    "bmm_fp8",
    "concat_and_cache_mla",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_vacc",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "fused_experts",
    "gptq_gemm",
    "gptq_pack",
    "gptq_shuffle",
    "grouped_fp8_blockwise_mm",
    "grouped_mm",
    "inductor_options",
    "int8_scaled_mm",
    "npu_grouped_matmul",
    "override",
    "per_token_quant_fp8_ue8m0",
    "per_token_quant_fp8_ue8m0_scatter",
    "qserve_pack_per_chn",
    "qserve_pack_per_group",
    "qserve_w4a8_per_chn_gemm",
    "qserve_w4a8_per_group_gemm",
    "record",
    "register",
    "reload",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "shuffle_rows",
    "swiglu_quant",
]
