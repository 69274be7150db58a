"""Codes from float weights, by rounding to the nearest with no calibration. The packers share these."""

import torch

from ..core import checks
from ..core.dtypes import FLOATS

_SMALLEST_SCALE = 2.0**-24  # fp16's smallest value, which keeps an all-zero group from dividing by zero.


def checked_weight(weight: torch.Tensor, n_multiple: int, k_multiple: int) -> torch.Tensor:
    n, k = checks.tensor("weight", weight, FLOATS, ("N", "K"))
    if n % n_multiple or k % k_multiple or not k:
        raise ValueError(
            f"weight must be [N, K] with N a multiple of {n_multiple} and K a positive multiple of {k_multiple}, "
            f"got {[n, k]}"
        )
    if not weight.isfinite().all():
        raise ValueError("weight must be finite, got NaN or infinity")
    return weight.detach().float()


def in_groups(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    k = weight.shape[1]
    size = k if group_size == -1 else group_size
    if size < 1 or k % size:
        raise ValueError(f"group_size must divide K = {k}, or be -1 for one group, got {group_size}")
    return weight.unflatten(1, (k // size, size))


def stored_scales(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded up, so that the codes still span the range."""
    stored = scales.clamp(min=_SMALLEST_SCALE).to(dtype)
    stored = torch.where(stored < scales, stored.nextafter(stored.new_tensor(torch.inf)), stored)
    if not stored.isfinite().all():
        raise ValueError(f"weight must have scales that fit {dtype}, but needs {scales.max():.3g}")
    return stored


def extremes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)


def nearest_codes(groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, top: int) -> torch.Tensor:
    return ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top).flatten(1).int()


def quantize_groups(
    groups: torch.Tensor, bits: int, dtype: torch.dtype, least_zero: int = 0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`[N, G, size]` to codes `[N, K]`, scales `[N, G]` and zeros `[N, G]`."""
    top = (1 << bits) - 1
    low, high = extremes(groups)
    scales = stored_scales(torch.maximum((high - low) / top, high / (top - least_zero)), dtype)
    zeros = (-low / scales).round().clamp(least_zero, top)
    return nearest_codes(groups, scales, zeros, top), scales, zeros.int()
