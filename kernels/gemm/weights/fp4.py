"""Unpacking MXFP4 and NVFP4 weights in Triton.

e2m1's three low bits, set where a half value's exponent meets its mantissa, give the code's value times a power of
two, its subnormal included: 2^-14 in fp16 and 2^-126 in bf16. The multiplication by the scale takes that out again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix
from ...core.numerics import INTERPRETED, cast, widen
from ...formats.ue8m0 import power_of_two
from ..product import Product
from ..tile import Tile
from .nibbles import SPAN, as_items, as_operand, read_spans, read_words, tile_channels

# e4m3 scales are small enough to carry all but this much of the power of two, which the sums then make up.
_NVFP4_SHORTFALL = tl.constexpr(128.0)


@triton.constexpr_function
def _move(bf16: bool, lowest: int) -> tuple[int, int, int, int]:
    """The constants of `(word & a) · b + c & d`, which makes halves of the codes at bits `lowest` and `lowest + 16`.

    `c` has ones from where a code's sign lands up to the half's own, and so carries it there. `b` also makes a copy
    that `d` drops: given a power of two, ptxas would put this step too on the logic unit, the busiest one.
    """
    place = 6 if bf16 else 9
    factor = (1 << place | 1 << 16) >> lowest
    return 0xF000F << lowest, factor, (0x8000 - (8 << place)) * 0x10001, (0x8000 | 7 << place) * 0x10001


@triton.constexpr_function
def _pair_assembly(bf16: bool, lowest: int, undo_bias: bool) -> str:
    move = "and.b32 t, $2, {}; mad.lo.u32 t, t, {}, {}; and.b32 t, t, {};".format(*_move(bf16, lowest))
    # Before Hopper bf16 has nothing but fma.
    times = "mov.b32 z, 0x80008000; fma.rn.bf16x2 t, t, c, z;" if bf16 else "mul.rn.f16x2 t, t, c;"
    unbias = f"mov.b32 c, {0x7E807E80 if bf16 else 0x74007400}; {times}" if undo_bias else ""
    return f"{{ .reg .b32 t, c, z; {move} {unbias} mov.b32 c, {{$3, $3}}; {times} mov.b32 {{$0, $1}}, t; }}"


@triton.jit
def _multiply_half(bits: tl.tensor, scales: tl.tensor, UNDO_BIAS: tl.constexpr) -> tl.tensor:
    values = widen(bits.to(tl.int16).to(scales.dtype, bitcast=True))
    if UNDO_BIAS:
        values *= 2.0**126 if scales.dtype == tl.bfloat16 else 2.0**14
    return cast(values * widen(scales), scales.dtype)


@triton.jit
def _scaled_pair(words: tl.tensor, scales: tl.tensor, LOWEST: tl.constexpr, UNDO_BIAS: tl.constexpr) -> tl.tensor:
    """The codes at bits `LOWEST` and `LOWEST + 16`, scaled, along a new last axis."""
    BF16: tl.constexpr = scales.dtype == tl.bfloat16
    if INTERPRETED:
        codes, factor, carries, kept = _move(BF16, LOWEST)
        bits = (words.to(tl.uint32) & codes) * factor + carries & kept
        low, high = _multiply_half(bits, scales, UNDO_BIAS), _multiply_half(bits >> 16, scales, UNDO_BIAS)
    else:
        ASSEMBLY: tl.constexpr = _pair_assembly(BF16, LOWEST, UNDO_BIAS)
        low, high = tl.inline_asm_elementwise(
            ASSEMBLY, "=h,=h,r,h", [words, scales], (scales.dtype, scales.dtype), True, 1
        )
    return tl.join(low, high)


@triton.jit
def _e4m3_scales(items: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Both bytes of each item along a new last axis, times all of the codes' power of two but `_NVFP4_SHORTFALL`."""
    # A sign-extended byte, less its spare copy of the sign, is the fp16 of its value / 256. sm_80 cannot convert fp8.
    halves = (tl.join(items << 24, items << 16) >> 17 & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)
    return cast(halves.to(tl.float32) * (2.0**127 if tl.bfloat16 == DTYPE else 2.0**15), DTYPE)


@triton.jit
def _read(product: Product, tile: Tile, channels: tl.tensor, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    MX: tl.constexpr = product.weights.MX
    GROUPS: tl.constexpr = product.BLOCK_K // (32 if MX else 16)
    items = read_spans(product, tile, product.weights.scales, channels, k0, SPAN, 8 if MX else 16)
    if MX:
        scales = cast(power_of_two(items & 255), product.weights.DTYPE)
    else:
        scales = _e4m3_scales(items, product.weights.DTYPE)
    scales = scales.reshape(product.BLOCK_N, GROUPS, 1)
    words = read_words(product, tile, channels, k0).reshape(product.BLOCK_N, GROUPS, 4 if MX else 2)
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        # UE8M0 takes up all of bf16's range, which leaves a scale no room for the codes' power of two.
        pairs += (_scaled_pair(words >> i // 2 * 8, scales, i % 2 * 4, MX),)
    return as_operand(product, pairs)


@triton.jit
def _arrange(product: Product, acc: tl.tensor) -> tl.tensor:
    return acc.T if product.weights.MX else widen(acc.T) * _NVFP4_SHORTFALL


class Fp4(NamedTuple):
    """The format for the portable pipeline, in steps of whole runs. NVFP4's global scale is left to the epilogue."""

    codes: Matrix
    scales: Matrix
    K: Any
    """Of the weights, which may be less than that of reordered tokens."""
    MX: Constant
    DTYPE: Constant
    REORDERED: Constant
    """Whether a step comes in the order of `reorder.py`. A dot is slow on any other."""
    UNPACKS: Constant = True
    prepare: Constant = tile_channels
    read: Constant = _read
    arrange: Constant = _arrange

    @classmethod
    def of(cls, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, reordered: bool = True) -> "Fp4":
        half = tl.bfloat16 if dtype == torch.bfloat16 else tl.float16
        return cls(as_items(codes), as_items(scales), 2 * codes.shape[-1], scales.dtype == torch.uint8, half, reordered)
