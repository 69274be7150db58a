"""From a consumer's accumulator to the output.

`vectors` holds a (pointer or None, stride) for each of a's scales, b's scales and the bias.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...core.hopper import sync_threads, tma_store
from ...gemm.split_k import sum_partials


@gluon.jit
def _load_vector(
    vector: gl.tuple, start: gl.tensor, size: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    pointer, stride = vector
    if pointer is None:
        values = gl.zeros([COUNT], gl.float32, LAYOUT)
    else:
        values = gl.load(pointer + gl.minimum(start + gl.arange(0, COUNT, LAYOUT), size - 1).to(gl.int64) * stride)
    return values


@gluon.jit
def load_epilogue(
    vectors: gl.tuple, m: gl.tensor, n: gl.tensor, work: gl.tuple, acc: gl.tensor, SWAP: gl.constexpr
) -> gl.tuple:
    """Scales and bias, fetched before the main loop. Those along the accumulator's columns take few registers."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    M_AXIS: gl.constexpr = 1 if SWAP else 0
    return (
        _load_vector(vectors[0], m, work[0], acc.shape[M_AXIS], SPREAD if SWAP else ROWS),
        _load_vector(vectors[1], n, work[1], acc.shape[1 - M_AXIS], ROWS if SWAP else SPREAD),
        _load_vector(vectors[2], n, work[1], acc.shape[1 - M_AXIS], ROWS if SWAP else SPREAD),
    )


@gluon.jit
def _along(values: gl.tensor, acc: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.convert_layout(values.to(gl.float32), gl.SliceLayout(1 - AXIS, acc.type.layout)), 1 - AXIS)


@gluon.jit
def scaled(acc: gl.tensor, loaded: gl.tuple, vectors: gl.tuple, DTYPE: gl.constexpr, SWAP: gl.constexpr) -> gl.tensor:
    M_AXIS: gl.constexpr = 1 if SWAP else 0
    out = acc.to(gl.float32)
    if vectors[0][0] is not None:
        out = out * _along(loaded[0], acc, M_AXIS) * _along(loaded[1], acc, 1 - M_AXIS)
    if vectors[2][0] is not None:
        out += _along(loaded[2], acc, 1 - M_AXIS)
    return out.to(DTYPE)


@gluon.jit
def _chunk_of(out: gl.tensor, CHUNK: gl.constexpr, CHUNKS: gl.constexpr) -> gl.tensor:
    if CHUNKS == 1:
        chunk = out
    else:
        halves = gl.split(out.reshape(64, 2, out.shape[1] // 2).permute(0, 2, 1))
        chunk = _chunk_of(halves[CHUNK // (CHUNKS // 2)], CHUNK % (CHUNKS // 2), CHUNKS // 2)
    return chunk


@gluon.jit
def store_chunk(
    out: gl.tensor,
    out_tma: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    PIECE: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    """Stores as many of a piece's columns as one of the staging buffers holds."""
    CHUNKS: gl.constexpr = out.shape[1] // staging.shape[2]
    buffer = staging.index((PIECE * CHUNKS + CHUNK) % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    buffer.store(_chunk_of(out, CHUNK, CHUNKS))
    fence_async_shared()
    tma_store(out_tma, [m, n + CHUNK * staging.shape[2]], buffer)


@gluon.jit
def finish(
    acc: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    loaded: gl.tuple,
    vectors: gl.tuple,
    output: gl.tuple,
    staging: gl.shared_memory_descriptor,
    work: gl.tuple,
    unit: gl.tensor,
    PIECE: gl.constexpr,
    PIECES: gl.constexpr,
    SWAP: gl.constexpr,
) -> None:
    """Completes one of a tile's pieces of 64 left rows, whose corner in the output is `(m, n)`."""
    out_tma, out_ptr, stride_om, partials_ptr, counters_ptr = output
    WIDTH: gl.constexpr = acc.shape[1]
    rows = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))[None, :]
    offs_m = m + (columns if SWAP else rows)
    finishes = True
    if partials_ptr is not None:
        splits = work[4]
        piece = unit // splits * PIECES + PIECE
        # In the accumulator's own order, so that a warp's accesses are contiguous.
        within = columns // 8 * 512 + rows * 8 + columns % 8
        partials = partials_ptr + piece.to(gl.int64) * splits * (64 * WIDTH) + within
        live = (m + (columns // 8 * 8 if SWAP else rows)) < work[0]
        finishes = splits == 1
        if splits > 1:
            gl.store(partials + unit % splits * (64 * WIDTH), acc, live)
            sync_threads()
            finishes = gl.atomic_add(counters_ptr + piece, 1) == splits - 1
    if finishes:
        if partials_ptr is not None:
            if splits > 1:
                gl.store(counters_ptr + piece, 0)
                acc = sum_partials(partials, live, splits, 64 * WIDTH)
        rounded = scaled(acc, loaded, vectors, out_ptr.dtype.element_ty, SWAP)
        if SWAP:
            gl.store(
                out_ptr + offs_m.to(gl.int64) * stride_om + n + rows, rounded, (offs_m < work[0]) & (n + rows < work[1])
            )
        else:
            CHUNKS: gl.constexpr = WIDTH // staging.shape[2]
            for chunk in gl.static_range(CHUNKS):
                store_chunk(rounded, out_tma, staging, m, n, PIECE, chunk)
