"""The codings of MXFP4 and NVFP4 weights.

e2m1's three low bits, set where a half value's exponent meets its mantissa, give the code's value times a power of
two, its subnormal included: 2^-14 in fp16 and 2^-126 in bf16. The multiplication by the scale takes that out again.
"""

import triton
import triton.language as tl

from ...core.numerics import INTERPRETED, cast, widen
from ...formats.ue8m0 import power_of_two
from .nibbles import Coding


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
def _pairs(words: tl.tensor, scales: tl.tensor, UNDO_BIAS: tl.constexpr) -> tl.tuple:
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        pairs += (_scaled_pair(words >> i // 2 * 8, scales, i % 2 * 4, UNDO_BIAS),)
    return pairs


@triton.constexpr_function
def _widening_assembly(e4m3: bool) -> str:
    """Four bytes to their factors in bf16, two at a time."""
    if e4m3:  # A sign-extended byte, moved up and rid of its spare signs, is the bf16 of its value · 2^-120.
        selectors = 0x9180, 0xB3A2
        times = "mov.b32 z, 0x80008000; mov.b32 c, {}; fma.rn.bf16x2 t, t, c, z;"
        steps = f"shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; {times.format(0x7B807B80)} {times.format(0x7B007B00)}"
    else:
        selectors, steps = (0x4140, 0x4342), "shl.b32 t, t, 7; mov.b32 c, 0x00400040; max.bf16x2 t, t, c;"
    halves = (f"prmt.b32 t, w, 0, {selector}; {steps} mov.b32 ${i}, t;" for i, selector in enumerate(selectors))
    return f"{{ .reg .b32 w, t, c, z; mov.b32 w, $2; {' '.join(halves)} }}"


@triton.jit
def _mx_factors(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and not INTERPRETED:
        factors = tl.inline_asm_elementwise(_widening_assembly(False), "=r,=r,r", [stored], tl.bfloat16, True, 4)
    else:
        factors = cast(power_of_two(stored.to(tl.int32)), DTYPE)
    return factors


@triton.jit
def _mx_pairs(words: tl.tensor, factors: tl.tensor) -> tl.tuple:
    """UE8M0 takes up all of bf16's range, which leaves a factor no room for the codes' power of two."""
    return _pairs(words, factors, True)


@triton.jit
def _nv_factors(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """They include all of the codes' power of two but the shortfall."""
    if tl.bfloat16 == DTYPE and not INTERPRETED:
        factors = tl.inline_asm_elementwise(_widening_assembly(True), "=r,=r,r", [stored], tl.bfloat16, True, 4)
    else:  # sm_80 cannot convert fp8. These are the fp16 of the values / 256.
        halves = (stored.to(tl.int32) << 24 >> 17 & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)
        factors = cast(halves.to(tl.float32) * (2.0**127 if tl.bfloat16 == DTYPE else 2.0**15), DTYPE)
    return factors


@triton.jit
def _nv_pairs(words: tl.tensor, factors: tl.tensor) -> tl.tuple:
    return _pairs(words, factors, False)


MXFP4 = Coding(_mx_factors, _mx_pairs)
NVFP4 = Coding(_nv_factors, _nv_pairs, SHORTFALL=128.0)
"""Its global scale is left to the epilogue."""
CODINGS = {"mxfp4": MXFP4, "nvfp4": NVFP4}
