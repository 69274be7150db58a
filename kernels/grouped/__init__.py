"""Products over groups whose sizes are on the device, and the MoE layer that is built from them."""

from tilefit.kernels.grouped.blockwise import grouped_fp8_blockwise_mm
from tilefit.kernels.grouped.inductor import inductor_options
from tilefit.kernels.grouped.moe import fused_experts
from tilefit.kernels.grouped.npu_form import npu_grouped_matmul
from tilefit.kernels.grouped.torch_form import grouped_mm

__all__ = ["fused_experts", "grouped_fp8_blockwise_mm", "grouped_mm", "inductor_options", "npu_grouped_matmul"]
