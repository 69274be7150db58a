"""AWQ's layout in plain PyTorch: an int32 word holds the 4-bit codes of eight channels, the even ones first."""

import torch

from ..core import checks
from ..core.dtypes import HALF
from .gptq import pack_rows
from .rounding import checked_weight, in_groups, quantize_groups


def _awq_shifts(like: torch.Tensor) -> torch.Tensor:
    column = torch.arange(8, dtype=torch.int32, device=like.device)
    return column // 2 * 4 + column % 2 * 16


def unpack_awq(words: torch.Tensor) -> torch.Tensor:
    """`[rows, N/8]` to codes `[rows, N]`."""
    return (words[..., None] >> _awq_shifts(words) & 15).flatten(1)


def pack_awq(codes: torch.Tensor) -> torch.Tensor:
    return (codes.unflatten(1, (codes.shape[1] // 8, 8)) << _awq_shifts(codes)).sum(2, dtype=torch.int32)


def awq_pack(
    weight: torch.Tensor, group_size: int = 128, dtype: torch.dtype = torch.float16
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to AWQ's `(qweight, scales, qzeros)`, the arguments of `awq_dequantize`.

    `group_size` divides `K`, or is -1 for one group. `dtype`, fp16 or bf16, is that of the scales.
    """
    checks.one_of("dtype", dtype, HALF)
    codes, scales, zeros = quantize_groups(in_groups(checked_weight(weight, 8, 1), group_size), 4, dtype)
    return pack_awq(codes.T).contiguous(), scales.T.contiguous(), pack_awq(zeros.T).contiguous()


def awq_repack(qweight: torch.Tensor) -> torch.Tensor:
    """Turns AWQ's int32 `qweight [K, N/8]` into the int32 `[K/8, N]` that `awq_gemm` takes. Call it once, at load time.

    The result has GPTQ's shuffled 4-bit layout. `K` is a multiple of 32. The scales and zeros need no repacking.
    """
    k, _ = checks.tensor("qweight", qweight, torch.int32, ("K", "N/8"))
    if k % 32:
        raise ValueError(f"qweight must have a multiple of 32 rows, got {k}")
    return pack_rows(unpack_awq(qweight), 4, shuffled=True)
