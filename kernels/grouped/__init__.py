"""Products over groups whose sizes are on the device, and the MoE layer that is built from them."""

from .blockwise import grouped_fp8_blockwise_mm
from .inductor import inductor_options
from .moe import fused_experts
from .npu_form import npu_grouped_matmul
from .torch_form import grouped_mm

__all__ = ["fused_experts", "grouped_fp8_blockwise_mm", "grouped_mm", "inductor_options", "npu_grouped_matmul"]
