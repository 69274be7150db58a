"""The ring's memory, and how producer and consumers pass its stages to each other."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...core.hopper import sync_threads
from ..product import Product

STEP_BYTES = gl.constexpr(128)
"""Of each row of tokens, in one stage."""
NOTE_WORDS = gl.constexpr(4)


class Ring(NamedTuple):
    """Each has an entry for every stage."""

    tokens: gl.shared_memory_descriptor
    """Or several, where a tile's rows are loaded in pieces."""
    weights: gl.tuple
    """One for each of the format's descriptors."""
    token_scales: gl.shared_memory_descriptor
    weight_scales: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor
    """`NOTE_WORDS` each, for a producer whose consumers cannot work out the next tile themselves."""
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    slot: gl.tensor
    phase: gl.tensor


@gluon.jit
def by_thread(COUNT: gl.constexpr, EACH: gl.constexpr = 1) -> gl.tensor:
    """Indices, of which each of a role's threads has `EACH` in a row."""
    return gl.arange(0, COUNT, gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))


@gluon.jit
def _for_blocks(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def allocate(product: Product, STAGES: gl.constexpr, PIECES: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    """The compiler drops what a product never touches."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    FOLDS: gl.constexpr = product.BLOCK_K // product.SEGMENT if product.SEGMENT else 1
    SCALES: gl.constexpr = max(FOLDS * product.BLOCK_M, 32)
    SCALE: gl.constexpr = product.tokens.scales.matrix.ptr.dtype.element_ty if product.SEGMENT else gl.float32
    tokens = _for_blocks(product.tokens.descriptors[0], STAGES * PIECES)
    weights: gl.tuple = ()
    for i in gl.static_range(len(product.weights.descriptors)):
        weights += (_for_blocks(product.weights.descriptors[i], STAGES),)
    ring = Ring(
        tokens,
        weights,
        gl.allocate_shared_memory(SCALE, [STAGES, SCALES], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, SCALES if FOLDS > 1 else 32], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES * NOTE_WORDS, 1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(slot), count=1 + product.COPYING_THREADS)
        mbarrier.init(ring.empty.index(slot), count=CONSUMERS)
    fence_async_shared()
    return ring


@gluon.jit
def first_stage(FILLING: gl.constexpr = False) -> Cursor:
    """The producer starts a phase behind, and so finds every stage empty."""
    return Cursor(gl.to_tensor(0), gl.to_tensor(1 if FILLING else 0))


@gluon.jit
def advance(ring: Ring, cursor: Cursor) -> Cursor:
    wraps = cursor.slot == ring.full.shape[0] - 1
    return Cursor(gl.where(wraps, 0, cursor.slot + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def previous_slot(ring: Ring, cursor: Cursor) -> gl.tensor:
    return gl.where(cursor.slot == 0, ring.full.shape[0], cursor.slot) - 1


@gluon.jit
def await_full(ring: Ring, cursor: Cursor) -> None:
    mbarrier.wait(ring.full.index(cursor.slot), cursor.phase)


@gluon.jit
def await_empty(ring: Ring, cursor: Cursor) -> None:
    mbarrier.wait(ring.empty.index(cursor.slot), cursor.phase)


@gluon.jit
def release(ring: Ring, slot: gl.tensor, wanted: gl.tensor = True) -> None:
    sync_threads()  # One thread arrives for the consumer, so all its warps must have finished with the stage.
    mbarrier.arrive(ring.empty.index(slot), pred=wanted)
