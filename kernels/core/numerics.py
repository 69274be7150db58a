"""Casts and dots that are right in Triton's interpreter too. On a GPU each is the native instruction.

The interpreter truncates fp32 to bf16, misrounds fp32 to fp8 and multiplies bf16 values as if they were integers.
"""

import triton
import triton.language as tl

from .device import INTERPRETING

INTERPRETED = tl.constexpr(INTERPRETING)

# On sm_89, Triton 3.6's own conversion truncates to fp16 first, and so misrounds values just above a tie.
_TO_FP8 = "{{ .reg .b16 a, b; {cvt} a, $2, $1; {cvt} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
_TO_E4M3 = tl.constexpr(_TO_FP8.format(cvt="cvt.rn.satfinite.e4m3x2.f32"))
_TO_E5M2 = tl.constexpr(_TO_FP8.format(cvt="cvt.rn.satfinite.e5m2x2.f32"))


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to another float type, to nearest even. The fp8 types saturate."""
    if INTERPRETED and dtype == tl.bfloat16:
        word = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16)
        y = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        y = _fp8_bits(x, 448.0, 3, 7).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e5:
        y = _fp8_bits(x, 57344.0, 2, 15).to(dtype, bitcast=True)
    elif dtype == tl.float8e4nv:
        y = tl.inline_asm_elementwise(_TO_E4M3, "=r,f,f,f,f", [x], tl.float8e4nv, is_pure=True, pack=4)
    elif dtype == tl.float8e5:
        y = tl.inline_asm_elementwise(_TO_E5M2, "=r,f,f,f,f", [x], tl.float8e5, is_pure=True, pack=4)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def _fp8_bits(x: tl.tensor, LIMIT: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    size = tl.minimum(tl.abs(x), LIMIT)
    word = size.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - MANTISSA
    normal = ((word + (1 << (DROPPED - 1)) - 1 + ((word >> DROPPED) & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Adding 2^23 rounds to a whole number of the smallest steps.
    subnormal = (size * (1 << (BIAS - 1 + MANTISSA)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(word < ((128 - BIAS) << 23), subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any float or integer type to fp32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        y = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and x.dtype == tl.float8e5:
        y = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        y = x.to(tl.float32)
    return y


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 values at the precision of `dtype`. The GPU converts two at once four times as fast as one."""
    if dtype == tl.bfloat16 and not INTERPRETED:
        ASSEMBLY: tl.constexpr = (
            "{ .reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; shl.b32 $0, t, 16; and.b32 $1, t, -65536; }"
        )
        y = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,f,f", [x], tl.float32, is_pure=True, pack=2)
    else:
        y = widen(cast(x, dtype))
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` without TF32. `acc` is int32 for int8 operands and fp32 otherwise."""
    if a.dtype == tl.int8:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif INTERPRETED or a.dtype == tl.float32:
        acc = tl.dot(widen(a), widen(b), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc)
    return acc
