"""How a consumer multiplies stages of plain weights: in one long sum, or promoted to fp32 at every step.

`ROW` is the first of the 64 rows that it takes of the left operand, and `HALF` the half of gated weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...formats.ue8m0 import unpack_scales
from ..product import Product
from ..tile import SWAP_BELOW, Tile
from .stages import Cursor, Ring, advance, await_full, release

BOTH = gl.constexpr(-1)
"""As a `HALF`: the gates and the ups side by side, in one sum."""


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
def operands(ring: Ring, slot: gl.tensor, ROW: gl.constexpr, HALF: gl.constexpr = BOTH) -> gl.tuple:
    PIECE: gl.constexpr = ring.tokens.shape[1]
    PIECES: gl.constexpr = ring.tokens.shape[0] // ring.full.shape[0]
    weights = ring.weights[0].index(slot)
    if len(weights.shape) == 3:
        CHANNELS: gl.constexpr = weights.shape[1]
        weights = weights.reshape([2 * CHANNELS, weights.shape[2]])
        if HALF != BOTH:
            weights = weights.slice(HALF * CHANNELS, CHANNELS)
    if PIECE < SWAP_BELOW:
        left, right = weights.slice(ROW, 64), ring.tokens.index(slot)
    else:
        left, right = ring.tokens.index(slot * PIECES + ROW // PIECE).slice(ROW % PIECE, 64), weights
    return left, right.permute((1, 0))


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
    HALF: gl.constexpr,
) -> gl.tensor:
    if product.SEGMENT and HALF == BOTH:
        is_gate = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :] < product.BLOCK_N
        scale = gl.where(
            is_gate, _scale(product, acc, ring, slot, step, ROW, 0), _scale(product, acc, ring, slot, step, ROW, 1)
        )
    elif product.SEGMENT:
        SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
        TOKENS: gl.constexpr = gl.SliceLayout(0 if SWAP else 1, acc.type.layout)
        scales = ring.token_scales.index(slot).slice(0 if SWAP else ROW, acc.shape[1] if SWAP else 64).load(TOKENS)
        scales = unpack_scales(scales, step) * ring.weight_scales.index(slot).slice(HALF, 1).load(TOKENS)
        scale = gl.expand_dims(scales, 0 if SWAP else 1)
    else:
        scale = gl.full(acc.shape, 1.0, gl.float32, acc.type.layout)
    return scale


@gluon.constexpr_function
def pieces_from(row: int, count: int, apart: int, half: int = 0) -> tuple[tuple[int, int], ...]:
    return tuple((row + i * apart, half) for i in range(count))


@gluon.constexpr_function
def halves_at(row: int) -> tuple[tuple[int, int], ...]:
    return (row, 0), (row, 1)


@gluon.jit
def _start_part(part: gl.tensor, ring: Ring, slot: gl.tensor, ROW: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    return warpgroup_mma(*operands(ring, slot, ROW, HALF), part, use_acc=False, is_async=True)


@gluon.jit
def _promote_step(
    product: Product,
    sums: gl.tuple,
    part: gl.tensor,
    ring: Ring,
    cursor: Cursor,
    step: gl.tensor,
    PLACES: gl.constexpr,
    IS_LAST: gl.constexpr,
) -> gl.tuple:
    """Finds the step's first part running, and leaves the next step's so.

    Only multiply-adds come between one part's end and the next one's start. All barriers wait while a part runs.
    """
    following = advance(ring, cursor)
    added: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        scale = _scale(product, sums[i], ring, cursor.slot, step, PLACES[i][0], PLACES[i][1])
        if i == len(sums) - 1 and not IS_LAST:
            await_full(ring, following)
        part = warpgroup_mma_wait(0, (part,))
        added += (_promote(sums[i], part, scale),)
        if i < len(sums) - 1:
            part = _start_part(part, ring, cursor.slot, PLACES[i + 1][0], PLACES[i + 1][1])
        elif not IS_LAST:
            part = _start_part(part, ring, following.slot, PLACES[0][0], PLACES[0][1])
    release(ring, cursor.slot)
    return added, part, following


@gluon.jit
def promoted_sums(product: Product, ring: Ring, cursor: Cursor, tile: Tile, PLACES: gl.constexpr) -> gl.tuple:
    """A sum for each `(ROW, HALF)` of `PLACES`. Each step is multiplied into a *part*, which is added in fp32."""
    CHANNELS: gl.constexpr = product.BLOCK_N * (2 if PLACES[0][1] == BOTH else 1)
    zeros = zero_sum(ring, product.BLOCK_M if product.BLOCK_M < SWAP_BELOW else CHANNELS)
    sums: gl.tuple = (zeros, zeros)[: len(PLACES)]
    await_full(ring, cursor)
    part = _start_part(zeros, ring, cursor.slot, PLACES[0][0], PLACES[0][1])
    for step in range(tile.first, tile.end - 1):
        sums, part, cursor = _promote_step(product, sums, part, ring, cursor, step, PLACES, False)
    sums, part, cursor = _promote_step(product, sums, part, ring, cursor, tile.end - 1, PLACES, True)
    return sums, cursor
