"""The formats of weights that `rowwise.py` reads. All loads pass L1 by, which may hold an earlier call's."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant
from ..core.matrix import Matrix, at, matrix
from ..core.numerics import INTERPRETED, widen
from ..core.plan import Unsupported, fits_tma
from ..formats.fp8 import SCALE_BLOCK
from ..gemm.weights.nibbles import Coding, as_integers

RUN_BYTES = 16


@triton.jit
def _widen_pairs(x: tl.tensor) -> tl.tensor:
    """Triton takes three instructions for two bf16 values."""
    if x.dtype == tl.bfloat16 and not INTERPRETED:
        y = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=r,=r,r", [x], tl.float32, True, 2
        )
    else:
        y = widen(x)
    return y


@triton.jit
def _read_plain(weights: tl.tuple, experts: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tuple:
    values = tl.load(
        at(weights.matrix, experts, rows, k + tl.arange(0, weights.RUN)[None, None, :]), cache_modifier=".cg"
    )
    scales = tl.cast(1.0, tl.float32)
    if weights.scales is not None:  # A program's rows are all in one block.
        pointers = at(weights.scales, experts, tl.min(rows, 0, keep_dims=True) // SCALE_BLOCK, k // SCALE_BLOCK)
        scales = tl.load(pointers, cache_modifier=".cg")
    return values, scales


@triton.jit
def _unpack_plain(weights: tl.tuple, stored: tl.tuple) -> tl.tuple:
    return _widen_pairs(stored[0]), stored[1]


class PlainRuns(NamedTuple):
    matrix: Matrix
    scales: Matrix | None
    """Of blocks."""
    RUN: Constant
    read: Constant = _read_plain
    unpack: Constant = _unpack_plain

    @classmethod
    def of(cls, weights: torch.Tensor, block_scales: torch.Tensor | None) -> "PlainRuns":
        return cls(matrix(weights), matrix(block_scales), RUN_BYTES // weights.element_size())


@triton.jit
def _read_nibbles(weights: tl.tuple, experts: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Words, and the scales and any zeros of the run's one or two groups."""
    groups = k // weights.GROUP
    words = k // 32 * 4 + tl.arange(0, 4)[None, None, :]
    # The plan has checked that rows are aligned.
    pointers = tl.multiple_of(at(weights.words, experts, rows, 0) + words, [16, 16, 16])
    stored: tl.tuple = (tl.load(pointers, cache_modifier=".cg"),)
    scales = tl.load(at(weights.scales, experts, rows, groups), cache_modifier=".cg")
    if weights.GROUP < 32:
        second = tl.load(at(weights.scales, experts, rows, groups + 1), cache_modifier=".cg")
        scales = tl.where(tl.arange(0, 4)[None, None, :] < 2, scales, second)
    stored += (scales,)
    if weights.zeros is not None:
        both = tl.load(at(weights.zeros, experts, rows // 2, groups), cache_modifier=".cg")
        stored += (both.to(tl.int32) >> rows % 2 * 4 & 15,)
    return stored


@triton.jit
def _unpack_nibbles(weights: tl.tuple, stored: tl.tuple) -> tl.tuple:
    factors = weights.factors(tl.broadcast(stored[1], stored[0])[0], weights.DTYPE)
    pairs = weights.pairs(stored[0], factors, *stored[2:])
    even = tl.join(_widen_pairs(pairs[0]), _widen_pairs(pairs[2]))
    values = tl.join(even, tl.join(_widen_pairs(pairs[1]), _widen_pairs(pairs[3])))
    return values.reshape(values.shape[0], values.shape[1], weights.RUN), tl.cast(weights.SHORTFALL, tl.float32)


class NibbleRuns(NamedTuple):
    words: Matrix
    scales: Matrix
    zeros: Matrix | None
    GROUP: Constant
    DTYPE: Constant
    factors: Constant
    pairs: Constant
    SHORTFALL: Constant
    RUN: Constant = 2 * RUN_BYTES
    read: Constant = _read_nibbles
    unpack: Constant = _unpack_nibbles

    @classmethod
    def of(
        cls, coding: Coding, dtype: torch.dtype, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> "NibbleRuns":
        if not fits_tma(codes):
            raise Unsupported("the weights must have aligned, contiguous rows")
        group, half = 2 * codes.shape[2] // scales.shape[2], tl.bfloat16 if dtype == torch.bfloat16 else tl.float16
        return cls(matrix(codes.view(torch.int32)), matrix(as_integers(scales)), matrix(zeros), group, half, *coding)
