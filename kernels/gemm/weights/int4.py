"""Unpacking int4 weights whose rows run along K in Triton, with the arithmetic of GPTQ's."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.arguments import Constant
from ...core.matrix import Matrix
from ...formats.int4 import DEFAULT_ZERO
from ..product import Product
from ..tile import Tile
from .gptq import scale_pairs
from .nibbles import SPAN, as_items, as_operand, read_spans, read_words, tile_channels
from .plain import transposed

_DEFAULT_ZERO = tl.constexpr(DEFAULT_ZERO)


@triton.jit
def _read(product: Product, tile: Tile, channels: tl.tensor, k0: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    GROUP: tl.constexpr = product.weights.GROUP
    items = read_spans(product, tile, product.weights.scales, channels, k0, GROUP, 16)
    scales = items.to(tl.int16).to(product.weights.DTYPE, bitcast=True).reshape(product.BLOCK_N, items.shape[1], 1)
    if product.weights.zeros is None:
        zeros = tl.full(scales.shape, _DEFAULT_ZERO, tl.int32)
    else:
        zeros = read_spans(product, tile, product.weights.zeros, channels, k0, GROUP, 4).reshape(scales.shape) & 15
    words = read_words(product, tile, channels, k0).reshape(product.BLOCK_N, product.BLOCK_K // SPAN, 4)
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        pairs += (scale_pairs(words >> 4 * i, zeros, scales, 4),)
    return as_operand(product, pairs)


class Int4(NamedTuple):
    """The format for the portable pipeline, in steps of whole runs. `K` and `REORDERED` are as in `Fp4`."""

    codes: Matrix
    scales: Matrix
    zeros: Matrix | None
    K: Any
    GROUP: Constant
    DTYPE: Constant
    REORDERED: Constant = True
    UNPACKS: Constant = True
    prepare: Constant = tile_channels
    read: Constant = _read
    arrange: Constant = transposed

    @classmethod
    def of(cls, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> "Int4":
        k, half = 2 * codes.shape[-1], tl.bfloat16 if scales.dtype == torch.bfloat16 else tl.float16
        return cls(as_items(codes), as_items(scales), as_items(zeros), k, k // scales.shape[-1], half)
