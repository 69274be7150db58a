"""MXFP4 and NVFP4 as checkpoints hold them: two e2m1 codes a byte along K, the even one low, and a scale a group.

MXFP4's scales are UE8M0 bytes. NVFP4's are e4m3, and an fp32 global scale multiplies them all.
"""

import math

import torch

from ..core.draw import Draw
from ..core.dtypes import FP8
from .int4 import unpack_nibbles
from .ue8m0 import power_of_two_reference

GROUP = {"mxfp4": 32, "nvfp4": 16}
SCALE_DTYPE = {"mxfp4": torch.uint8, "nvfp4": FP8}

_CODES_RMS = 2.9


def dequantized(codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None = None) -> torch.Tensor:
    """fp32 `[N, K]` from `codes [N, K / 2]`, the `scales [N, G]` of either format, and any `global_scale [N]`."""
    nibbles = unpack_nibbles(codes)
    exponent, mantissa = nibbles >> 1 & 3, nibbles & 1
    sizes = torch.where(exponent == 0, mantissa, (2 + mantissa) << exponent >> 1) / 2
    values = torch.where(nibbles < 8, sizes, -sizes)
    factors = scales.float() if scales.dtype == FP8 else power_of_two_reference(scales)
    weights = values * factors.repeat_interleave(GROUP["nvfp4" if scales.dtype == FP8 else "mxfp4"], 1)
    return weights if global_scale is None else weights * global_scale[:, None]


def draw_scales(draw: Draw, shape: tuple[int, ...], quant: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The group and global scales of weights `[..., N, K]`, under which random codes keep a token's size.

    The group scales have adjacent channels, as the plugins lay them out.
    """
    *channels, k = shape
    unit, groups = max(k, 1) ** -0.5 / _CODES_RMS, (*channels[:-1], k // GROUP[quant], channels[-1])
    if quant == "mxfp4":
        exponent = 127 + round(math.log2(unit))
        return draw.integers(groups, torch.uint8, exponent - 1, exponent + 2).mT, None
    return draw.uniform(groups, FP8, 64, 448).mT, draw.uniform(channels, torch.float32, unit / 512, unit / 192)
