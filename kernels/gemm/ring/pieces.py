"""The epilogue of a *piece*: the 64 rows of the left operand that a consumer sums in one accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..epilogue import evaluate, fetch
from ..product import Product
from ..tile import SWAP_BELOW, Tile, channels_of, rows_of


@gluon.jit
def fetch_for_piece(product: Product, piece: Tile, acc: gl.tensor) -> gl.tuple:
    """Vectors along the accumulator's columns are spread over all threads, so that they take few registers."""
    left = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))
    right = gl.arange(0, acc.shape[1], gl.BlockedLayout([1], [32], [4], [0]))
    SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
    return fetch(product, piece, rows_of(piece, right if SWAP else left), channels_of(piece, left if SWAP else right))


@gluon.jit
def _along(values: gl.tensor, acc: gl.tensor, IS_LEFT: gl.constexpr) -> gl.tensor:
    if len(values.shape) > 0:
        OTHER: gl.constexpr = 1 if IS_LEFT else 0
        values = values if values.dtype == gl.int32 else values.to(gl.float32)
        values = gl.expand_dims(gl.convert_layout(values, gl.SliceLayout(OTHER, acc.type.layout)), OTHER)
    return values


@gluon.jit
def evaluate_piece(product: Product, acc: gl.tensor, fetched: gl.tuple) -> gl.tensor:
    values: gl.tuple = ()
    for i in gl.static_range(len(fetched)):
        values += (_along(fetched[i], acc, (product.BLOCK_M < SWAP_BELOW) != product.epilogue.vectors[i].BY_ROW),)
    return evaluate(product, acc, values)


@gluon.jit
def chunk_of(out: gl.tensor, CHUNK: gl.constexpr, CHUNKS: gl.constexpr) -> gl.tensor:
    """One of a power of two of equal runs of columns."""
    if CHUNKS == 1:
        chunk = out
    else:
        halves = gl.split(out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1))
        chunk = chunk_of(halves[CHUNK // (CHUNKS // 2)], CHUNK % (CHUNKS // 2), CHUNKS // 2)
    return chunk
