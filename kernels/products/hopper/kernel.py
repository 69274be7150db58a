"""The kernel, and the loop of its consumers over their tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
)

from tilefit.kernels.core.overlap import await_inputs
from tilefit.kernels.products.hopper.epilogue import finish, load_epilogue
from tilefit.kernels.products.hopper.mainloop import (
    FIRST,
    SECOND,
    await_turn,
    complete_sum,
    end_turn,
    promoted_pair,
    promoted_step,
    start_sum,
)
from tilefit.kernels.products.hopper.ring import advance, origin_of, produce, steps_of
from tilefit.kernels.products.tiling import SWAP_BELOW, prefetch_weights

PRODUCER_REGISTERS = gl.constexpr(40)


@gluon.jit
def _begin_piece(
    unit: gl.tensor,
    work: gl.tuple,
    vectors: gl.tuple,
    acc: gl.tensor,
    ROW: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tuple:
    """Its corner in the output, and what its epilogue reads."""
    SWAP: gl.constexpr = BLOCK_M < SWAP_BELOW
    m, n = origin_of(unit, work, BLOCK_M, BLOCK_N)
    m += 0 if SWAP else ROW
    n += ROW if SWAP else 0
    await_inputs(PDL)
    return m, n, load_epilogue(vectors, m, n, work, acc, SWAP)


@gluon.jit
def _consume(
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
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    SWAP: gl.constexpr = BLOCK_M < SWAP_BELOW
    PIECES: gl.constexpr = (BLOCK_N if SWAP else BLOCK_M) // 64
    WIDTH: gl.constexpr = BLOCK_M if SWAP else BLOCK_N
    TWO_PIECES: gl.constexpr = PIECES == 4
    PIECE: gl.constexpr = CONSUMER * (2 if TWO_PIECES else 1)
    ROW: gl.constexpr = 64 * PIECE
    # Triton has no int8 wgmma that is 256 wide.
    INSTRUCTION_WIDTH: gl.constexpr = min(WIDTH, 128) if ring[0].dtype == gl.int8 else WIDTH
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, INSTRUCTION_WIDTH, 256 // ring[0].dtype.primitive_bitwidth]
    )
    SUM: gl.constexpr = gl.int32 if ring[0].dtype == gl.int8 else gl.float32
    full = ring[4]
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    TURN: gl.constexpr = CONSUMER if PROMOTE and PIECES > 1 else None
    # A second part does not fit in the registers beside two pieces, or those of a lone consumer of wide tiles.
    PAIRS: gl.constexpr = not TWO_PIECES and (PIECES > 1 or WIDTH <= 64)
    if CONSUMER == SECOND:
        end_turn(TURN)
    part = gl.zeros((64, WIDTH), SUM, MMA)
    next_part = gl.zeros((64, WIDTH), SUM, MMA)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        first, end = steps_of(unit, work)
        if PROMOTE:
            m, n, loaded = _begin_piece(unit, work, vectors, part, ROW, BLOCK_M, BLOCK_N, PDL)
            acc = gl.zeros((64, WIDTH), SUM, MMA)
            second = gl.zeros((64, WIDTH), SUM, MMA)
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
                m, n, loaded = _begin_piece(unit, work, vectors, part, ROW, BLOCK_M, BLOCK_N, PDL)
            pending = start_sum(part, ring, slot, phase, ROW)
            if not SWAP:
                m, n, loaded = _begin_piece(unit, work, vectors, part, ROW, BLOCK_M, BLOCK_N, PDL)
            acc, slot, phase = complete_sum(pending, ring, slot, phase, end - first, ROW)
        finish(acc, m, n, loaded, vectors, output, staging, work, unit, PIECE, PIECES, SWAP)
        if TWO_PIECES:
            loaded = load_epilogue(vectors, m + 64, n, work, acc, SWAP)
            finish(second, m + 64, n, loaded, vectors, output, staging, work, unit, PIECE + 1, PIECES, SWAP)
    if CONSUMER == FIRST:
        await_turn(TURN)
    if not SWAP:
        tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        *("M", "N", "K", "stride_bn", "stride_om", "stride_sam", "stride_sak", "stride_sbn", "stride_sbk"),
        *("stride_bias", "stride_bias_rows", "units", "splits", "steps_per_split", "band", "prefetch_bytes"),
    ],
    do_not_specialize_on_alignment=["scale_a_ptr", "scale_b_ptr", "bias_ptr", "bias_rows_ptr", "out_ptr"],
)
def hopper_product_kernel(
    a_tma: tma.tensor_descriptor,  # [M, K]
    b_tma: tma.tensor_descriptor,  # [N, K]
    out_tma: tma.tensor_descriptor,  # [M, N]
    b_ptr: gl.tensor,
    out_ptr: gl.tensor,
    scale_a_ptr: gl.tensor,
    scale_b_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    bias_rows_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride_bn: gl.tensor,
    stride_om: gl.tensor,
    stride_sam: gl.tensor,
    stride_sak: gl.tensor,
    stride_sbn: gl.tensor,
    stride_sbk: gl.tensor,
    stride_bias: gl.tensor,
    stride_bias_rows: gl.tensor,
    units: gl.tensor,
    splits: gl.tensor,
    steps_per_split: gl.tensor,
    band: gl.tensor,
    prefetch_bytes: gl.tensor,
    PROMOTE: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    STAGES: gl.constexpr,
    STAGING: gl.constexpr,
    CONSUMERS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_tma.block_type.shape[0]
    BLOCK_N: gl.constexpr = b_tma.block_type.shape[0]
    BLOCK_K: gl.constexpr = a_tma.block_type.shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    work = (M, N, units, gl.cdiv(K, BLOCK_K), 1 if partials_ptr is None else splits, steps_per_split, band)

    if prefetch_bytes > 0:
        m0, n0 = origin_of(gl.program_id(0), work, BLOCK_M, BLOCK_N)
        first, end = steps_of(gl.program_id(0), work)
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        k_end = min(end * BLOCK_K, K)
        if m0 == 0:
            prefetch_weights(b_ptr, stride_bn, thread, n0, N, first * BLOCK_K, k_end, prefetch_bytes, BLOCK_N, PDL)

    a_ring = gl.allocate_shared_memory(a_tma.dtype, [STAGES, BLOCK_M, BLOCK_K], a_tma.layout)
    b_ring = gl.allocate_shared_memory(b_tma.dtype, [STAGES, BLOCK_N, BLOCK_K], b_tma.layout)
    scale_a_ring = gl.allocate_shared_memory(gl.float32, [STAGES, max(BLOCK_M, 32) if BLOCKWISE else 1], PLAIN)
    scale_b_ring = gl.allocate_shared_memory(gl.float32, [STAGES, 32 if BLOCKWISE else 1], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        # Each of the producer's threads arrives when its copies of the scales have landed.
        mbarrier.init(full.index(slot), count=33 if BLOCKWISE else 1)
        mbarrier.init(empty.index(slot), count=CONSUMERS)
    fence_async_shared()
    ring = (a_ring, b_ring, scale_a_ring, scale_b_ring, full, empty)
    scales = (scale_a_ptr, scale_b_ptr, stride_sam, stride_sak, stride_sbn, stride_sbk)
    vectors = (
        (None if BLOCKWISE else scale_a_ptr, stride_sam),
        (None if BLOCKWISE else scale_b_ptr, stride_sbn),
        (bias_ptr, stride_bias),
        (bias_rows_ptr, stride_bias_rows),
    )
    output = (out_tma, out_ptr, stride_om, partials_ptr, counters_ptr)
    if STAGING:
        staging = gl.allocate_shared_memory(out_tma.dtype, [STAGING, 64, 64], out_tma.layout)
        other_staging = gl.allocate_shared_memory(out_tma.dtype, [STAGING, 64, 64], out_tma.layout)
    else:
        staging, other_staging = full, full  # Unused: swapped tiles store straight from registers.

    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, PDL)),
                (produce, (a_tma, b_tma, ring, scales, work, BLOCKWISE, PDL)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, PDL)),
                (
                    _consume,
                    (ring, vectors, output, other_staging, work, SECOND, PROMOTE, BLOCKWISE, PDL),
                ),
                (produce, (a_tma, b_tma, ring, scales, work, BLOCKWISE, PDL)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
