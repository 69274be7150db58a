"""The coding of int4 weights whose rows run along K, with the arithmetic of GPTQ's."""

import triton
import triton.language as tl

from ...formats.int4 import DEFAULT_ZERO
from .gptq import scale_pairs
from .nibbles import Coding

_DEFAULT_ZERO = tl.constexpr(DEFAULT_ZERO)


@triton.jit
def _factors(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return stored.to(DTYPE, bitcast=True)


@triton.jit
def _pairs(words: tl.tensor, factors: tl.tensor, zeros: tl.tensor = None) -> tl.tuple:
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        pairs += (
            scale_pairs(words >> 4 * i, tl.cast(_DEFAULT_ZERO, tl.int32) if zeros is None else zeros, factors, 4),
        )
    return pairs


INT4 = Coding(_factors, _pairs)
