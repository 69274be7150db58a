"""How the sums of a tile's head pass from one program of a stream-K product to the next."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.hopper import sync_threads
from ..product import Product


@gluon.jit
def _by_thread(acc: gl.tensor) -> gl.tensor:
    """Flat, with each thread's four sums of a 16 × 8 block adjacent, so that a warp moves 512 bytes in a row."""
    blocks = acc.reshape(acc.shape[0] // 16, 2, 8, acc.shape[1] // 8, 4, 2)
    return blocks.permute(0, 3, 2, 4, 1, 5).reshape(acc.numel)


@gluon.jit
def _head_of(product: Product, program: gl.tensor, flat: gl.tensor) -> gl.tensor:
    return product.tiles.heads + program * flat.numel + gl.arange(0, flat.numel, flat.type.layout)


@gluon.jit
def hand_over(product: Product, acc: gl.tensor) -> None:
    flat = _by_thread(acc)
    gl.store(_head_of(product, gl.program_id(0), flat), flat)
    sync_threads()
    gl.atomic_xchg(product.tiles.ready + gl.program_id(0), 1, sem="release")


@gluon.jit
def take_over(product: Product, like: gl.tensor) -> gl.tensor:
    """The wait ends: programs start in order, and the one before hands over without waiting for any other."""
    before = gl.program_id(0) - 1
    while gl.atomic_xchg(product.tiles.ready + before, 0, sem="acquire") == 0:
        pass
    flat = gl.load(_head_of(product, before, _by_thread(like)), cache_modifier=".cg")
    blocks = flat.reshape(like.shape[0] // 16, like.shape[1] // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    return gl.convert_layout(blocks.reshape(like.shape), like.type.layout, assert_trivial=True)
