"""How a consumer multiplies stages of plain weights: in one long sum, or promoted to fp32 at every step.

`ROW` is the first of the 64 rows that it takes of the left operand, and `HALF` the half of gated weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...formats.ue8m0 import unpack_scales
from ..product import Product
from ..tile import SWAP_BELOW
from .kernel import FIRST
from .stages import Cursor, Ring, advance, await_full, release


@gluon.jit
def zero_sum(ring: Ring, WIDTH: gl.constexpr, ROWS: gl.constexpr = 64) -> gl.tensor:
    EXACT: gl.constexpr = ring.tokens.dtype == gl.int8
    # Triton has no int8 wgmma that is 256 wide.
    INSTRUCTION: gl.constexpr = [16, min(WIDTH, 128) if EXACT else WIDTH, 256 // ring.tokens.dtype.primitive_bitwidth]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], INSTRUCTION)
    return gl.zeros((ROWS, WIDTH), gl.int32 if EXACT else gl.float32, MMA)


@gluon.jit
def wait_for(RUNNING: gl.constexpr, pending: gl.tuple) -> gl.tuple:
    """Until at most so many wgmma still run. Gluon's own wait gives no tuple for a single sum."""
    sums = warpgroup_mma_wait(RUNNING, pending)
    return (sums,) if len(pending) == 1 else sums


@gluon.jit
def operands(ring: Ring, slot: gl.tensor, ROW: gl.constexpr, HALF: gl.constexpr = 0) -> gl.tuple:
    PIECE: gl.constexpr = ring.tokens.shape[1]
    PIECES: gl.constexpr = ring.tokens.shape[0] // ring.full.shape[0]
    weights = ring.weights[HALF].index(slot)
    if PIECE < SWAP_BELOW:
        left, right = weights.slice(ROW, 64), ring.tokens.index(slot)
    else:
        left, right = ring.tokens.index(slot * PIECES + ROW // PIECE).slice(ROW % PIECE, 64), weights
    return left, right.permute((1, 0))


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
def start_sum(acc: gl.tensor, ring: Ring, cursor: Cursor, ROW: gl.constexpr) -> gl.tensor:
    """Queues a tile's first step, which overwrites `acc`."""
    await_full(ring, cursor)
    return warpgroup_mma(*operands(ring, cursor.slot, ROW), acc, use_acc=False, is_async=True)


@gluon.jit
def continue_sum(pending: gl.tensor, ring: Ring, cursor: Cursor, steps: gl.tensor, ROW: gl.constexpr) -> gl.tuple:
    """Sums in the tensor cores, queueing each step while the one before runs. The last is left running."""
    for _ in range(steps):
        following = advance(ring, cursor)
        await_full(ring, following)
        pending = warpgroup_mma(*operands(ring, following.slot, ROW), pending, is_async=True)
        warpgroup_mma_wait(1, (pending,))
        release(ring, cursor.slot)
        cursor = following
    return pending, cursor


@gluon.jit
def end_sum(pending: gl.tensor, ring: Ring, cursor: Cursor) -> tuple[gl.tensor, Cursor]:
    acc = warpgroup_mma_wait(0, (pending,))
    release(ring, cursor.slot)
    return acc, advance(ring, cursor)


@gluon.jit
def _promote(acc: gl.tensor, part: gl.tensor, scale: gl.tensor) -> gl.tensor:
    # Being impure keeps the multiply-add ahead of the next wgmma. Otherwise one more part stays live, and spills.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [part, scale, acc], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _scale(
    product: Product,
    acc: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    step: gl.tensor,
    ROW: gl.constexpr,
    HALF: gl.constexpr = 0,
) -> gl.tensor:
    if product.SEGMENT:
        SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
        TOKENS: gl.constexpr = gl.SliceLayout(0 if SWAP else 1, acc.type.layout)
        scales = ring.token_scales.index(slot).slice(0 if SWAP else ROW, acc.shape[1] if SWAP else 64).load(TOKENS)
        scales = unpack_scales(scales, step) * ring.weight_scales.index(slot).slice(HALF, 1).load(TOKENS)
        scale = gl.expand_dims(scales, 0 if SWAP else 1)
    else:
        scale = gl.full(acc.shape, 1.0, gl.float32, acc.type.layout)
    return scale


@gluon.jit
def promoted_step(
    product: Product,
    sums: gl.tuple,
    part: gl.tensor,
    ring: Ring,
    cursor: Cursor,
    step: gl.tensor,
    ROW: gl.constexpr,
    APART: gl.constexpr,
    TURN: gl.constexpr,
) -> gl.tuple:
    """For each of `sums`, whose rows are `APART`, multiplies a stage into `part` and adds that in fp32, scaled.

    Gated sums are of the weights' two halves.
    """
    await_full(ring, cursor)
    added: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        left, right = operands(ring, cursor.slot, ROW + i * APART, i % len(ring.weights))
        await_turn(TURN)
        pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
        end_turn(TURN)
        scale = _scale(product, part, ring, cursor.slot, step, ROW + i * APART, i % len(ring.weights))
        part = warpgroup_mma_wait(0, (pending,))
        if i == len(sums) - 1:
            release(ring, cursor.slot)
        added += (_promote(sums[i], part, scale),)
    return added, part, advance(ring, cursor)


@gluon.jit
def promoted_pair(
    product: Product,
    acc: gl.tensor,
    parts: gl.tuple,
    ring: Ring,
    cursor: Cursor,
    step: gl.tensor,
    ROW: gl.constexpr,
    TURN: gl.constexpr,
) -> gl.tuple:
    """Two steps at once: the first is promoted while the second is multiplied."""
    following = advance(ring, cursor)
    await_full(ring, cursor)
    these, those = operands(ring, cursor.slot, ROW), operands(ring, following.slot, ROW)
    await_turn(TURN)
    pending = warpgroup_mma(*these, parts[0], use_acc=False, is_async=True)
    await_full(ring, following)
    next_pending = warpgroup_mma(*those, parts[1], use_acc=False, is_async=True)
    end_turn(TURN)
    scale = _scale(product, acc, ring, cursor.slot, step, ROW)
    next_scale = _scale(product, acc, ring, following.slot, step + 1, ROW)
    part = warpgroup_mma_wait(1, (pending,))
    release(ring, cursor.slot)
    acc = _promote(acc, part, scale)
    next_part = warpgroup_mma_wait(0, (next_pending,))
    release(ring, following.slot)
    cursor = advance(ring, following)
    return _promote(acc, next_part, next_scale), (part, next_part), cursor
