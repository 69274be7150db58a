"""QServe's layout in plain PyTorch: 4-bit codes in 512-byte tiles of 32 channels by 32 inputs."""

import torch

from .rounding import checked_weight, extremes, in_groups, nearest_codes, quantize_groups, stored_scales

QSERVE_TILE = 32
QSERVE_GROUP = 128

_PROTECTED_RANGE = 119  # QServe's first level stops here, so that the second level's rounding cannot leave int8.


def unpack_qserve(kernel: torch.Tensor) -> torch.Tensor:
    """QServe's `[N, K/2]` to codes `[N, K]`."""
    n, k = kernel.shape[0], kernel.shape[1] * 2
    # The axes are n // 32, k // 32, n % 8, k % 16 // 4, k % 32 // 16, n % 16 // 8 and k % 4.
    tiles = kernel.reshape(n // QSERVE_TILE, k // QSERVE_TILE, 8, 4, 2, 2, 4)
    return (torch.stack([tiles, tiles >> 4]) & 15).permute(1, 0, 6, 3, 2, 5, 4, 7).reshape(n, k).int()


def pack_qserve(codes: torch.Tensor) -> torch.Tensor:
    n, k = codes.shape
    low, high = codes.reshape(n // QSERVE_TILE, 2, 2, 8, k // QSERVE_TILE, 2, 4, 4).permute(1, 0, 4, 3, 6, 5, 2, 7)
    return (low | high << 4).to(torch.int8).reshape(n, k // 2)


def transpose_runs(columns: torch.Tensor, height: int) -> torch.Tensor:
    """Transposes each run of 32 columns as a matrix of `height` rows: 4 gives QServe's order, and 8 undoes it."""
    rows, n = columns.shape
    return columns.reshape(rows, n // QSERVE_TILE, height, QSERVE_TILE // height).mT.reshape(rows, n)


def qserve_pack_per_chn(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to the `(kernel, wscales, w_szs)` of `qserve_w4a8_per_chn_gemm`."""
    weight = checked_weight(weight, QSERVE_TILE, QSERVE_TILE)
    codes, scales, zeros = quantize_groups(weight[:, None], 4, torch.float16)
    return pack_qserve(codes), scales[:, 0], (zeros * scales)[:, 0]


def qserve_pack_per_group(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to the `(kernel, zeros, scales_i8, wscales)` of `qserve_w4a8_per_group_gemm`.

    Each channel goes to int8 first, and then each group of 128 of those values to 4 bits.
    """
    weight = checked_weight(weight, QSERVE_TILE, QSERVE_GROUP)
    wscales = stored_scales(weight.abs().amax(1) / _PROTECTED_RANGE, torch.float16)
    groups = in_groups((weight / wscales[:, None]).round(), QSERVE_GROUP)
    low, high = extremes(groups)
    scales = ((high - low) / 15).ceil().clamp(min=1)
    zeros = (-low / scales).round()
    offsets, steps = (transpose_runs(each.T.to(torch.int8), 4) for each in ((-zeros * scales).int(), scales))
    return pack_qserve(nearest_codes(groups, scales, zeros, 15)), offsets.contiguous(), steps.contiguous(), wscales
