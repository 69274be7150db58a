"""What all dense products share: their arguments, reference, inputs and cost."""

import math
from typing import NamedTuple

import torch
from triton import cdiv

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.tolerance import Close
from ..formats.fp8 import dequantized

# Hopper's fp8 accumulator is short: its error reaches 3.5e-3 at this K, and the contract allows 5e-3.
LONGEST_FP8_SUM = 16384

ROUNDED_ONCE = Close(rms=3e-3, worst=1e-2)
SHORT_ACCUMULATOR = Close(rms=5e-3, worst=6e-2)
UNROUNDED = Close(rms=1e-4, worst=1e-3)


class Groups(NamedTuple):
    """How many consecutive indices share a scale, along each axis of each operand."""

    a_m: int
    a_k: int
    b_k: int
    b_n: int

    @property
    def segment(self) -> int:
        """Neither operand's scale changes within a run of this many `k`."""
        return math.gcd(self.a_k, self.b_k)


class Operands(NamedTuple):
    """`out = a @ bᵀ`, scaled, plus `bias`. `a`, `b` and `out` may share a leading batch axis."""

    a: torch.Tensor
    """[M, K]"""
    b: torch.Tensor
    """[N, K]"""
    out: torch.Tensor
    scale_a: torch.Tensor | None = None
    """[M], or [M / a_m, K / a_k] with `groups`."""
    scale_b: torch.Tensor | None = None
    """[N], or [N / b_n, K / b_k] with `groups`."""
    bias: torch.Tensor | None = None
    groups: Groups | None = None


class Shape(NamedTuple):
    """All that the choice of a config depends on."""

    m: int
    n: int
    k: int
    dtype: torch.dtype
    segment: int = 0
    """That of the scale groups, or 0 where scales do not vary along K."""
    batch: int = 1

    @classmethod
    def of(cls, args: Operands) -> "Shape":
        *batch, m, k = args.a.shape
        return cls(m, args.b.shape[-2], k, args.a.dtype, args.groups.segment if args.groups else 0, math.prod(batch))

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batch * -(-self.m // block_m) * -(-self.n // block_n)

    def promotes(self, split_k: int) -> bool:
        """Whether each step's product is added to an accumulator outside the tensor cores."""
        short_accumulator = self.dtype.itemsize == 1 and self.dtype.is_floating_point
        return self.segment > 0 or (short_accumulator and self.k > LONGEST_FP8_SUM * split_k)

    def cost(self, out_dtype: torch.dtype) -> Cost:
        moved = (self.m + self.n) * self.k * self.dtype.itemsize + self.m * self.n * out_dtype.itemsize
        unit = "int8" if self.dtype == torch.int8 else "fp8" if self.dtype.itemsize == 1 else "bf16"
        return Cost(self.batch * moved, 2 * self.batch * self.m * self.n * self.k, unit)


def reference(problem: object, args: Operands) -> None:
    # An int8 sum outgrows fp32's 24 bits.
    exact = torch.float64 if args.a.dtype == torch.int8 else torch.float32
    a, b = args.a.to(exact), args.b.to(exact)
    if args.scale_a is None or args.scale_b is None:
        out = (a @ b.mT).float()
    elif args.groups is None:
        out = (a @ b.mT).float() * args.scale_a[:, None] * args.scale_b
    else:
        a = dequantized(a, args.scale_a, args.groups.a_m, args.groups.a_k)
        b = dequantized(b, args.scale_b, args.groups.b_n, args.groups.b_k)
        out = (a @ b.mT).float()
    if args.bias is not None:
        out += args.bias
    args.out.copy_(out)


def draw_scales(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Scales that bring an operand of `dtype` to about unit size, so that fp16 outputs stay finite."""
    unit = 1 / 64 if dtype == torch.int8 else 1
    return draw.uniform(shape, torch.float32, 0.5 * unit, 1.5 * unit)


def draw_group_scales(draw: Draw, shape: Shape, groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """In the layouts that SGLang uses: `scale_a` column-major with its columns padded to four rows."""
    rows = cdiv(shape.m, groups.a_m)
    scale_a = draw_scales(draw, (cdiv(shape.k, groups.a_k), cdiv(rows, 4) * 4), shape.dtype).T[:rows]
    return scale_a, draw_scales(draw, (cdiv(shape.n, groups.b_n), cdiv(shape.k, groups.b_k)), shape.dtype)
