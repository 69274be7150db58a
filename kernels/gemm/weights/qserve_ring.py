"""QServe's weights in the ring."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.hopper import descriptor
from ..product import Product
from ..ring.pieces import chunk_of
from ..ring.stages import Ring
from ..stream import tile_layout
from ..tile import Tile
from .qserve import in_channel_order, nibbles_by_row
from .qserve_stream import unpack_words

_STEP = gl.constexpr(128)


@gluon.jit
def _corners(product: Product, tile: Tile, step: gl.tensor) -> gl.tuple:
    group = (step * (product.N // 4) + tile.n0 // 4,)
    return (tile.n0 // 32, step * (_STEP // 8), step * 0), group, group


@gluon.jit
def _read(product: Product, ring: Ring, slot: gl.tensor) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    GROUP: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, tile_layout(1, WARPS, 1, 1)))
    words = ring.weights[0].index(slot).load(gl.BlockedLayout([1, 1, 4], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0]))
    codes = nibbles_by_row(words.reshape(WARPS, 4 * _STEP))
    group: gl.tuple = ()
    for i in gl.static_range(1, len(ring.weights)):
        group += (ring.weights[i].index(slot).load(GROUP),)
    return (chunk_of(codes, 0, 2),) + group, (chunk_of(codes, 1, 2),) + group


@gluon.jit
def _unpack(product: Product, chunk: gl.tuple) -> gl.tensor:
    return unpack_words(chunk[0], chunk[1:]).reshape(chunk[0].shape[0], _STEP // 2)


@gluon.jit
def _arrange(product: Product, acc: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [1, gl.num_warps()], [1, 0])
    return gl.convert_layout(in_channel_order(acc).permute(1, 0), LAYOUT)


class QServeStages(NamedTuple):
    descriptors: tuple[Any, ...]
    """Of the words, `[N/32, K/8, 32]`, and of any scales and zeros, each as one run of words."""
    corners: Constant = _corners
    read: Constant = _read
    unpack: Constant = _unpack
    arrange: Constant = _arrange


def qserve_stages(kernel: torch.Tensor, of_groups: list[torch.Tensor], block_n: int) -> QServeStages:
    words = descriptor(kernel.view(torch.int32).view(len(kernel) // 32, -1, 32), block_n // 32, _STEP.value // 8, 32)
    return QServeStages((words, *(descriptor(each.view(torch.int32).view(-1), block_n // 4) for each in of_groups)))
