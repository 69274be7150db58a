"""4-bit weights whose rows run along K, in the ring. Their scales and zeros must have adjacent channels.

A thread takes `EACH` adjacent channels, and one word of each run. Where the weights are two `HALVES`, gates and then
ups, channels count as if those were interleaved, so that a thread always has a gate and its up.

A stage holds the words as `[1, halves, a thread's rows of a half, threads' rows, words]`. TMA reorders the rows so,
which spares the threads bank conflicts.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.hopper import descriptor
from ...core.plan import Descriptor, Unsupported, fits_tma
from ..product import Product
from ..reorder import RUN, reordered
from ..ring.pieces import chunk_of
from ..ring.stages import Ring
from ..tile import Tile
from .gptq import by_row
from .gptq_ring import by_token
from .nibbles import Coding, as_integers, in_order

_STAGE_ALIGNMENT = 128


@gluon.constexpr_function
def _scales_layout(shape: Any, warps: int, group: int) -> Any:
    """For `[1, groups, halves, channels of a half]`. Where a run has two groups, lanes 2 and 3 take the second."""

    def doublings(dim: int, start: int, end: int) -> list[list[int]]:
        return [[(start << i) * (d == dim) for d in range(4)] for i in range((end // start).bit_length() - 1)]

    each, shared = shape[3] // (8 * warps), max(32 // group, 1)
    registers = doublings(3, 1, each) + doublings(2, 1, shape[2]) + doublings(1, shared, shape[1])
    lanes = [[0, 0, 0, 0], [0, shared - 1, 0, 0], *doublings(3, each, 8 * each)]
    return gl.DistributedLinearLayout(registers, lanes, doublings(3, 8 * each, shape[3]), [], list(shape))


@gluon.jit
def _corners(product: Product, tile: Tile, step: gl.tensor) -> gl.tuple:
    zero, HALVES = step * 0, product.weights.HALVES
    words = tile.expert, zero, zero, tile.n0 // product.weights.EACH, step * (product.BLOCK_K // 8)
    group = step * product.BLOCK_K // product.weights.GROUP
    return words, (tile.expert, group, zero, tile.n0 // HALVES), (tile.expert, group, zero, tile.n0 // HALVES // 2)


@gluon.jit
def _by_word(values: gl.tensor, words: gl.tensor) -> gl.tensor:
    """From `[1, groups, halves, channels of a half]` to the shape and layout of `words`."""
    GROUPS: gl.constexpr = values.shape[1]
    CHANNELS: gl.constexpr = words.shape[0]
    rows = by_row(values.permute(0, 1, 3, 2).reshape(GROUPS, CHANNELS), gl.num_warps()).reshape(CHANNELS, GROUPS)
    grouped = words.reshape(CHANNELS, GROUPS, words.shape[1] // GROUPS)
    rows = gl.convert_layout(rows, gl.SliceLayout(2, grouped.type.layout), assert_trivial=True)[:, :, None]
    return gl.convert_layout(
        gl.broadcast(rows, grouped)[0].reshape(words.shape), words.type.layout, assert_trivial=True
    )


@gluon.jit
def _read_zeros(stage: gl.shared_memory_descriptor, scales: gl.tensor) -> gl.tensor:
    """In the shape of `scales`, from bytes that two channels share."""
    WIDTH: gl.constexpr = scales.shape[3] // 2
    pairs = scales.reshape(1, scales.shape[1], scales.shape[2], WIDTH, 2)
    packed = stage.slice(0, scales.shape[1], 1).load(gl.SliceLayout(4, pairs.type.layout))
    FLAT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, scales.type.layout)))
    shifts = gl.expand_dims(gl.expand_dims(gl.arange(0, 2 * WIDTH, FLAT)[None, :], 1), 2) % 2 * 4
    twice = gl.broadcast(gl.expand_dims(packed.to(gl.int32), 4), pairs)[0].reshape(scales.shape)
    return gl.convert_layout(twice, scales.type.layout, assert_trivial=True) >> shifts & 15


@gluon.jit
def _read(product: Product, ring: Ring, slot: gl.tensor) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    CHANNELS: gl.constexpr = product.BLOCK_N
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 1, 8, 4], [1, 1, 1, WARPS, 1], [4, 3, 2, 1, 0])
    words = ring.weights[0].index(slot).load(WORDS)
    words = by_row(words.permute(0, 4, 3, 2, 1).reshape(product.BLOCK_K // 8, CHANNELS), WARPS)
    words = words.reshape(CHANNELS, product.BLOCK_K // 8)
    stage = ring.weights[1].index(slot)
    stored = stage.load(_scales_layout(stage.shape, WARPS, product.weights.GROUP))
    parts: gl.tuple = words, _by_word(product.weights.factors(stored, ring.tokens.dtype), words)
    if len(ring.weights) == 3:
        parts += (_by_word(_read_zeros(ring.weights[2].index(slot), stored), words),)
    CHUNKS: gl.constexpr = product.BLOCK_K // RUN
    chunks: gl.tuple = ()
    for i in gl.static_range(CHUNKS):
        chunk: gl.tuple = ()
        for j in gl.static_range(len(parts)):
            chunk += (chunk_of(parts[j], i, CHUNKS),)
        chunks += (chunk,)
    return chunks


@gluon.jit
def _unpack(product: Product, chunk: gl.tuple) -> gl.tensor:
    return reordered(in_order(product.weights.pairs(*chunk), chunk[0].shape[0]))


@gluon.jit
def _arrange(product: Product, acc: gl.tensor) -> gl.tensor:
    return by_token(product, acc) * product.weights.SHORTFALL


class NibbleStages(NamedTuple):
    descriptors: tuple[Any, ...]
    """Of the words, the scales and any zeros."""
    GROUP: Constant
    HALVES: Constant
    EACH: Constant
    factors: Constant
    pairs: Constant
    SHORTFALL: Constant
    corners: Constant = _corners
    read: Constant = _read
    unpack: Constant = _unpack
    arrange: Constant = _arrange


def longest_step(block_m: int) -> int:
    """Memory serves long runs of each row best, but a stage must hold the tokens too."""
    return 256 if block_m <= 16 else 128 if block_m <= 64 else 64


def _by_group(values: torch.Tensor, halves: int, groups: int, width: int) -> Descriptor:
    """`values` are `[experts, rows, groups]`, and a tile takes `width` of the rows."""
    slabs = as_integers(values).mT.unflatten(2, (halves, -1))
    if not fits_tma(slabs):
        raise Unsupported(
            "the scales and zeros must have adjacent rows, as in `scales.mT.contiguous().mT`, and aligned"
        )
    groups = max(groups, _STAGE_ALIGNMENT // (width * values.element_size()))
    return descriptor(slabs, 1, groups, halves, width // halves, swizzled=False)


def nibble_stages(
    coding: Coding,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    halves: int,
    warps: int,
    block_n: int,
    block_k: int,
) -> NibbleStages:
    """The tensors have an axis of experts."""
    each, group = block_n // (8 * warps), 2 * codes.shape[2] // scales.shape[2]
    if not fits_tma(codes) or codes.shape[1] % each:
        raise Unsupported("the weights must have aligned, contiguous rows")
    rows = codes.view(torch.int32).unflatten(1, (halves, -1, each // halves)).transpose(2, 3)
    groups = max(block_k // group, 1)
    descriptors: tuple[Descriptor, ...] = (
        descriptor(rows, 1, halves, each // halves, 8 * warps, block_k // 8),
        _by_group(scales, halves, groups, block_n),
    )
    if zeros is not None:
        descriptors += (_by_group(zeros, halves, groups, block_n // 2),)
    return NibbleStages(descriptors, group, halves, each, *coding)
