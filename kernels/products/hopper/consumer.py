"""A consumer's loop over its tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...core.overlap import await_kernel_ahead
from ...gemm.ring import advance
from ...gemm.tile_order import SWAP_BELOW
from ...gemm.wgmma import FIRST, SECOND, zero_sum
from .epilogue import finish, load_epilogue, scaled, store_chunk
from .mainloop import await_turn, continue_sum, end_sum, end_turn, promoted_pair, promoted_step, start_sum
from .producer import origin_of, prefetch_rows, steps_of


@gluon.jit
def _begin_piece(
    unit: gl.tensor,
    ring: gl.tuple,
    work: gl.tuple,
    vectors: gl.tuple,
    acc: gl.tensor,
    ROW: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tuple:
    """Its corner in the output, and what its epilogue reads."""
    SWAP: gl.constexpr = ring[0].shape[1] < SWAP_BELOW
    m, n = origin_of(unit, work, ring[0].shape[1], ring[1].shape[1])
    m += 0 if SWAP else ROW
    n += ROW if SWAP else 0
    await_kernel_ahead(PDL)
    return m, n, load_epilogue(vectors, m, n, work, acc, SWAP)


@gluon.jit
def _consume_in_order(
    ring: gl.tuple,
    vectors: gl.tuple,
    output: gl.tuple,
    staging: gl.shared_memory_descriptor,
    work: gl.tuple,
    CONSUMER: gl.constexpr,
    PROMOTE: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Stores each tile before it starts the next."""
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    SWAP: gl.constexpr = BLOCK_M < SWAP_BELOW
    PIECES: gl.constexpr = (BLOCK_N if SWAP else BLOCK_M) // 64
    WIDTH: gl.constexpr = BLOCK_M if SWAP else BLOCK_N
    TWO_PIECES: gl.constexpr = PIECES == 4
    PIECE: gl.constexpr = CONSUMER * (2 if TWO_PIECES else 1)
    ROW: gl.constexpr = 64 * PIECE
    full = ring[4]
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    TURN: gl.constexpr = CONSUMER if PROMOTE and PIECES > 1 else None
    # A second part does not fit in the registers beside two pieces, or those of a lone consumer of wide tiles.
    PAIRS: gl.constexpr = not TWO_PIECES and (PIECES > 1 or WIDTH <= 64)
    if CONSUMER == SECOND:
        end_turn(TURN)
    part = zero_sum(ring[0].dtype, WIDTH)
    next_part = zero_sum(ring[0].dtype, WIDTH)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        first, end = steps_of(unit, work)
        if PROMOTE:
            m, n, loaded = _begin_piece(unit, ring, work, vectors, part, ROW, PDL)
            acc = zero_sum(ring[0].dtype, WIDTH)
            second = zero_sum(ring[0].dtype, WIDTH)
            if PAIRS:
                for _ in range((end - first) // 2):
                    acc, part, next_part, slot, phase = promoted_pair(
                        acc, part, next_part, ring, slot, phase, ROW, BLOCKWISE, TURN
                    )
            for _ in range((end - first) % 2 if PAIRS else end - first):
                mbarrier.wait(full.index(slot), phase)
                acc, part = promoted_step(acc, part, ring, slot, ROW, BLOCKWISE, TURN, not TWO_PIECES)
                if TWO_PIECES:
                    second, part = promoted_step(second, part, ring, slot, ROW + 64, BLOCKWISE, TURN, True)
                slot, phase = advance(slot, phase, full.shape[0])
        else:
            if SWAP:
                m, n, loaded = _begin_piece(unit, ring, work, vectors, part, ROW, PDL)
            pending = start_sum(part, ring, slot, phase, ROW)
            if not SWAP:
                m, n, loaded = _begin_piece(unit, ring, work, vectors, part, ROW, PDL)
            pending, slot, phase = continue_sum(pending, ring, slot, phase, end - first - 1, ROW)
            acc, slot, phase = end_sum(pending, ring, slot, phase)
        finish(acc, m, n, loaded, vectors, output, staging, work, unit, PIECE, PIECES, SWAP)
        if TWO_PIECES:
            loaded = load_epilogue(vectors, m + 64, n, work, acc, SWAP)
            finish(second, m + 64, n, loaded, vectors, output, staging, work, unit, PIECE + 1, PIECES, SWAP)
    if CONSUMER == FIRST:
        await_turn(TURN)


@gluon.jit
def _consume_storing_behind(
    ring: gl.tuple,
    vectors: gl.tuple,
    out_tma: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    work: gl.tuple,
    CONSUMER: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Keeps each rounded tile in registers, and stores it chunk by chunk while the tensor cores work on the next."""
    WIDTH: gl.constexpr = ring[1].shape[1]
    CHUNKS: gl.constexpr = WIDTH // staging.shape[2]
    ROW: gl.constexpr = 64 * CONSUMER
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    unused = zero_sum(ring[0].dtype, WIDTH)
    held, held_m, held_n = unused.to(out_tma.dtype), gl.to_tensor(0), gl.to_tensor(0)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        pending = start_sum(unused, ring, slot, phase, ROW)
        for chunk in gl.static_range(CHUNKS):
            if unit != gl.program_id(0):
                store_chunk(held, out_tma, staging, held_m, held_n, 0, chunk)
            if chunk == CHUNKS - 1:
                m, n, loaded = _begin_piece(unit, ring, work, vectors, unused, ROW, PDL)
            pending, slot, phase = continue_sum(pending, ring, slot, phase, (work[3] - 1 + chunk) // CHUNKS, ROW)
        acc, slot, phase = end_sum(pending, ring, slot, phase)
        held, held_m, held_n = scaled(acc, loaded, vectors, out_tma.dtype, False), m, n
    for chunk in gl.static_range(CHUNKS):
        store_chunk(held, out_tma, staging, held_m, held_n, 0, chunk)


@gluon.jit
def consume(
    ring: gl.tuple,
    weights: gl.tuple,
    vectors: gl.tuple,
    output: gl.tuple,
    staging: gl.shared_memory_descriptor,
    work: gl.tuple,
    CONSUMER: gl.constexpr,
    PROMOTE: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    if CONSUMER == FIRST and weights[3] > 0:
        m0, n0 = origin_of(gl.program_id(0), work, BLOCK_M, BLOCK_N)
        first, end = steps_of(gl.program_id(0), work)
        if m0 == 0:
            prefetch_rows(weights, n0, work[1], first, end, BLOCK_N, PDL)
    # Promoted sums leave no registers for a second tile, and split ones may have no tile to store.
    if PROMOTE or BLOCK_M < SWAP_BELOW or output[3] is not None:
        _consume_in_order(ring, vectors, output, staging, work, CONSUMER, PROMOTE, BLOCKWISE, PDL)
    else:
        _consume_storing_behind(ring, vectors, output[0], staging, work, CONSUMER, PDL)
    if BLOCK_M >= SWAP_BELOW:
        tma.store_wait(0)
