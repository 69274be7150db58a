"""The accumulators of Hopper's warpgroup products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)
"""The two warpgroups that consume a ring."""


@gluon.jit
def zero_sum(OPERAND: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """A warpgroup's accumulator of 64 rows."""
    # Triton has no int8 wgmma that is 256 wide.
    INSTRUCTION_WIDTH: gl.constexpr = min(WIDTH, 128) if gl.int8 == OPERAND else WIDTH
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, INSTRUCTION_WIDTH, 256 // OPERAND.primitive_bitwidth]
    )
    return gl.zeros((64, WIDTH), gl.int32 if gl.int8 == OPERAND else gl.float32, MMA)


@gluon.jit
def promote(acc: gl.tensor, part: gl.tensor, scale: gl.tensor) -> gl.tensor:
    # Being impure keeps the multiply-add ahead of the next wgmma. Otherwise one more part stays live, and spills.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [part, scale, acc], gl.float32, is_pure=False, pack=1
    )
