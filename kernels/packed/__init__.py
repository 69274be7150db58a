"""Weights packed to 8 bits or fewer: AWQ, GPTQ and QServe."""

from ..formats.awq import awq_pack, awq_repack
from ..formats.gptq import gptq_pack
from ..formats.qserve import qserve_pack_per_chn, qserve_pack_per_group
from .awq import awq_dequantize
from .gptq import awq_gemm, gptq_gemm
from .qserve import qserve_w4a8_per_chn_gemm, qserve_w4a8_per_group_gemm
from .shuffle import gptq_shuffle

__all__ = [
    "awq_dequantize",
    "awq_gemm",
    "awq_pack",
    "awq_repack",
    "gptq_gemm",
    "gptq_pack",
    "gptq_shuffle",
    "qserve_pack_per_chn",
    "qserve_pack_per_group",
    "qserve_w4a8_per_chn_gemm",
    "qserve_w4a8_per_group_gemm",
]
