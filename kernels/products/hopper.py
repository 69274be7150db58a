"""The Gluon product for Hopper: one warp feeds a ring of shared-memory stages, and one or two warpgroups multiply.

Each consumer takes its own rows of the left operand, so one's scaling and epilogue overlap the other's wgmma.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilefit.kernels.core.hopper import async_load, sync_threads, tma_load, tma_store
from tilefit.kernels.core.overlap import admit_kernel_behind, await_kernel_ahead
from tilefit.kernels.products.tiling import SWAP_BELOW, prefetch_weights, sum_partials, tile_origin

PRODUCER_REGISTERS = gl.constexpr(40)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def _unit_of_work(
    unit: gl.tensor, work: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Its tile's first row and column, and the range of its steps."""
    M, N, _, steps, splits, steps_per_split, band = work
    m0, n0 = tile_origin(unit // splits, M, N, band, BLOCK_M, BLOCK_N)
    first = unit % splits * steps_per_split
    return m0, n0, first, min(first + steps_per_split, steps)


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _produce(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    ring: gl.tuple,
    scales: gl.tuple,
    work: gl.tuple,
    warmed: gl.shared_memory_descriptor,
    prefetches: gl.tensor,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    a_ring, b_ring, scale_a_ring, scale_b_ring, full, empty = ring
    scale_a_ptr, scale_b_ptr, stride_sam, stride_sak, stride_sbn, stride_sbk = scales
    STAGES: gl.constexpr = a_ring.shape[0]
    BLOCK_M: gl.constexpr = a_ring.shape[1]
    BLOCK_N: gl.constexpr = b_ring.shape[1]
    BLOCK_K: gl.constexpr = a_ring.shape[2]
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    if prefetches:
        # Loading from past the last row reads nothing but the descriptors, which are then cached for the real loads.
        mbarrier.expect(warmed, a_tma.block_type.nbytes + b_tma.block_type.nbytes)
        tma_load(a_tma, [work[0], 0], warmed, a_ring.index(0))
        tma_load(b_tma, [work[1], 0], warmed, b_ring.index(0))
        mbarrier.wait(warmed, 0)
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        m0, n0, first, end = _unit_of_work(unit, work, BLOCK_M, BLOCK_N)
        await_kernel_ahead(PDL)
        if not prefetches:
            admit_kernel_behind(PDL)
        for step in range(first, end):
            mbarrier.wait(empty.index(slot), phase)
            arrived = full.index(slot)
            if BLOCKWISE:
                # Unlike TMA, these copies take scales of any stride and any number of rows.
                rows = gl.minimum(m0 + gl.arange(0, scale_a_ring.shape[1], WARP), work[0] - 1)
                block = n0 // 128 * stride_sbn + step * stride_sbk + gl.zeros([32], gl.int32, WARP)
                async_load(scale_a_ring.index(slot), scale_a_ptr + (rows * stride_sam + step * stride_sak))
                async_load(scale_b_ring.index(slot), scale_b_ptr + block)
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            mbarrier.expect(arrived, a_tma.block_type.nbytes + b_tma.block_type.nbytes)
            tma_load(b_tma, [n0, step * BLOCK_K], arrived, b_ring.index(slot))
            tma_load(a_tma, [m0, step * BLOCK_K], arrived, a_ring.index(slot))
            slot, phase = _advance(slot, phase, STAGES)
    admit_kernel_behind(PDL)


@gluon.jit
def _release(empty: gl.shared_memory_descriptor, slot: gl.tensor, pred: gl.tensor) -> None:
    sync_threads()  # One thread arrives for the warpgroup, so all four warps must have finished with the stage.
    mbarrier.arrive(empty.index(slot), pred=pred)


@gluon.jit
def _operands(ring: gl.tuple, slot: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    SWAP: gl.constexpr = ring[0].shape[1] < SWAP_BELOW
    return ring[1 if SWAP else 0].index(slot).slice(ROW, ROWS), ring[0 if SWAP else 1].index(slot).permute((1, 0))


@gluon.jit
def _accumulate(
    acc: gl.tensor, ring: gl.tuple, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, ROW: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Sums in the tensor cores. Each step's wgmma is queued while the one before still runs."""
    full, empty = ring[4], ring[5]
    STAGES: gl.constexpr = full.shape[0]
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        left, right = _operands(ring, slot, ROW, acc.shape[0])
        acc = warpgroup_mma_wait(1, (warpgroup_mma(left, right, acc, is_async=True),))
        _release(empty, gl.where(slot == 0, STAGES, slot) - 1, step > 0)
        slot, phase = _advance(slot, phase, STAGES)
    acc = warpgroup_mma_wait(0, (acc,))
    _release(empty, gl.where(slot == 0, STAGES, slot) - 1, True)
    return acc, slot, phase


@gluon.jit
def _await_turn(CONSUMER: gl.constexpr) -> None:
    """Consumers that issue together also wait together, and leave the tensor cores idle. So they take turns."""
    if CONSUMER is not None:
        # Triton's own named barriers stay below 8.
        BARRIER: gl.constexpr = "bar.sync 8, 256; // $0" if CONSUMER == FIRST else "bar.sync 9, 256; // $0"
        gl.inline_asm_elementwise(BARRIER, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _end_turn(CONSUMER: gl.constexpr) -> None:
    if CONSUMER is not None:
        BARRIER: gl.constexpr = "bar.arrive 9, 256; // $0" if CONSUMER == FIRST else "bar.arrive 8, 256; // $0"
        gl.inline_asm_elementwise(BARRIER, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _step_scale(
    acc: gl.tensor, ring: gl.tuple, slot: gl.tensor, ROW: gl.constexpr, BLOCKWISE: gl.constexpr
) -> gl.tensor:
    if BLOCKWISE:
        SWAP: gl.constexpr = ring[0].shape[1] < SWAP_BELOW
        TOKENS: gl.constexpr = gl.SliceLayout(0 if SWAP else 1, acc.type.layout)
        scales = ring[2].index(slot).slice(0 if SWAP else ROW, acc.shape[1] if SWAP else 64).load(TOKENS)
        scale = gl.expand_dims(scales * ring[3].index(slot).slice(0, 1).load(TOKENS), 0 if SWAP else 1)
    else:
        scale = gl.full(acc.shape, 1.0, gl.float32, acc.type.layout)
    return scale


@gluon.jit
def _promote(acc: gl.tensor, part: gl.tensor, scale: gl.tensor) -> gl.tensor:
    # Being impure keeps the multiply-add ahead of the next wgmma. Otherwise one more part stays live, and spills.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [part, scale, acc], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _promoted_step(
    acc: gl.tensor,
    part: gl.tensor,
    ring: gl.tuple,
    slot: gl.tensor,
    ROW: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    TURN: gl.constexpr,
    LAST: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Multiplies 64 rows of a stage into `part`, then adds that to `acc` in fp32, scaled."""
    left, right = _operands(ring, slot, ROW, 64)
    _await_turn(TURN)
    pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
    _end_turn(TURN)
    scale = _step_scale(acc, ring, slot, ROW, BLOCKWISE)
    part = warpgroup_mma_wait(0, (pending,))
    if LAST:
        _release(ring[5], slot, True)
    return _promote(acc, part, scale), part


@gluon.jit
def _promoted_pair(
    acc: gl.tensor,
    part: gl.tensor,
    next_part: gl.tensor,
    ring: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    ROW: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    TURN: gl.constexpr,
) -> gl.tuple:
    """Two steps at once: the first is promoted while the second is multiplied."""
    full, empty = ring[4], ring[5]
    next_slot, next_phase = _advance(slot, phase, full.shape[0])
    mbarrier.wait(full.index(slot), phase)
    mbarrier.wait(full.index(next_slot), next_phase)
    left, right = _operands(ring, slot, ROW, 64)
    next_left, next_right = _operands(ring, next_slot, ROW, 64)
    _await_turn(TURN)
    pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
    next_pending = warpgroup_mma(next_left, next_right, next_part, use_acc=False, is_async=True)
    _end_turn(TURN)
    scale = _step_scale(acc, ring, slot, ROW, BLOCKWISE)
    next_scale = _step_scale(acc, ring, next_slot, ROW, BLOCKWISE)
    part = warpgroup_mma_wait(1, (pending,))
    _release(empty, slot, True)
    acc = _promote(acc, part, scale)
    next_part = warpgroup_mma_wait(0, (next_pending,))
    _release(empty, next_slot, True)
    slot, phase = _advance(next_slot, next_phase, full.shape[0])
    return _promote(acc, next_part, next_scale), part, next_part, slot, phase


@gluon.jit
def _load_vector(
    vector: gl.tuple, start: gl.tensor, size: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    pointer, stride = vector
    if pointer is None:
        values = gl.zeros([COUNT], gl.float32, LAYOUT)
    else:
        values = gl.load(pointer + gl.minimum(start + gl.arange(0, COUNT, LAYOUT), size - 1).to(gl.int64) * stride)
    return values


@gluon.jit
def _load_epilogue(
    vectors: gl.tuple, m: gl.tensor, n: gl.tensor, work: gl.tuple, acc: gl.tensor, SWAP: gl.constexpr
) -> gl.tuple:
    """Scales and bias, fetched before the main loop. Those along the accumulator's columns take few registers."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    M_AXIS: gl.constexpr = 1 if SWAP else 0
    return (
        _load_vector(vectors[0], m, work[0], acc.shape[M_AXIS], SPREAD if SWAP else ROWS),
        _load_vector(vectors[1], n, work[1], acc.shape[1 - M_AXIS], ROWS if SWAP else SPREAD),
        _load_vector(vectors[2], n, work[1], acc.shape[1 - M_AXIS], ROWS if SWAP else SPREAD),
        _load_vector(vectors[3], m, work[0], acc.shape[M_AXIS], SPREAD if SWAP else ROWS),
    )


@gluon.jit
def _along(values: gl.tensor, acc: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.convert_layout(values.to(gl.float32), gl.SliceLayout(1 - AXIS, acc.type.layout)), 1 - AXIS)


@gluon.jit
def _store_chunks(
    out: gl.tensor,
    out_tma: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    CHUNK: gl.constexpr,
) -> None:
    """Stores 64 columns at a time, through a ring of staging buffers."""
    WIDTH: gl.constexpr = out.shape[1]
    if WIDTH > 64:
        low, high = gl.split(out.reshape(64, 2, WIDTH // 2).permute(0, 2, 1))
        _store_chunks(low, out_tma, staging, m, n, CHUNK)
        _store_chunks(high, out_tma, staging, m, n + WIDTH // 2, CHUNK + WIDTH // 128)
    else:
        buffer = staging.index(CHUNK % staging.shape[0])
        tma.store_wait(staging.shape[0] - 1)
        buffer.store(out)
        fence_async_shared()
        tma_store(out_tma, [m, n], buffer)


@gluon.jit
def _finish(
    acc: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    loaded: gl.tuple,
    vectors: gl.tuple,
    output: gl.tuple,
    staging: gl.shared_memory_descriptor,
    work: gl.tuple,
    unit: gl.tensor,
    PIECE: gl.constexpr,
    PIECES: gl.constexpr,
    SWAP: gl.constexpr,
) -> None:
    """Completes one of a tile's pieces of 64 left rows, whose corner in the output is `(m, n)`."""
    out_tma, out_ptr, stride_om, partials_ptr, counters_ptr = output
    M_AXIS: gl.constexpr = 1 if SWAP else 0
    WIDTH: gl.constexpr = acc.shape[1]
    rows = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))[None, :]
    offs_m = m + (columns if SWAP else rows)
    finishes = True
    if partials_ptr is not None:
        splits = work[4]
        piece = unit // splits * PIECES + PIECE
        # In the accumulator's own order, so that a warp's accesses are contiguous.
        within = columns // 8 * 512 + rows * 8 + columns % 8
        partials = partials_ptr + piece.to(gl.int64) * splits * (64 * WIDTH) + within
        live = (m + (columns // 8 * 8 if SWAP else rows)) < work[0]
        gl.store(partials + unit % splits * (64 * WIDTH), acc, live)
        sync_threads()
        finishes = gl.atomic_add(counters_ptr + piece, 1) == splits - 1
    if finishes:
        if partials_ptr is not None:
            gl.store(counters_ptr + piece, 0)
            acc = sum_partials(partials, live, splits, 64 * WIDTH)
        out = acc.to(gl.float32)
        if vectors[0][0] is not None:
            out = out * _along(loaded[0], acc, M_AXIS) * _along(loaded[1], acc, 1 - M_AXIS)
        if vectors[3][0] is not None:
            out -= _along(loaded[2], acc, 1 - M_AXIS) * _along(loaded[3], acc, M_AXIS)
        elif vectors[2][0] is not None:
            out += _along(loaded[2], acc, 1 - M_AXIS)
        rounded = out.to(out_ptr.dtype.element_ty)
        if SWAP:
            gl.store(
                out_ptr + offs_m.to(gl.int64) * stride_om + n + rows, rounded, (offs_m < work[0]) & (n + rows < work[1])
            )
        else:
            _store_chunks(rounded, out_tma, staging, m, n, PIECE * (WIDTH // 64))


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
    TAKE_TURNS: gl.constexpr,
    PAIRS: gl.constexpr,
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
    TURN: gl.constexpr = CONSUMER if TAKE_TURNS else None
    if CONSUMER == SECOND:
        _end_turn(TURN)
    part = gl.zeros((64, WIDTH), SUM, MMA)
    next_part = gl.zeros((64, WIDTH), SUM, MMA)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        m, n, first, end = _unit_of_work(unit, work, BLOCK_M, BLOCK_N)
        m += 0 if SWAP else ROW
        n += ROW if SWAP else 0
        acc = gl.zeros((64, WIDTH), SUM, MMA)
        second = gl.zeros((64, WIDTH), SUM, MMA)
        await_kernel_ahead(PDL)
        loaded = _load_epilogue(vectors, m, n, work, acc, SWAP)
        if PROMOTE:
            if PAIRS:
                for _ in range((end - first) // 2):
                    acc, part, next_part, slot, phase = _promoted_pair(
                        acc, part, next_part, ring, slot, phase, ROW, BLOCKWISE, TURN
                    )
            for _ in range((end - first) % 2 if PAIRS else end - first):
                mbarrier.wait(full.index(slot), phase)
                acc, part = _promoted_step(acc, part, ring, slot, ROW, BLOCKWISE, TURN, not TWO_PIECES)
                if TWO_PIECES:
                    second, part = _promoted_step(second, part, ring, slot, ROW + 64, BLOCKWISE, TURN, True)
                slot, phase = _advance(slot, phase, full.shape[0])
        else:
            acc, slot, phase = _accumulate(acc, ring, slot, phase, end - first, ROW)
        _finish(acc, m, n, loaded, vectors, output, staging, work, unit, PIECE, PIECES, SWAP)
        if TWO_PIECES:
            loaded = _load_epilogue(vectors, m + 64, n, work, acc, SWAP)
            _finish(second, m + 64, n, loaded, vectors, output, staging, work, unit, PIECE + 1, PIECES, SWAP)
    if CONSUMER == FIRST:
        _await_turn(TURN)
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
    TAKE_TURNS: gl.constexpr,
    PAIRS: gl.constexpr,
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
    work = (M, N, units, gl.cdiv(K, BLOCK_K), splits, steps_per_split, band)

    m0, n0, first, end = _unit_of_work(gl.program_id(0), work, BLOCK_M, BLOCK_N)
    if m0 == 0:
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        k_end = min(end * BLOCK_K, K)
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
    warmed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(warmed, count=1)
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
                (_consume, (ring, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, TAKE_TURNS, PAIRS, PDL)),
                (_produce, (a_tma, b_tma, ring, scales, work, warmed, prefetch_bytes > 0, BLOCKWISE, PDL)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, TAKE_TURNS, PAIRS, PDL)),
                (
                    _consume,
                    (ring, vectors, output, other_staging, work, SECOND, PROMOTE, BLOCKWISE, TAKE_TURNS, PAIRS, PDL),
                ),
                (_produce, (a_tma, b_tma, ring, scales, work, warmed, prefetch_bytes > 0, BLOCKWISE, PDL)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
