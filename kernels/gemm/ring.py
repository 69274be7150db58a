"""A ring of shared-memory stages on Hopper: one warp fills them by TMA, and others multiply them.

Each stage has a barrier that says it is full, and one that says it is empty again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..core.hopper import sync_threads

PRODUCER_REGISTERS = gl.constexpr(40)
STEP_BYTES = gl.constexpr(128)
"""Of each row, in one stage."""


@gluon.jit
def init_barriers(ring: gl.tuple, CONSUMERS: gl.constexpr, BLOCKWISE: gl.constexpr) -> None:
    full, empty = ring[-2], ring[-1]
    STAGES: gl.constexpr = full.shape[0]
    for slot in gl.static_range(STAGES):
        # Each of the producer's threads arrives when its copies of the scales have landed.
        mbarrier.init(full.index(slot), count=33 if BLOCKWISE else 1)
        mbarrier.init(empty.index(slot), count=CONSUMERS)
    fence_async_shared()


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def release(empty: gl.shared_memory_descriptor, slot: gl.tensor) -> None:
    sync_threads()  # One thread arrives for the warpgroup, so all four warps must have finished with the stage.
    mbarrier.arrive(empty.index(slot))


@gluon.jit
def allocate_ring(descriptor: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    fence_async_shared()
    return full, empty
