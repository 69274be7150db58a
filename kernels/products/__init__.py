"""Dense matrix products."""

from .batched import bmm_fp8
from .blockwise import fp8_blockwise_scaled_mm
from .broadcast import cutlass_scaled_mm, cutlass_scaled_mm_vacc
from .scaled import fp8_scaled_mm, int8_scaled_mm
from .unscaled import dsv3_fused_a_gemm, dsv3_router_gemm

__all__ = [
    "bmm_fp8",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_vacc",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "int8_scaled_mm",
]
