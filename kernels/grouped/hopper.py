"""The Gluon product for groups of hundreds of rows on Hopper: one warp finds and loads tiles, two warpgroups multiply.

A group is cut into pieces of 64 rows, shared evenly among tiles of up to four. A tile costs what its live pieces do,
so programs take tiles from a counter rather than in a fixed turn.

`ring` is (pieces, weights, the pieces' scales, the weights' scale, places, "full" barriers, "empty" barriers).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..core.hopper import async_load, sync_threads, tma_load
from ..core.overlap import await_inputs
from ..formats.ue8m0 import unpack_scales
from ..gemm.ring import advance, init_barriers, release
from ..gemm.tile_order import tile_origin
from ..gemm.wgmma import FIRST, SECOND, promote, zero_sum
from .schedule import group_bounds, pick

PIECE = gl.constexpr(64)
PIECES = gl.constexpr(4)
WIDTH = gl.constexpr(128)
_FIELDS = gl.constexpr(4)
"""A tile's place is its slab, first row, number of rows and first column. No rows means that no tiles are left."""


@gluon.jit
def _post(places: gl.shared_memory_descriptor, slot: gl.tensor, place: gl.tuple) -> None:
    """Tells the consumers of a tile, beside its first step."""
    for i in gl.static_range(_FIELDS):
        places.index(slot * _FIELDS + i).store(
            gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [1], [0])) + place[i]
        )
    sync_threads()


@gluon.jit
def _field(ring: gl.tuple, number: gl.tensor) -> gl.tensor:
    return gl.max(ring[4].index(number).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _next_place(ring: gl.tuple, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    mbarrier.wait(ring[5].index(slot), phase)
    first = slot * _FIELDS
    return _field(ring, first), _field(ring, first + 1), _field(ring, first + 2), _field(ring, first + 3)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _produce(
    a_tma: tma.tensor_descriptor,
    w_tma: tma.tensor_descriptor,
    ring: gl.tuple,
    scales: gl.tuple,
    work: gl.tuple,
    SIZES: gl.constexpr,
    BLOCKWISE: gl.constexpr,
) -> None:
    a_ring, w_ring, scale_a_ring, scale_w_ring, places, full, empty = ring
    scale_a_ptr, scale_w_ptr, stride_sae, stride_sam, stride_sak, stride_swe, stride_swn, stride_swk = scales
    sizes_ptr, stride_sizes, tickets_ptr, groups, M, N, steps, band = work
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    tile, passed = gl.program_id(0), gl.to_tensor(0)
    # Each thread looks at one group, so that empty ones cost next to nothing.
    for first_group in range(0, groups, 32):
        index = first_group + gl.arange(0, 32, WARP)
        starts, ends = group_bounds(sizes_ptr, stride_sizes, index, groups, M, SIZES)
        tiles = gl.cdiv(ends - starts, PIECE * PIECES) * gl.cdiv(N, WIDTH)
        running_tiles = passed + gl.associative_scan(tiles, 0, _add)
        passed = gl.max(running_tiles, 0)
        while tile < passed:
            group = first_group + gl.sum((running_tiles <= tile).to(gl.int32), 0)
            start, end = pick(starts, index, group), pick(ends, index, group)
            pieces = gl.cdiv(end - start, PIECE)
            height = gl.cdiv(pieces, PIECES)
            slab = group * (SIZES == "masks")
            row, n0 = tile_origin(tile - pick(running_tiles - tiles, index, group), height, N, band, 1, WIDTH)
            taller = pieces % height
            m0 = start + (row * (pieces // height) + min(row, taller)) * PIECE
            rows = min((pieces // height + (row < taller)) * PIECE, end - m0)
            # Both consumers always multiply a piece.
            loaded = max(gl.cdiv(rows, PIECE), 2)
            for step in range(steps):
                mbarrier.wait(empty.index(slot), phase)
                arrived = full.index(slot)
                if step == 0:
                    _post(places, slot, (slab, m0, rows, n0))
                if BLOCKWISE:
                    # Unlike TMA, these copies take scales of any stride and any number of rows.
                    column = step // 4 if scale_a_ring.dtype == gl.int32 else step
                    offs_m = m0 + gl.minimum(gl.arange(0, PIECE * PIECES, WARP), rows - 1)
                    offsets = offs_m * stride_sam + (slab * stride_sae + column * stride_sak)
                    async_load(scale_a_ring.index(slot), scale_a_ptr + offsets)
                    block = group * stride_swe + n0 // WIDTH * stride_swn + step * stride_swk
                    async_load(scale_w_ring.index(slot), scale_w_ptr + (block + gl.zeros([32], gl.int32, WARP)))
                    async_copy.mbarrier_arrive(arrived, increment_count=False)
                for count in gl.static_range(2, PIECES + 1):
                    mbarrier.expect(
                        arrived, w_tma.block_type.nbytes + count * a_tma.block_type.nbytes, pred=loaded == count
                    )
                k0 = step * w_ring.shape[2]
                tma_load(w_tma, [group * N + n0, k0], arrived, w_ring.index(slot))
                for piece in gl.static_range(PIECES):
                    corner = [slab * M + m0 + piece * PIECE, k0]
                    tma_load(a_tma, corner, arrived, a_ring.index(slot * PIECES + piece), pred=piece < loaded)
                slot, phase = advance(slot, phase, full.shape[0])
            tile = gl.num_programs(0) + gl.atomic_add(tickets_ptr, 1, sem="relaxed")

    # Every finished tile drew one ticket, so whoever holds the last knows that no more will be drawn.
    if tile == gl.num_programs(0) + passed - 1:
        gl.store(tickets_ptr, 0)
    mbarrier.wait(empty.index(slot), phase)
    _post(places, slot, (0, 0, 0, 0))
    if BLOCKWISE:
        async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
    mbarrier.arrive(full.index(slot))


@gluon.jit
def _add_scaled(
    acc: gl.tensor,
    part: gl.tensor,
    ring: gl.tuple,
    slot: gl.tensor,
    step: gl.tensor,
    NUMBER: gl.constexpr,
    LAST: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Multiplies one piece of a stage into `part`, then adds that to `acc`, scaled."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    tokens, weights = ring[0].index(slot * PIECES + NUMBER), ring[1].index(slot).permute((1, 0))
    pending = warpgroup_mma(tokens, weights, part, use_acc=False, is_async=True)
    scales = unpack_scales(ring[2].index(slot).slice(NUMBER * PIECE, PIECE).load(ROWS), step)
    scales *= ring[3].index(slot).slice(0, 1).load(ROWS)
    part = warpgroup_mma_wait(0, (pending,))
    if LAST:
        release(ring[6], slot)
    return promote(acc, part, scales[:, None]), part


@gluon.jit
def _store(
    acc: gl.tensor, output: gl.tuple, staging: gl.shared_memory_descriptor, place: gl.tuple, NUMBER: gl.constexpr
) -> None:
    """TMA would write past the group's last row, so a piece goes through shared memory and masked stores."""
    out_ptr, stride_oe, stride_om, N = output
    slab, m0, rows, n0 = place
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = NUMBER * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, LAYOUT))[:, None]
    halves = gl.split(acc.to(out_ptr.dtype.element_ty).reshape(PIECE, 2, WIDTH // 2).permute(0, 2, 1))
    for half in gl.static_range(2):
        staging.store(halves[half])
        column = n0 + half * (WIDTH // 2) + gl.arange(0, WIDTH // 2, gl.SliceLayout(0, LAYOUT))[None, :]
        pointers = out_ptr + slab.to(gl.int64) * stride_oe + (m0 + row).to(gl.int64) * stride_om + column
        # The plan has checked what the compiler cannot see from here: that rows are whole, aligned runs of 16 bytes.
        pointers = gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, 8])
        gl.store(pointers, staging.load(LAYOUT), gl.max_constancy((row < rows) & (column < N), [1, 8]))


@gluon.jit
def _consume(
    ring: gl.tuple,
    output: gl.tuple,
    staging: gl.shared_memory_descriptor,
    steps: gl.tensor,
    CONSUMER: gl.constexpr,
    BLOCKWISE: gl.constexpr,
) -> None:
    """Takes every other piece of each tile."""
    full, empty = ring[5], ring[6]
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    place = _next_place(ring, slot, phase)
    while place[2] > 0:
        for two in gl.static_range(2):
            if (place[2] > (CONSUMER + 2) * PIECE) == (two == 1):
                acc = zero_sum(ring[0].dtype, WIDTH)
                second = zero_sum(ring[0].dtype, WIDTH)
                part = zero_sum(ring[0].dtype, WIDTH)
                for step in range(steps):
                    mbarrier.wait(full.index(slot), phase)
                    if BLOCKWISE:
                        acc, part = _add_scaled(acc, part, ring, slot, step, CONSUMER, two == 0)
                        if two:
                            second, part = _add_scaled(second, part, ring, slot, step, CONSUMER + 2, True)
                    else:
                        weights = ring[1].index(slot).permute((1, 0))
                        first = warpgroup_mma(ring[0].index(slot * PIECES + CONSUMER), weights, acc, is_async=True)
                        if two:
                            other = warpgroup_mma(
                                ring[0].index(slot * PIECES + CONSUMER + 2), weights, second, is_async=True
                            )
                            acc, second = warpgroup_mma_wait(0, (first, other))
                        else:
                            acc = warpgroup_mma_wait(0, (first,))
                        release(empty, slot)
                    slot, phase = advance(slot, phase, full.shape[0])
                _store(acc, output, staging, place, CONSUMER)
                if two:
                    _store(second, output, staging, place, CONSUMER + 2)
        place = _next_place(ring, slot, phase)


@gluon.jit(
    do_not_specialize=[
        *("groups", "M", "N", "steps", "band", "stride_oe", "stride_om", "stride_sizes"),
        *("stride_sae", "stride_sam", "stride_sak", "stride_swe", "stride_swn", "stride_swk"),
    ],
    do_not_specialize_on_alignment=["sizes_ptr", "scale_a_ptr", "scale_w_ptr"],
)
def hopper_rows_kernel(
    a_tma: tma.tensor_descriptor,  # [slabs · M, K]
    w_tma: tma.tensor_descriptor,  # [groups · N, K]
    out_ptr: gl.tensor,  # [slabs, M, N]
    sizes_ptr: gl.tensor,
    scale_a_ptr: gl.tensor,
    scale_w_ptr: gl.tensor,
    tickets_ptr: gl.tensor,
    groups: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    steps: gl.tensor,
    band: gl.tensor,
    stride_oe: gl.tensor,
    stride_om: gl.tensor,
    stride_sae: gl.tensor,
    stride_sam: gl.tensor,
    stride_sak: gl.tensor,
    stride_swe: gl.tensor,
    stride_swn: gl.tensor,
    stride_swk: gl.tensor,
    stride_sizes: gl.tensor,
    SIZES: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCKWISE: gl.constexpr = scale_a_ptr is not None
    BLOCK_K: gl.constexpr = a_tma.block_type.shape[1]
    SCALE: gl.constexpr = scale_a_ptr.dtype.element_ty if BLOCKWISE else gl.float32
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    CHUNK: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    ring = (
        gl.allocate_shared_memory(a_tma.dtype, [STAGES * PIECES, PIECE, BLOCK_K], a_tma.layout),
        gl.allocate_shared_memory(w_tma.dtype, [STAGES, WIDTH, BLOCK_K], w_tma.layout),
        gl.allocate_shared_memory(SCALE, [STAGES, PIECE * PIECES], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, 32], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES * _FIELDS, 1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    staging = gl.allocate_shared_memory(out_ptr.dtype.element_ty, [PIECE, WIDTH // 2], CHUNK)
    other_staging = gl.allocate_shared_memory(out_ptr.dtype.element_ty, [PIECE, WIDTH // 2], CHUNK)
    init_barriers(ring, 2, BLOCKWISE)
    output = (out_ptr, stride_oe, stride_om, N)
    scales = (scale_a_ptr, scale_w_ptr, stride_sae, stride_sam, stride_sak, stride_swe, stride_swn, stride_swk)
    work = (sizes_ptr, stride_sizes, tickets_ptr, groups, M, N, steps, band)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consume, (ring, output, staging, steps, FIRST, BLOCKWISE)),
            (_consume, (ring, output, other_staging, steps, SECOND, BLOCKWISE)),
            (_produce, (a_tma, w_tma, ring, scales, work, SIZES, BLOCKWISE)),
        ],
        [4, 1],
        [232, 40],
    )
