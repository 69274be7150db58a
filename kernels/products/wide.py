"""The ring's consumers for dense tiles of any height.

Each takes its own rows of the left operand, so one's scaling and epilogue overlap the other's wgmma.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..core.hopper import tma_store
from ..core.overlap import await_kernel_ahead
from ..gemm.activations import activate
from ..gemm.epilogue import store
from ..gemm.grid import grid_tile
from ..gemm.product import Product
from ..gemm.ring.kernel import FIRST
from ..gemm.ring.pieces import chunk_of, evaluate_piece, fetch_for_piece, store_quantized
from ..gemm.ring.stages import Ring, first_stage
from ..gemm.ring.wgmma import BOTH, continue_sum, end_sum, halves_at, pieces_from, promoted_sums, start_sum, zero_sum
from ..gemm.split_k import join
from ..gemm.tile import SWAP_BELOW, Tile, channels_of, moved, rows_of
from ..gemm.weights.plain import prefetch_rows


@gluon.jit
def _begin_piece(product: Product, unit: gl.tensor, acc: gl.tensor, ROW: gl.constexpr, PDL: gl.constexpr) -> gl.tuple:
    """Where it lies, and what its epilogue reads."""
    SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
    piece = moved(grid_tile(product, unit), 0 if SWAP else ROW, ROW if SWAP else 0)
    await_kernel_ahead(PDL)
    return piece, fetch_for_piece(product, piece, acc)


@gluon.jit
def _store_chunk(
    product: Product,
    out: gl.tensor,
    staging: gl.shared_memory_descriptor,
    corner: gl.tuple,
    PIECE: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    """Stores as many of a piece's columns as one of the staging buffers holds."""
    CHUNKS: gl.constexpr = out.shape[1] // staging.shape[2]
    buffer = staging.index((PIECE * CHUNKS + CHUNK) % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    buffer.store(chunk_of(out, CHUNK, CHUNKS))
    fence_async_shared()
    tma_store(product.out.descriptor, [corner[0], corner[1] + CHUNK * staging.shape[2]], buffer)


@gluon.jit
def _finish(
    product: Product,
    acc: gl.tensor,
    piece: Tile,
    fetched: gl.tuple,
    staging: gl.shared_memory_descriptor,
    PIECE: gl.constexpr,
) -> None:
    SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
    PIECES: gl.constexpr = (product.BLOCK_N if SWAP else product.BLOCK_M) // 64
    left = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    right = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    # In the accumulator's own order, so that a warp's accesses are contiguous.
    within = right // 8 * 512 + left * 8 + right % 8
    live = rows_of(piece, right // 8 * 8 if SWAP else left).live
    acc, is_whole = join(product.splits, acc, piece.number * PIECES + PIECE, piece.split, within, live)
    if is_whole:
        result = evaluate_piece(product, acc, fetched)
        if product.out.descriptor is None:
            offs_m, offs_n = (right, left) if SWAP else (left, right)
            store(product, piece, result, rows_of(piece, offs_m), channels_of(piece, offs_n))
        else:
            for chunk in gl.static_range(result.shape[1] // staging.shape[2]):
                _store_chunk(product, result.to(staging.dtype), staging, (piece.m0, piece.n0), PIECE, chunk)


@gluon.jit
def _consume_in_order(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    """Stores each tile before it starts the next."""
    SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
    PIECES: gl.constexpr = (product.BLOCK_N if SWAP else product.BLOCK_M) // 64
    WIDTH: gl.constexpr = product.BLOCK_M if SWAP else product.BLOCK_N * (1 + product.epilogue.GATED)
    MINE: gl.constexpr = 2 if PIECES == 4 else 1
    ROW: gl.constexpr = 64 * MINE * CONSUMER
    cursor = first_stage()
    part = zero_sum(ring, WIDTH)
    for unit in range(gl.program_id(0), product.tiles.units, gl.num_programs(0)):
        tile = grid_tile(product, unit)
        if product.PROMOTE:
            piece, fetched = _begin_piece(product, unit, part, ROW, PDL)
            sums, cursor = promoted_sums(
                product, ring, cursor, tile, pieces_from(ROW, MINE, 64, BOTH if product.epilogue.GATED else 0)
            )
            acc = sums[0]
        else:
            if SWAP:
                piece, fetched = _begin_piece(product, unit, part, ROW, PDL)
            pending = start_sum(part, ring, cursor, ROW)
            if not SWAP:
                piece, fetched = _begin_piece(product, unit, part, ROW, PDL)
            pending, cursor = continue_sum(pending, ring, cursor, tile.end - tile.first - 1, ROW)
            acc, cursor = end_sum(pending, ring, cursor)
        _finish(product, acc, piece, fetched, staging, ROW // 64)
        if MINE == 2:
            piece = moved(piece, 64, 0)
            _finish(product, sums[1], piece, fetch_for_piece(product, piece, acc), staging, ROW // 64 + 1)


@gluon.jit
def _consume_quantizing(product: Product, ring: Ring, CONSUMER: gl.constexpr, PDL: gl.constexpr) -> None:
    """For gated weights with block scales, in tiles whose output is one scale group wide."""
    ROW: gl.constexpr = 64 * CONSUMER
    cursor = first_stage()
    await_kernel_ahead(PDL)
    for unit in range(gl.program_id(0), product.tiles.units, gl.num_programs(0)):
        piece = moved(grid_tile(product, unit), ROW, 0)
        sums, cursor = promoted_sums(product, ring, cursor, piece, halves_at(ROW))
        store_quantized(product, piece, activate(sums[0], product.epilogue.ACTIVATION) * sums[1])


@gluon.jit
def _consume_storing_behind(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    """Keeps each rounded tile in registers, and stores it chunk by chunk while the tensor cores work on the next."""
    CHUNKS: gl.constexpr = product.BLOCK_N // staging.shape[2]
    ROW: gl.constexpr = 64 * CONSUMER
    cursor = first_stage()
    unused = zero_sum(ring, product.BLOCK_N * (1 + product.epilogue.GATED))
    held = (chunk_of(unused, 0, 2) if product.epilogue.GATED else unused).to(staging.dtype)
    corner = gl.to_tensor(0), gl.to_tensor(0)
    for unit in range(gl.program_id(0), product.tiles.units, gl.num_programs(0)):
        pending = start_sum(unused, ring, cursor, ROW)
        for chunk in gl.static_range(CHUNKS):
            if unit != gl.program_id(0):
                _store_chunk(product, held, staging, corner, 0, chunk)
            if chunk == CHUNKS - 1:
                piece, fetched = _begin_piece(product, unit, unused, ROW, PDL)
            pending, cursor = continue_sum(pending, ring, cursor, (product.tiles.steps - 1 + chunk) // CHUNKS, ROW)
        acc, cursor = end_sum(pending, ring, cursor)
        held, corner = evaluate_piece(product, acc, fetched).to(staging.dtype), (piece.m0, piece.n0)
    for chunk in gl.static_range(CHUNKS):
        _store_chunk(product, held, staging, corner, 0, chunk)


@gluon.jit
def prefetch_first_tile(product: Product, PDL: gl.constexpr) -> None:
    if product.prefetch_bytes > 0:
        tile = grid_tile(product, gl.program_id(0))
        if tile.m0 == 0:
            threads = gl.arange(0, max(product.BLOCK_N, 128), gl.BlockedLayout([1], [32], [4], [0]))
            prefetch_rows(product, tile, threads, PDL)


@gluon.jit
def consume_wide(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    if CONSUMER == FIRST:
        prefetch_first_tile(product, PDL)
    if product.out.scales is not None:
        _consume_quantizing(product, ring, CONSUMER, PDL)
    # Promoted sums leave no registers for a second tile, and split ones may have no tile to store.
    elif product.PROMOTE or product.out.descriptor is None or product.splits.partials is not None:
        _consume_in_order(product, ring, staging, CONSUMER, PDL)
    else:
        _consume_storing_behind(product, ring, staging, CONSUMER, PDL)
    if product.out.descriptor is not None:
        tma.store_wait(0)
