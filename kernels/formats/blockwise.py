"""Scales that change along K, of tokens or of weights."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import at, matrix
from .ue8m0 import scale_column, unpack_scales


class BlockScales(NamedTuple):
    matrix: Varying
    """fp32 or packed UE8M0, `[slabs, rows / rows_each, K / GROUP_K]`."""
    rows_each: Any
    GROUP_K: Constant


def block_scales(scales: torch.Tensor | None, rows_each: Any, group_k: int) -> BlockScales | None:
    return None if scales is None else BlockScales(matrix(scales), rows_each, group_k)


@triton.jit
def load_block_scales(
    scales: BlockScales, slab: tl.tensor, rows: tl.tensor, k: tl.tensor, live: tl.tensor
) -> tl.tensor:
    block = k // scales.GROUP_K
    pointers = at(scales.matrix, slab, rows // scales.rows_each, scale_column(scales.matrix.ptr, block))
    return unpack_scales(tl.load(pointers) if live is None else tl.load(pointers, live, other=0), block)
