"""Triton operators for quantized LLM inference, each of which looks its tuned config up at launch."""

from .core.choice import override
from .core.operator import reload
from .custom import register
from .formats.awq import awq_pack, awq_repack
from .formats.gptq import gptq_pack
from .formats.qserve import qserve_pack_per_chn, qserve_pack_per_group
from .grouped.blockwise import grouped_fp8_blockwise_mm
from .grouped.inductor import inductor_options
from .grouped.moe import fused_experts
from .grouped.npu_form import npu_grouped_matmul
from .grouped.topk import topk_softmax
from .grouped.torch_form import grouped_mm
from .mlp import gated_4bit, gated_8bit  # noqa: F401  They declare kernels that only the plugins launch.
from .movement.kv_cache import concat_and_cache_kv
from .movement.mla_cache import concat_and_cache_mla
from .movement.rope import qk_norm_rope, rope_and_cache_kv
from .movement.shuffle import shuffle_rows
from .movement.silu import silu_and_mul
from .packed.awq import awq_dequantize
from .packed.fp4 import fp4_w4a16_gemm
from .packed.gptq import awq_gemm, gptq_gemm
from .packed.qserve import qserve_w4a8_per_chn_gemm, qserve_w4a8_per_group_gemm
from .packed.shuffle import gptq_shuffle
from .products.batched import bmm_fp8
from .products.blockwise import fp8_blockwise_scaled_mm
from .products.broadcast import cutlass_scaled_mm, cutlass_scaled_mm_vacc
from .products.scaled import fp8_scaled_mm, int8_scaled_mm
from .products.unscaled import dsv3_fused_a_gemm, dsv3_router_gemm, linear
from .quantization.groups import (
    per_token_quant_fp8_ue8m0,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    sgl_per_token_group_quant_int8,
)
from .quantization.norm import add_rms_norm, add_rms_norm_quant
from .quantization.per_token import sgl_per_token_quant_fp8
from .quantization.scatter import per_token_quant_fp8_ue8m0_scatter
from .quantization.swiglu import swiglu_quant
from .traffic import record

__all__ = [
    "add_rms_norm",
    "add_rms_norm_quant",
    "awq_dequantize",
    "awq_gemm",
    "awq_pack",
    "awq_repack",
    "bmm_fp8",
    "concat_and_cache_kv",
    "concat_and_cache_mla",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_vacc",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp4_w4a16_gemm",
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
    "linear",
    "npu_grouped_matmul",
    "override",
    "per_token_quant_fp8_ue8m0",
    "per_token_quant_fp8_ue8m0_scatter",
    "qk_norm_rope",
    "qserve_pack_per_chn",
    "qserve_pack_per_group",
    "qserve_w4a8_per_chn_gemm",
    "qserve_w4a8_per_group_gemm",
    "record",
    "register",
    "reload",
    "rope_and_cache_kv",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "shuffle_rows",
    "silu_and_mul",
    "swiglu_quant",
    "topk_softmax",
]
