"""int4 weights as vLLM's and SGLang's Triton MoE kernels hold them: two codes a byte along K, the even one low.

The bytes of compressed-tensors' int32 `weight_packed` are the same.
"""

import torch

GROUPS = (32, 64, 128)
DEFAULT_ZERO = 8


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """uint8 `[rows, columns / 2]` to `[rows, columns]`."""
    return torch.stack([packed & 15, packed >> 4], 2).flatten(1)


def dequantized(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
    """`[N, K]` in the dtype of `scales [N, G]`, from `codes [N, K / 2]` and any `zeros [N / 2, G]`."""
    groups = unpack_nibbles(codes).float().unflatten(1, (scales.shape[1], -1))
    groups -= DEFAULT_ZERO if zeros is None else unpack_nibbles(zeros.T).T[..., None]
    return (groups * scales[..., None]).flatten(1).to(scales.dtype)
