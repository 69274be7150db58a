"""Brings a MoE layer's 4-bit weights, as either engine has loaded them, to what `fused_experts` takes."""

from typing import Any, Literal

import torch
from torch import Tensor

from tilefit.kernels.formats import awq, int4
from tilefit.kernels.grouped.layer_4bit import Weights

from .layers import channels_adjacent, for_each_channel

Packing = Literal["rows", "columns", "awq"]
"""`rows` is `[E, N, K]`, with words along K. `columns` is its transpose, without zeros. AWQ's has words along N."""


def takes_experts(group: int | None, n: int, k: int) -> bool:
    """For FP4, `group` is 32: a run of reordered tokens."""
    return group is not None and group in int4.GROUPS and n % group == k % group == 0


def repacked(packing: Packing, weights: Weights) -> Weights:
    """The result has the strides that warm-up compiles for."""
    codes, scales, zeros, global_scale, bias = weights
    if packing == "awq":
        codes = _from_awq(codes, along_k=True)
        zeros = None if zeros is None else channels_adjacent(_from_awq(zeros, along_k=False))
    elif packing == "columns":
        codes = codes.mT.contiguous().view(torch.uint8)
    else:
        codes = codes.view(torch.uint8)
        zeros = None if zeros is None else channels_adjacent(zeros).mT.view(torch.uint8).mT
    if global_scale is not None:
        global_scale = for_each_channel(global_scale, codes)
    return Weights(codes, channels_adjacent(scales if packing == "rows" else scales.mT), zeros, global_scale, bias)


def _from_awq(words: Tensor, along_k: bool) -> Tensor:
    """`[E, K, N / 8]` to bytes `[E, N, K / 2]` or `[E, N / 2, K]`. Expert by expert: unpacked, it is 8 times larger."""
    experts, k, n = *words.shape[:2], 8 * words.shape[2]
    packed = words.new_empty((experts, n, k // 2) if along_k else (experts, n // 2, k), dtype=torch.uint8)
    for expert, each in enumerate(words):
        codes = awq.unpack_awq(each).T
        packed[expert] = codes[:, ::2] | codes[:, 1::2] << 4 if along_k else codes[::2] | codes[1::2] << 4
    return packed


def weight_arguments(quant: str, up: Weights, down: Weights) -> dict[str, Any]:
    """The keywords of `fused_experts` that go with the codes."""
    arguments: dict[str, Any] = {f"use_{quant}_w4a16": True}
    if quant == "int4":
        arguments["block_shape"] = 0, 2 * up.codes.shape[2] // up.scales.shape[2]
    for number, weights in enumerate((up, down), 1):
        names = f"w{number}_scale", f"w{number}_zp", f"g{number}_alphas", f"w{number}_bias"
        arguments.update(zip(names, weights[1:], strict=True))
    return arguments
