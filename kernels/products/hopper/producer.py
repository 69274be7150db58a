"""The warp that fills the ring.

`ring` is (a, b, a's scales, b's scales, "full" barriers, "empty" barriers), each with one entry per stage.
`work` is (M, N, units, steps, splits, steps per split, band).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ...core.hopper import async_load, tma_load
from ...core.overlap import admit_kernel_behind, await_kernel_ahead_with, prefetch_runs
from ...gemm.ring import STEP_BYTES, advance
from ...gemm.tile_order import tile_origin


@gluon.jit
def origin_of(unit: gl.tensor, work: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tuple:
    M, N, _, _, splits, _, band = work
    return tile_origin(unit // splits, M, N, band, BLOCK_M, BLOCK_N)


@gluon.jit
def steps_of(unit: gl.tensor, work: gl.tuple) -> gl.tuple:
    _, _, _, steps, splits, steps_per_split, _ = work
    first = unit % splits * steps_per_split
    return first, min(first + steps_per_split, steps)


@gluon.jit
def prefetch_rows(
    weights: gl.tuple,
    n0: gl.tensor,
    N: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    ROWS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Starts the first bytes of some steps' weights on their way to L2. `weights` is (pointer, stride, K, bytes)."""
    b_ptr, stride_bn, K, prefetch_bytes = weights
    ITEM_BYTES: gl.constexpr = b_ptr.dtype.element_ty.primitive_bitwidth // 8
    rows = n0 + gl.arange(0, max(ROWS, 128), gl.BlockedLayout([1], [32], [4], [0]))
    size = min(prefetch_bytes, min(end * STEP_BYTES, K * ITEM_BYTES) - first * STEP_BYTES)
    pointers = b_ptr + rows.to(gl.int64) * stride_bn + first * (STEP_BYTES // ITEM_BYTES)
    prefetch_runs(pointers, gl.where(rows < min(n0 + ROWS, N), size, 0), PDL)


@gluon.jit
def produce(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    ring: gl.tuple,
    scales: gl.tuple,
    work: gl.tuple,
    admits_late: gl.tensor,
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
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for unit in range(gl.program_id(0), work[2], gl.num_programs(0)):
        m0, n0 = origin_of(unit, work, BLOCK_M, BLOCK_N)
        first, end = steps_of(unit, work)
        await_kernel_ahead_with(m0 | n0 | first | end, PDL)
        admitting = first
        if admits_late:
            admitting = end - 1 if unit + gl.num_programs(0) >= work[2] else -1
        for step in range(first, end):
            mbarrier.wait(empty.index(slot), phase)
            if step == admitting:
                admit_kernel_behind(PDL)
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
            slot, phase = advance(slot, phase, STAGES)
