"""The epilogue of a *piece*: the 64 rows of the left operand that a consumer sums in one accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.matrix import at
from ...core.numerics import rounded
from ...formats.scaling import quantize
from ..activations import activate
from ..epilogue import evaluate, fetch
from ..product import Product
from ..tile import SWAP_BELOW, Axis, Tile, channels_of, rows_of


@gluon.jit
def fetch_for_piece(product: Product, piece: Tile, acc: gl.tensor) -> gl.tuple:
    """Vectors along the accumulator's columns are spread over all threads, so that they take few registers."""
    left = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))
    right = gl.arange(0, acc.shape[1], gl.BlockedLayout([1], [32], [4], [0]))
    SWAP: gl.constexpr = product.BLOCK_M < SWAP_BELOW
    if product.epilogue.GATED:
        gates = channels_of(piece, right % product.BLOCK_N)
        channels = Axis(gates.index + right // product.BLOCK_N * product.N, gates.live)
    else:
        channels = channels_of(piece, left if SWAP else right)
    return fetch(product, piece, rows_of(piece, right if SWAP else left), channels)


@gluon.jit
def _along(values: gl.tensor, acc: gl.tensor, IS_LEFT: gl.constexpr) -> gl.tensor:
    if len(values.shape) > 0:
        OTHER: gl.constexpr = 1 if IS_LEFT else 0
        values = values if values.dtype == gl.int32 else values.to(gl.float32)
        values = gl.expand_dims(gl.convert_layout(values, gl.SliceLayout(OTHER, acc.type.layout)), OTHER)
    return values


@gluon.jit
def evaluate_piece(product: Product, acc: gl.tensor, fetched: gl.tuple) -> gl.tensor:
    """A gated `acc` has the gates' columns and then the ups'."""
    values: gl.tuple = ()
    for i in gl.static_range(len(fetched)):
        values += (_along(fetched[i], acc, (product.BLOCK_M < SWAP_BELOW) != product.epilogue.vectors[i].BY_ROW),)
    result = evaluate(product, acc, values, not product.epilogue.GATED)
    if product.epilogue.GATED:
        result = activate(chunk_of(result, 0, 2), product.epilogue.ACTIVATION) * chunk_of(result, 1, 2)
    return result


@gluon.jit
def chunk_of(out: gl.tensor, CHUNK: gl.constexpr, CHUNKS: gl.constexpr) -> gl.tensor:
    """One of a power of two of equal runs of columns."""
    if CHUNKS == 1:
        chunk = out
    else:
        halves = gl.split(out.reshape(out.shape[0], 2, out.shape[1] // 2).permute(0, 2, 1))
        chunk = chunk_of(halves[CHUNK // (CHUNKS // 2)], CHUNK % (CHUNKS // 2), CHUNKS // 2)
    return chunk


@gluon.jit
def store_runs(product: Product, piece: Tile, out: gl.tensor) -> None:
    """Each thread holds runs of 16 bytes. The plan has checked that they are whole and aligned."""
    RUN: gl.constexpr = 128 // out.dtype.primitive_bitwidth
    rows = rows_of(piece, gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None])
    channels = channels_of(piece, gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :])
    pointers = gl.multiple_of(at(product.out.matrix, piece.slab, rows.index, 0) + channels.index, [16, 16])
    gl.store(gl.max_contiguous(pointers, [1, RUN]), out, gl.max_constancy(rows.live & channels.live, [1, RUN]))


@gluon.jit
def store_quantized(product: Product, piece: Tile, result: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    codes, scales = quantize(rounded(result, product.out.ROUNDING))
    rows = rows_of(piece, gl.arange(0, 64, scales.type.layout))
    gl.store(at(product.out.scales, 0, rows.index, piece.n0 // product.BLOCK_N), scales, rows.live)
    store_runs(product, piece, gl.convert_layout(codes, LAYOUT))
