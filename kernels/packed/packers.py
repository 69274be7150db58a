"""Packed weights from float ones, by rounding to the nearest code with no calibration. These run once, in PyTorch."""

import torch

from ..core import checks
from ..core.dtypes import FLOATS, HALF
from . import formats

_SMALLEST_SCALE = 2.0**-24  # fp16's smallest value, which keeps an all-zero group from dividing by zero.
_PROTECTED_RANGE = 119  # QServe's first level stops here, so that the second level's rounding cannot leave int8.


def _checked(weight: torch.Tensor, n_multiple: int, k_multiple: int) -> torch.Tensor:
    n, k = checks.tensor("weight", weight, FLOATS, ("N", "K"))
    if n % n_multiple or k % k_multiple or not k:
        raise ValueError(
            f"weight must be [N, K] with N a multiple of {n_multiple} and K a positive multiple of {k_multiple}, "
            f"got {[n, k]}"
        )
    if not weight.isfinite().all():
        raise ValueError("weight must be finite, got NaN or infinity")
    return weight.detach().float()


def _grouped(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    k = weight.shape[1]
    size = k if group_size == -1 else group_size
    if size < 1 or k % size:
        raise ValueError(f"group_size must divide K = {k}, or be -1 for one group, got {group_size}")
    return weight.unflatten(1, (k // size, size))


def _stored_scales(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded up, so that the codes still span the range."""
    stored = scales.clamp(min=_SMALLEST_SCALE).to(dtype)
    stored = torch.where(stored < scales, stored.nextafter(stored.new_tensor(torch.inf)), stored)
    if not stored.isfinite().all():
        raise ValueError(f"weight must have scales that fit {dtype}, but needs {scales.max():.3g}")
    return stored


def _extremes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)


def _codes(groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, top: int) -> torch.Tensor:
    return ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top).flatten(1).int()


def _quantize(
    groups: torch.Tensor, bits: int, dtype: torch.dtype, least_zero: int = 0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`[N, G, size]` to codes `[N, K]`, scales `[N, G]` and zeros `[N, G]`."""
    top = (1 << bits) - 1
    low, high = _extremes(groups)
    scales = _stored_scales(torch.maximum((high - low) / top, high / (top - least_zero)), dtype)
    zeros = (-low / scales).round().clamp(least_zero, top)
    return _codes(groups, scales, zeros, top), scales, zeros.int()


def awq_pack(
    weight: torch.Tensor, group_size: int = 128, dtype: torch.dtype = torch.float16
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to AWQ's `(qweight, scales, qzeros)`, the arguments of `awq_dequantize`.

    `group_size` divides `K`, or is -1 for one group. `dtype`, fp16 or bf16, is that of the scales.
    """
    checks.one_of("dtype", dtype, HALF)
    codes, scales, zeros = _quantize(_grouped(_checked(weight, 8, 1), group_size), 4, dtype)
    return formats.pack_awq(codes.T).contiguous(), scales.T.contiguous(), formats.pack_awq(zeros.T).contiguous()


def awq_repack(qweight: torch.Tensor) -> torch.Tensor:
    """Turns AWQ's int32 `qweight [K, N/8]` into the int32 `[K/8, N]` that `awq_gemm` takes. Call it once, at load time.

    The result has GPTQ's shuffled 4-bit layout. `K` is a multiple of 32. The scales and zeros need no repacking.
    """
    k, _ = checks.tensor("qweight", qweight, torch.int32, ("K", "N/8"))
    if k % 32:
        raise ValueError(f"qweight must have a multiple of 32 rows, got {k}")
    return formats.pack_rows(formats.unpack_awq(qweight), 4, shuffled=True)


def gptq_pack(
    weight: torch.Tensor, bit: int = 4, group_size: int = 128, g_idx: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to GPTQ's unshuffled `(qweight, qzeros, scales)`, as `gptq_gemm` takes them.

    `group_size` divides `K`, or is -1 for one group. For act-order, `g_idx [K]` gives the group of each input, and puts
    `group_size` inputs in every group.
    """
    checks.one_of("bit", bit, formats.WIDTHS)
    weight = _checked(weight, 32 if bit == 3 else 32 // bit, 32)
    k = weight.shape[1]
    order = in_order = torch.arange(k, device=weight.device)
    size = _grouped(weight, group_size).shape[2]
    if g_idx is not None:
        checks.tensor("g_idx", g_idx, (torch.int32, torch.int64), (k,))
        groups, order = g_idx.to(weight.device).sort(stable=True)
        if (groups != in_order // size).any():
            raise ValueError(f"g_idx must hold each group from 0 to {k // size - 1} exactly {size} times")
    # The format stores the zero less one, so it has no zero of 0.
    codes, scales, zeros = _quantize(_grouped(weight[:, order], size), bit, torch.float16, least_zero=1)
    qweight = formats.pack_rows(codes.T[order.argsort()], bit)
    return qweight, formats.pack_columns(zeros.T - 1, bit), scales.T.contiguous()


def qserve_pack_per_chn(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to the `(kernel, wscales, w_szs)` of `qserve_w4a8_per_chn_gemm`."""
    weight = _checked(weight, formats.QSERVE_TILE, formats.QSERVE_TILE)
    codes, scales, zeros = _quantize(weight[:, None], 4, torch.float16)
    return formats.pack_qserve(codes), scales[:, 0], (zeros * scales)[:, 0]


def qserve_pack_per_group(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to the `(kernel, zeros, scales_i8, wscales)` of `qserve_w4a8_per_group_gemm`.

    Each channel goes to int8 first, and then each group of 128 of those values to 4 bits.
    """
    weight = _checked(weight, formats.QSERVE_TILE, formats.QSERVE_GROUP)
    wscales = _stored_scales(weight.abs().amax(1) / _PROTECTED_RANGE, torch.float16)
    groups = _grouped((weight / wscales[:, None]).round(), formats.QSERVE_GROUP)
    low, high = _extremes(groups)
    scales = ((high - low) / 15).ceil().clamp(min=1)
    zeros = (-low / scales).round()
    offsets, steps = (formats.transpose_runs(each.T.to(torch.int8), 4) for each in ((-zeros * scales).int(), scales))
    return formats.pack_qserve(_codes(groups, scales, zeros, 15)), offsets.contiguous(), steps.contiguous(), wscales
