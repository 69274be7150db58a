"""How a consumer multiplies the ring's stages: in one long sum, or promoted to fp32 at every step."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ...gemm.ring import advance, release
from ...gemm.tile_order import SWAP_BELOW
from ...gemm.wgmma import FIRST, promote


@gluon.jit
def _operands(ring: gl.tuple, slot: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    SWAP: gl.constexpr = ring[0].shape[1] < SWAP_BELOW
    return ring[1 if SWAP else 0].index(slot).slice(ROW, ROWS), ring[0 if SWAP else 1].index(slot).permute((1, 0))


@gluon.jit
def await_turn(CONSUMER: gl.constexpr) -> None:
    """Consumers that issue together also wait together, and leave the tensor cores idle. So they take turns."""
    if CONSUMER is not None:
        # Triton's own named barriers stay below 8.
        BARRIER: gl.constexpr = "bar.sync 8, 256; // $0" if CONSUMER == FIRST else "bar.sync 9, 256; // $0"
        gl.inline_asm_elementwise(BARRIER, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def end_turn(CONSUMER: gl.constexpr) -> None:
    if CONSUMER is not None:
        BARRIER: gl.constexpr = "bar.arrive 9, 256; // $0" if CONSUMER == FIRST else "bar.arrive 8, 256; // $0"
        gl.inline_asm_elementwise(BARRIER, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_sum(acc: gl.tensor, ring: gl.tuple, slot: gl.tensor, phase: gl.tensor, ROW: gl.constexpr) -> gl.tuple:
    """Queues a tile's first step, which overwrites `acc`."""
    mbarrier.wait(ring[4].index(slot), phase)
    left, right = _operands(ring, slot, ROW, 64)
    return warpgroup_mma(left, right, acc, use_acc=False, is_async=True)


@gluon.jit
def continue_sum(
    pending: gl.tensor,
    ring: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    ROW: gl.constexpr,
) -> gl.tuple:
    """Sums in the tensor cores, queueing each step while the one before runs. The last is left running."""
    full, empty = ring[4], ring[5]
    for _ in range(steps):
        next_slot, phase = advance(slot, phase, full.shape[0])
        mbarrier.wait(full.index(next_slot), phase)
        left, right = _operands(ring, next_slot, ROW, 64)
        pending = warpgroup_mma(left, right, pending, is_async=True)
        warpgroup_mma_wait(1, (pending,))
        release(empty, slot)
        slot = next_slot
    return pending, slot, phase


@gluon.jit
def end_sum(pending: gl.tensor, ring: gl.tuple, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    acc = warpgroup_mma_wait(0, (pending,))
    release(ring[5], slot)
    slot, phase = advance(slot, phase, ring[4].shape[0])
    return acc, slot, phase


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
def promoted_step(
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
    await_turn(TURN)
    pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
    end_turn(TURN)
    scale = _step_scale(acc, ring, slot, ROW, BLOCKWISE)
    part = warpgroup_mma_wait(0, (pending,))
    if LAST:
        release(ring[5], slot)
    return promote(acc, part, scale), part


@gluon.jit
def promoted_pair(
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
    next_slot, next_phase = advance(slot, phase, full.shape[0])
    mbarrier.wait(full.index(slot), phase)
    left, right = _operands(ring, slot, ROW, 64)
    next_left, next_right = _operands(ring, next_slot, ROW, 64)
    await_turn(TURN)
    pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
    mbarrier.wait(full.index(next_slot), next_phase)
    next_pending = warpgroup_mma(next_left, next_right, next_part, use_acc=False, is_async=True)
    end_turn(TURN)
    scale = _step_scale(acc, ring, slot, ROW, BLOCKWISE)
    next_scale = _step_scale(acc, ring, next_slot, ROW, BLOCKWISE)
    part = warpgroup_mma_wait(1, (pending,))
    release(empty, slot)
    acc = promote(acc, part, scale)
    next_part = warpgroup_mma_wait(0, (next_pending,))
    release(empty, next_slot)
    slot, phase = advance(next_slot, next_phase, full.shape[0])
    return promote(acc, next_part, next_scale), part, next_part, slot, phase
