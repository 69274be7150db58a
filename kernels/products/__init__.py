"""Dense matrix products."""

from tilefit.kernels.products.batched import bmm_fp8
from tilefit.kernels.products.blockwise import fp8_blockwise_scaled_mm
from tilefit.kernels.products.broadcast import cutlass_scaled_mm, cutlass_scaled_mm_vacc
from tilefit.kernels.products.scaled import fp8_scaled_mm, int8_scaled_mm
from tilefit.kernels.products.unscaled import dsv3_fused_a_gemm, dsv3_router_gemm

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
