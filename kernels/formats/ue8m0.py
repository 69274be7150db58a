"""Scales that are powers of two, stored as exponent bytes, four to an int32 word."""

import torch
import triton
import triton.language as tl

from ..core.matrix import Matrix


@triton.jit
def ue8m0(ratio: tl.tensor) -> tl.tensor:
    """`ceil(log2(ratio)) + 127`: any mantissa bit carries into the exponent."""
    return (ratio.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """`2^(exponent − 127)`, which is subnormal for 0."""
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def exponent_pointers(words: Matrix, slab: tl.tensor, rows: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Where the bytes of `groups` lie among packed int32 words. `slab` and `rows` have 64 bits."""
    offsets = slab * words.stride_slab + rows * words.stride_row + (groups >> 2).to(tl.int64) * words.stride_column
    return words.ptr.to(tl.pointer_type(tl.uint8)) + (offsets * 4 + (groups & 3))


@triton.jit
def scale_column(scales_ptr: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Where in a row the scale of one block of K is."""
    return block // 4 if scales_ptr.dtype.element_ty == tl.int32 else block


@triton.jit
def unpack_scales(stored: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The scales of one block of K, from fp32 or from UE8M0 bytes packed four to an int32."""
    if stored.dtype == tl.int32:
        scales = (((stored >> (block % 4 * 8)) & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:
        scales = stored
    return scales


def ue8m0_reference(ratio: torch.Tensor) -> torch.Tensor:
    word = ratio.view(torch.int32)
    return (word >> 23) + ((word & 0x7FFFFF) != 0)


def power_of_two_reference(exponent: torch.Tensor) -> torch.Tensor:
    return ((exponent.long() - 127 + 1023) << 52).view(torch.float64).float()


def pack_exponents(exponents: torch.Tensor) -> torch.Tensor:
    """`[..., G]` exponents as `[..., ceil(G / 4)]` int32 words, whose spare bytes are 0."""
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    quads = padded.to(torch.uint8).unflatten(-1, (padded.shape[-1] // 4, 4))
    return quads.contiguous().view(torch.int32).squeeze(-1)
