"""The kernel: it lays out shared memory, and starts the producer and the consumers."""

from typing import Any, NamedTuple

from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.plan import Plan, Unsupported, span
from ..product import Product, named_by_parts
from .gather import ROWS_PER_WARP
from .producer import produce_grid
from .stages import allocate

FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)
"""The consumers."""
_PRODUCER_REGISTERS = gl.constexpr(40)


class Roles(NamedTuple):
    """Who runs the ring, and with how much memory."""

    consume: Constant
    """`consume(product, ring, staging, CONSUMER, PDL)`"""
    STAGES: Constant
    REGISTERS: Constant
    """Of each thread at launch. The producer takes a warpgroup's, and hands most of them over."""
    CONSUMERS: Constant = 1
    STAGING: Constant = 0
    """How many buffers each consumer has for output on its way out, of 64 rows and `CHUNK` columns of 16 bits."""
    CHUNK: Constant = 64
    PIECES: Constant = 1
    """In how many parts a tile's rows are loaded. Those without live rows are left out."""
    produce: Constant = produce_grid


@gluon.jit
def _staging(product: Product, roles: Roles) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [max(roles.STAGING, 1), 64, roles.CHUNK]
    DTYPE: gl.constexpr = product.out.matrix.ptr.dtype.element_ty if roles.STAGING else gl.float16
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def _play(ROLE: gl.constexpr, arguments: gl.tuple) -> None:
    """`warp_specialize` takes only functions that the kernel names."""
    ROLE(*arguments)


@gluon.jit(repr=named_by_parts("ring"))
def _ring_kernel(product: Product, roles: Roles, PDL: gl.constexpr) -> None:
    PRODUCERS: gl.constexpr = max(product.COPYING_THREADS // 32, 1)
    ring = allocate(product, roles.STAGES, roles.PIECES, roles.CONSUMERS)
    staging = _staging(product, roles)
    if roles.CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_play, (roles.consume, (product, ring, staging, FIRST, PDL))),
                (_play, (roles.produce, (product, ring, PDL))),
            ],
            [PRODUCERS],
            [_PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_play, (roles.consume, (product, ring, staging, FIRST, PDL))),
                (_play, (roles.consume, (product, ring, _staging(product, roles), SECOND, PDL))),
                (_play, (roles.produce, (product, ring, PDL))),
            ],
            [4, PRODUCERS],
            [(3 * roles.REGISTERS - _PRODUCER_REGISTERS) // 16 * 8, _PRODUCER_REGISTERS],
        )


def launch_ring(plan: Plan, product: Product, programs: int, roles: Roles, warps: int = 4, **options: Any) -> None:
    for scales in (product.tokens.scales, product.weights.scales) if product.SEGMENT else ():
        if span(scales.matrix.ptr) >= 2**31:
            raise Unsupported("the scales must lie within 2³¹ elements")
    gathers = product.tokens.sources is not None
    if gathers or product.SEGMENT:
        producers = min(cdiv(product.BLOCK_M, ROWS_PER_WARP), 4) if gathers else 1
        product = product._replace(COPYING_THREADS=32 * producers)
    plan.launch(_ring_kernel, (programs,), product, roles, num_warps=warps, maxnreg=roles.REGISTERS, **options)
