"""The pipeline in plain Triton: any scheduler, format, epilogue, layout and card.

A scheduler has `survey(product)`, which counts the units of work, and `locate(product, survey, unit)`, which gives a
unit's `Tile`. If it is `SETTLED`, both may run before the wait for the kernel ahead. A weight format has:

- `prepare(product, tile)`: whatever all of a tile's steps need.
- `read(product, tile, prepared, k0, k_end)`: a step's `[channels, BLOCK_K]`, with the channels in any order.
- `scale(product, tile, prepared, k)`, if the product has a `SEGMENT`: one block scale, or one for each channel.
- `arrange(product, acc)`: from sums `[channels in that order, tokens]` to `[tokens, channels]`.
- `UNPACKS`: whether `read` computes. Its result is then the dot's left operand, which wgmma takes from registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..core.matrix import at
from ..core.numerics import INTERPRETED, dot
from ..core.overlap import await_inputs
from ..core.plan import Descriptor, Plan, fits_tma
from ..formats.blockwise import load_block_scales
from .epilogue import evaluate, fetch, finish, store
from .product import Product, named_by_parts
from .tile import SWAP_BELOW, Axis, Tile, channels_of, moved, rows_of
from .weights.plain import prefetch_lines, read_rows


@triton.jit
def _token_rows(product: Product, tile: Tile, ROWS: tl.constexpr) -> Axis:
    rows = rows_of(tile, tl.arange(0, ROWS))
    if product.tokens.sources is not None:
        rows = Axis(tl.load(product.tokens.sources + rows.index, rows.live, other=0), rows.live)
    return rows


@triton.jit
def _empty_sum(product: Product, ROWS: tl.constexpr) -> tl.tensor:
    SWAP: tl.constexpr = ROWS < SWAP_BELOW or product.weights.UNPACKS
    EXACT: tl.constexpr = product.tokens.matrix.ptr.dtype.element_ty == tl.int8 and not product.SEGMENT
    return tl.zeros((product.BLOCK_N, ROWS) if SWAP else (ROWS, product.BLOCK_N), tl.int32 if EXACT else tl.float32)


@triton.jit
def _add_step(product: Product, acc: tl.tensor, a: tl.tensor, w: tl.tensor, scales: tl.tuple) -> tl.tensor:
    SWAP: tl.constexpr = a.shape[0] < SWAP_BELOW or product.weights.UNPACKS
    left = w if SWAP else a
    right = (a if SWAP else w).T
    if product.SEGMENT:
        scale = tl.expand_dims(scales[0], 0 if SWAP else 1)
        scale *= scales[1] if len(scales[1].shape) == 0 else tl.expand_dims(scales[1], 1 if SWAP else 0)
        part = dot(left, right, tl.zeros(acc.shape, tl.int32 if a.dtype == tl.int8 else tl.float32))
        acc = tl.fma(part.to(tl.float32), scale, acc)
    elif product.PROMOTE and not INTERPRETED:
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=product.BLOCK_K)
    else:
        acc = dot(left, right, acc)
    if product.weights.UNPACKS and not INTERPRETED:
        # The step must wait for its wgmma, whose operands Triton 3.6's ptxas would let the next step overwrite.
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], acc.dtype, is_pure=True, pack=1)
    return acc


@triton.jit
def _range_of(product: Product, tile: Tile, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A read never straddles two block scales: where segments are not whole reads, each one's last is cut short."""
    if product.SEGMENT % product.BLOCK_K == 0:
        k0, k_end = tile.k0 + number * product.BLOCK_K, tile.k_end
    else:
        EACH: tl.constexpr = (product.SEGMENT + product.BLOCK_K - 1) // product.BLOCK_K
        start = number // EACH * product.SEGMENT
        k0, k_end = start + number % EACH * product.BLOCK_K, min(start + product.SEGMENT, tile.k_end)
    return k0, k_end


@triton.jit
def _add_read(product: Product, sums: tl.tuple, parts: tl.tuple, halves: tl.tuple, number: tl.tensor) -> tl.tuple:
    """Multiplies each part of the tokens by each half of the weights."""
    k0, k_end = _range_of(product, halves[0][0], number)
    k = min(k0, product.K - 1)
    weights: tl.tuple = ()
    for j in tl.static_range(len(halves)):
        scale = product.weights.scale(product, *halves[j], k) if product.SEGMENT else k
        weights += ((product.weights.read(product, *halves[j], k0, k_end), scale),)
    added: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        tile, rows = parts[i]
        if len(product.tokens.descriptors) == 0:
            a = read_rows(product.tokens, tile.slab, rows, k0, k_end, product.BLOCK_K)
        else:
            a = product.tokens.descriptors[i].load([tile.slab, tile.m0, k0]).reshape(rows.live.numel, product.BLOCK_K)
        scale = load_block_scales(product.tokens.scales, tile.slab, rows.index, k, rows.live) if product.SEGMENT else k
        for j in tl.static_range(len(halves)):
            added += (_add_step(product, sums[i * len(halves) + j], a, weights[j][0], (scale, weights[j][1])),)
    return added


@triton.jit
def _fetch_all(product: Product, parts: tl.tuple, halves: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        for j in tl.static_range(len(halves)):
            tile, rows = halves[j][0], parts[i][1]
            channels = channels_of(tile, tl.arange(0, product.BLOCK_N)[None, :])
            values += (fetch(product, tile, Axis(rows.index[:, None], rows.live[:, None]), channels),)
    return values


@triton.jit
def _finish_part(product: Product, tile: Tile, sums: tl.tuple, values: tl.tuple, ROWS: tl.constexpr) -> None:
    offs_m, offs_n = tl.arange(0, ROWS)[:, None], tl.arange(0, product.BLOCK_N)[None, :]
    SWAP: tl.constexpr = ROWS < SWAP_BELOW or product.weights.UNPACKS
    total = product.weights.arrange(product, sums[0]) if SWAP else sums[0]
    if product.epilogue.GATED:
        up = evaluate(product, product.weights.arrange(product, sums[1]) if SWAP else sums[1], values[1], False)
        store(product, tile, evaluate(product, total, values[0]) * up, rows_of(tile, offs_m), channels_of(tile, offs_n))
    else:
        finish(product, tile, total, values[0], offs_m, offs_n)


@triton.jit
def _multiply(product: Product, tile: Tile, TAIL_M: tl.constexpr, READS: tl.constexpr, STAGES: tl.constexpr) -> None:
    """A tile's *parts* are its rows and any tail. Its *halves* are its weights and, if gated, the second set."""
    tail, up = moved(tile, product.BLOCK_M, 0), Tile(tile.m0, tile.n0 + product.N, 2 * product.N, *tile[3:])
    part, half = (tile, _token_rows(product, tile, product.BLOCK_M)), (tile, product.weights.prepare(product, tile))
    parts: tl.tuple = (part, (tail, _token_rows(product, tail, TAIL_M))) if TAIL_M else (part,)
    halves: tl.tuple = (half, (up, product.weights.prepare(product, up))) if product.epilogue.GATED else (half,)
    HALVES: tl.constexpr = len(halves)
    sums: tl.tuple = ()
    for i in tl.static_range(len(parts) * HALVES):
        sums += (_empty_sum(product, product.BLOCK_M if i < HALVES else TAIL_M),)

    # Larger sums leave no registers for the epilogue's vectors.
    EARLY: tl.constexpr = product.BLOCK_M * product.BLOCK_N * HALVES <= 128 * 128 and not product.TAIL_M
    if EARLY:
        values = _fetch_all(product, parts, halves)
    for step in tl.range(tile.first, tile.end, num_stages=STAGES):
        for i in tl.static_range(READS):
            sums = _add_read(product, sums, parts, halves, tl.cast(step * READS + i, tl.int32))
    if not EARLY:
        values = _fetch_all(product, parts, halves)
    _finish_part(product, tile, sums[:HALVES], values[:HALVES], product.BLOCK_M)
    if TAIL_M:
        _finish_part(product, tail, sums[HALVES:], values[HALVES:], TAIL_M)


@triton.jit(repr=named_by_parts("portable"))
def _portable_kernel(
    product: Product, READS: tl.constexpr, STAGES: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL and not product.tiles.SETTLED)
    units, survey = product.tiles.survey(product)
    if PDL and product.prefetch_bytes is not None and tl.program_id(0) < units:
        first = product.tiles.locate(product, survey, tl.program_id(0))
        if first.m0 == 0 or not product.tiles.SHARES_WEIGHTS:
            prefetch_lines(product, first, tl.arange(0, THREADS), PDL)
    await_inputs(PDL and product.tiles.SETTLED)
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), disable_licm=True):
        tile = product.tiles.locate(product, survey, unit)
        beyond = tile.m_end - tile.m0 - product.BLOCK_M
        if product.TAIL_M and (beyond > 0) & (beyond <= product.TAIL_M):
            _multiply(product, tile, product.TAIL_M, READS, STAGES)
        else:
            _multiply(product, tile, 0, READS, STAGES)


def tile_descriptors(plan: Plan, tensor: torch.Tensor, columns: int, *heights: int) -> tuple[Descriptor, ...]:
    """One for each height of tile, or none if TMA cannot read the tensor."""
    slabs = tensor if tensor.dim() == 3 else tensor[None]
    readable = plan.device.has_tma and tensor.element_size() <= 2 and fits_tma(slabs)
    return tuple(Descriptor(slabs, (1, rows, columns)) for rows in heights if readable and rows)


def launch_portable(
    plan: Plan, product: Product, programs: int, warps: int, stages: int, reads: int = 1, **options: Any
) -> None:
    """A step is `reads` times `BLOCK_K` long."""
    plan.launch(_portable_kernel, (programs,), product, reads, stages, 32 * warps, num_warps=warps, **options)


@triton.jit(repr=named_by_parts("unpack"))
def unpack_kernel(product: Product, PDL: tl.constexpr) -> None:
    """Writes out the weights themselves, `[N, K]`, one step of one tile in each program."""
    await_inputs(PDL)
    steps = tl.cdiv(product.K, product.BLOCK_K)
    tile = product.tiles.locate(product, 0, tl.program_id(0) // steps)
    k0 = tl.program_id(0) % steps * product.BLOCK_K
    weights = product.weights.read(product, tile, product.weights.prepare(product, tile), k0, product.K)
    channels = channels_of(tile, tl.arange(0, product.BLOCK_N)[None, :])
    offs_k = (k0 + tl.arange(0, product.BLOCK_K))[:, None]
    pointers = at(product.out.matrix, 0, channels.index, offs_k)
    tl.store(pointers, product.weights.arrange(product, weights), channels.live & (offs_k < product.K))
