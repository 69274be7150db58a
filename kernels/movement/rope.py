"""The step between the QKV product and attention: each head's RMSNorm, its rotation, and the write to the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.arguments import Varying
from ..core.device import Device
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, HALF, NAMES
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.numerics import cast
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import Close, Tolerance
from .kv_cache import KvArgs, KvCache, check_write, draw_cache, prepare_torch

_POSITIONS = 4096
_ROUNDED = Close(3e-3, 1e-2)


class NormRope(NamedTuple):
    m: int
    heads: int = 32
    kv_heads: int = 8
    k: int = 128
    """The width of a head."""
    rope: int = 128
    """How many of its first columns are rotated."""
    dtype: str = "bf16"
    norm: bool = True
    cache: bool = False
    """Whether the rotated keys and the values are written to a paged cache."""
    positions: bool = True
    """Without them, the table has a row for each token."""
    fp32_table: bool = False


class RopeArgs(NamedTuple):
    query: torch.Tensor
    """`[m, heads, k]`, like the next three."""
    key: torch.Tensor
    query_out: torch.Tensor
    key_out: torch.Tensor
    query_gains: torch.Tensor | None
    key_gains: torch.Tensor | None
    positions: torch.Tensor | None
    cos_sin: torch.Tensor
    eps: float = 1e-6
    value: Any = None
    """This and the next two are as in `KvArgs`, or None without a cache."""
    cache: Any = None
    slots: Any = None


class _Heads(NamedTuple):
    source: Matrix
    out: Matrix
    gains: Matrix


class _Angles(NamedTuple):
    positions: Matrix
    cos_sin: Matrix
    last: Varying
    """The table's last row."""


class _Cache(NamedTuple):
    value: Matrix
    pages: Matrix
    """Of the first head, by page and row."""
    stride_head: Any
    page: Varying
    slots: Matrix
    tokens: Varying
    """How many have an entry in `slots`."""


@triton.jit
def _load_slots(cache: _Cache, token: tl.tensor) -> tl.tensor:
    return tl.load(at(cache.slots, 0, 0, token), token < cache.tokens, other=-1)


@triton.jit
def _store_in_slots(
    cache: _Cache, slots: tl.tensor, head: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    # A division of 64 bits is a subroutine, and would stand between the loads and the store.
    slot, page = slots.to(tl.uint32), tl.cast(cache.page, tl.uint32)
    pointers = at(cache.pages, slot // page, slot % page, columns) + head.to(tl.int64) * cache.stride_head
    tl.store(pointers, values, mask & (slots >= 0))


@triton.jit
def _rotate(
    heads: _Heads,
    angles: _Angles,
    cache: _Cache,
    rows: tl.tensor,
    m: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    RUNS: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """A head is read in `RUNS` of (start, width, padded width): the two halves that rotate, and any rest."""
    token, head = rows // HEADS, rows % HEADS
    position = token if angles.positions is None else tl.load(at(angles.positions, 0, 0, token), token < m, other=0)
    position = tl.minimum(tl.maximum(position, 0), angles.last)
    if cache is not None:
        slots = _load_slots(cache, token)
    squares = tl.zeros(rows.shape, tl.float32)
    parts: tl.tuple = ()
    for i in tl.static_range(len(RUNS)):
        # The gains are read in the tile's shape, or they would reach its threads through shared memory.
        lanes = tl.broadcast_to(tl.arange(0, RUNS[i][2])[None, :], (rows.shape[0], RUNS[i][2]))
        x = load_floats(heads.source, token, head, RUNS[i][0] + lanes, (token < m) & (lanes < RUNS[i][1]), EVICT)
        if heads.gains is not None:
            squares += tl.sum(x * x, 1, keep_dims=True)
            x *= load_floats(heads.gains, 0, 0, RUNS[i][0] + lanes, lanes < RUNS[i][1], "")
        parts += (x,)
    lanes = tl.arange(0, RUNS[0][2])[None, :]
    cos = load_floats(angles.cos_sin, 0, position, lanes, lanes < RUNS[0][1], "")
    sin = load_floats(angles.cos_sin, 0, position, RUNS[1][0] + lanes, lanes < RUNS[0][1], "")
    scale = 1.0 if heads.gains is None else tl.rsqrt(squares / (RUNS[-1][0] + RUNS[-1][1]) + eps)
    rotated = (parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin) + parts[2:]
    for i in tl.static_range(len(RUNS)):
        lanes = tl.arange(0, RUNS[i][2])[None, :]
        out = cast(rotated[i] * scale, heads.out.ptr.dtype.element_ty)
        tl.store(at(heads.out, token, head, RUNS[i][0] + lanes), out, (token < m) & (lanes < RUNS[i][1]))
        if cache is not None:
            _store_in_slots(cache, slots, head, RUNS[i][0] + lanes, out, lanes < RUNS[i][1])


@triton.jit
def _cache_values(
    cache: _Cache, rows: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, EVICT: tl.constexpr
) -> None:
    token, head = rows // HEADS, rows % HEADS
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    slots = _load_slots(cache, token)
    live = (token < cache.tokens) & (columns < WIDTH)
    values = tl.load(at(cache.value, token, head, columns), live, eviction_policy=EVICT)
    _store_in_slots(cache, slots, head, WIDTH + columns, values, live)


@triton.jit(do_not_specialize=["m"])
def _norm_rope(
    query: _Heads,
    key: _Heads,
    angles: _Angles,
    cache: _Cache,
    m: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The values have tiles of their own, so that those of the keys need no more registers than the queries'."""
    await_inputs(PDL)
    rows, key_tiles = tl.arange(0, BLOCK_M)[:, None], tl.cdiv(m * KV_HEADS, BLOCK_M)
    first_key = tl.cdiv(m * HEADS, BLOCK_M)
    first_value = first_key + key_tiles
    tiles = first_value if cache is None else first_value + key_tiles
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        if tile < first_key:
            _rotate(query, angles, None, tile * BLOCK_M + rows, m, eps, HEADS, RUNS, EVICT)
        elif tile < first_value:
            _rotate(key, angles, cache, (tile - first_key) * BLOCK_M + rows, m, eps, KV_HEADS, RUNS, EVICT)
        elif cache is not None:
            _cache_values(cache, (tile - first_value) * BLOCK_M + rows, KV_HEADS, RUNS[-1][0] + RUNS[-1][1], EVICT)


def _stream(problem: NormRope) -> Stream:
    """Its rows are halves of heads, of which each thread holds the same columns."""
    half = triton.next_power_of_2(triton.cdiv(problem.k, 2))
    heads = problem.heads + problem.kv_heads * (1 + problem.cache)
    return Stream(problem.m * heads, half, element_bytes=4, unit=half)


def _cache(args: RopeArgs) -> _Cache:
    pages, tokens = args.cache, len(args.slots) if args.cache.numel() else 0
    slots = matrix(args.slots, varying=True)
    return _Cache(matrix(args.value), matrix(pages[:, 0]), pages.stride(1), max(pages.shape[2], 1), slots, tokens)


def _plan(plan: Plan, problem: NormRope, args: RopeArgs, config: Config) -> None:
    m, heads, kv_heads, k, rope = problem[:5]
    stream, half = _stream(problem), rope // 2
    rows = stream.tile(config).rows
    runs = (0, half), (half, half), (rope, k - rope)
    stream.launch(
        plan,
        _norm_rope,
        triton.cdiv(m * heads, rows) + triton.cdiv(m * kv_heads, rows) * (1 + problem.cache),
        config,
        _Heads(*map(matrix, (args.query, args.query_out, args.query_gains))),
        _Heads(*map(matrix, (args.key, args.key_out, args.key_gains))),
        _Angles(matrix(args.positions, varying=True), matrix(args.cos_sin), len(args.cos_sin) - 1),
        _cache(args) if problem.cache else None,
        *(m, args.eps),
        HEADS=heads,
        KV_HEADS=kv_heads,
        RUNS=tuple((start, width, triton.next_power_of_2(width)) for start, width in runs if width),
        BLOCK_M=rows,
    )


def _prepare_torch(problem: NormRope, args: RopeArgs) -> Callable[[], None]:
    half, last = problem.rope // 2, len(args.cos_sin) - 1
    has_cache = problem.cache and args.cache.numel()
    write = prepare_torch(KvArgs(args.key_out, args.value, args.cache, args.slots)) if has_cache else lambda: None

    def run() -> None:
        rows = slice(problem.m) if args.positions is None else args.positions[: problem.m].clamp(0, last)
        turn = torch.complex(*args.cos_sin[rows, None].float().chunk(2, -1))
        for x, gains, out in (args.query, args.query_gains, args.query_out), (args.key, args.key_gains, args.key_out):
            normed = x.float() if gains is None else F.rms_norm(x.float(), (problem.k,), gains.float(), args.eps)
            real, imaginary, rest = normed.split([half, half, problem.k - problem.rope], -1)
            turned = torch.complex(real, imaginary) * turn
            out.copy_(torch.cat([turned.real, turned.imag, rest], -1))
        write()

    return run


def _make_args(problem: NormRope, draw: Draw) -> RopeArgs:
    m, heads, kv_heads, k, rope = problem[:5]
    dtype = DTYPES[problem.dtype]
    query, key, value = draw.normal((m, heads + 2 * kv_heads, k), dtype).split([heads, kv_heads, kv_heads], 1)
    outputs = draw.empty(query.shape, dtype), draw.empty(key.shape, dtype)
    query_gains, key_gains = (draw.uniform((k,), dtype, 0.5, 1.5) if problem.norm else None for _ in range(2))
    positions = draw.integers((m,), torch.int64, 0, _POSITIONS) if problem.positions else None
    table = (_POSITIONS if problem.positions else m, rope), torch.float32 if problem.fp32_table else dtype
    args = RopeArgs(query, key, *outputs, query_gains, key_gains, positions, draw.uniform(*table, -1, 1))
    if not problem.cache:
        return args
    cache, slots = draw_cache(KvCache(m, kv_heads, k, problem.dtype), draw)
    return args._replace(value=value, cache=cache, slots=slots)


def _outputs(problem: NormRope) -> dict[str, Tolerance]:
    return dict.fromkeys(["query_out", "key_out", *["cache"] * problem.cache], _ROUNDED)


def _cost(problem: NormRope) -> Cost:
    cached = 6 * problem.kv_heads * problem.cache  # A value is read and written, and a key is written again.
    return Cost(problem.m * problem.k * (4 * (problem.heads + problem.kv_heads) + cached))


def _check(problem: NormRope) -> None:
    if problem.rope > problem.k or problem.rope % 2:
        raise ValueError(f"rope must be even and at most k={problem.k}, got {problem.rope}")


def _batch_invariant(problem: NormRope, device: Device) -> Config:
    """The tile and its threads set the order of a head's sum, so every batch gets those of a middling one."""
    return NORM_ROPE.heuristics(problem._replace(m=64), device)[0]


NORM_ROPE: Kernel = declare(
    Kernel(
        name="norm_rope",
        summary="RMSNorm and rotary embedding of each head of the queries and keys, and the write to a paged cache",
        operators={"qk_norm_rope": {"norm": True, "cache": False}, "rope_and_cache_kv": {"cache": True}},
        problem=NormRope,
        batch="m",
        sizes=("heads", "kv_heads", "k", "rope"),
        incidental=("dtype", "positions", "fp32_table"),
        choices={"dtype": ("bf16", "fp16")},
        check_problem=_check,
        variants=(streaming_variant("tiled", _plan, _stream),),
        batch_invariant=_batch_invariant,
        make_args=_make_args,
        reference=lambda problem, args: _prepare_torch(problem, args)(),
        outputs=_outputs,
        cost=_cost,
        peers={"torch": _prepare_torch},
        examples=(
            NormRope(9, 4, 2, 64, 64),
            NormRope(5, 3, 1, 40, 24, "fp16"),
            NormRope(9, 4, 2, 64, 64, cache=True),
            NormRope(7, 2, 2, 32, 32, norm=False, cache=True, fp32_table=True),
            NormRope(5, 3, 1, 40, 24, "fp16", norm=False, cache=True, positions=False),
        ),
        usual=tuple(NormRope(m, cache=cache) for cache in (False, True) for m in (16, 512, 8192)),
    )
)


def _run(call: Binding, args: RopeArgs) -> None:
    """Checks the angles, which both operators take alike."""
    (m, heads, k), table = args.query.shape, args.cos_sin
    known, rotated = checks.tensor("cos_sin_cache", table, FLOATS, ("P", "R"))
    if args.positions is None:
        if known < m:
            raise ValueError(f"without positions, cos_sin_cache must have a row for each of {m} tokens, got {known}")
    elif checks.tensor("positions", args.positions, (torch.int64, torch.int32), ("T",))[0] < m:
        raise ValueError(f"positions must have an entry for each of the {m} tokens, got {len(args.positions)}")
    if (m and not known) or rotated % 2 or not 0 < rotated <= k:
        raise ValueError(f"cos_sin_cache must have rows of an even width up to {k}, got {list(table.shape)}")
    options = args.query_gains is not None, args.cache is not None, args.positions is not None
    sizes = m, heads, args.key.shape[1], k, rotated
    call.run(NORM_ROPE, NormRope(*sizes, NAMES[args.query.dtype], *options, table.dtype == torch.float32), args)


def _bind(
    call: Binding,
    query: torch.Tensor,
    key: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    m, _ = checks.tensor("query", query, HALF, ("T", "H · D"))
    checks.tensor("key", key, query.dtype, (m, "Hk · D"))
    (k,) = checks.tensor("q_weight", q_weight, query.dtype, ("D",))
    checks.tensor("k_weight", k_weight, query.dtype, (k,))
    for name, x in ("query", query), ("key", key):
        if not k or not x.shape[1] or x.shape[1] % k or m * (x.shape[1] // k) >= 2**30:
            raise ValueError(f"{name} must have whole heads of {k} columns, under 2³⁰ in all, got {list(x.shape)}")
    checks.tensor("positions", positions, None)
    outputs = call.empty(query.shape, query.dtype), call.empty(key.shape, key.dtype)
    queries, keys, *results = (each.unflatten(1, (each.shape[1] // k, k)) for each in (query, key, *outputs))
    _run(call, RopeArgs(queries, keys, results[0], results[1], q_weight, k_weight, positions, cos_sin_cache, eps))
    return outputs


_operator = Operator(
    "qk_norm_rope",
    "(Tensor query, Tensor key, Tensor q_weight, Tensor k_weight, float eps, Tensor positions, Tensor cos_sin_cache) "
    "-> (Tensor, Tensor)",
    _bind,
)


def qk_norm_rope(
    query: torch.Tensor,
    key: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the queries and the keys with each head normalized, and then rotated in the NeoX style.

    A head `x` becomes `y = x · weight / sqrt(mean(x²) + eps)`. The two halves `a` and `b` of its first `R` columns then
    become `a · cos − b · sin` and `b · cos + a · sin`. All is in fp32, and rounded once.

    Args:
        query: fp16 or bf16 `[T, H · D]`.
        key: `[T, Hk · D]`, of the same dtype.
        q_weight: `[D]`, of the same dtype, like `k_weight`.
        positions: int64 or int32, with at least `T` entries. One outside the table takes its nearest row.
        cos_sin_cache: Float `[P, R]`: for each position, `R / 2` cosines and then as many sines.
    """
    return _operator(query, key, q_weight, k_weight, float(eps), positions, cos_sin_cache)


def _bind_cached(
    call: Binding,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    positions: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    m, heads, k = checks.tensor("query", query, HALF, ("T", "H", "D"))
    _, kv_heads, _ = checks.tensor("key", key, query.dtype, (m, "Hk", k))
    check_write(key, value, kv_cache, slot_mapping)
    if not (heads and kv_heads) or m * (heads + 2 * kv_heads) >= 2**30:
        raise ValueError(f"query and key must have heads, under 2³⁰ in all, got {m} tokens of {heads} and {kv_heads}")
    if kv_cache.shape[0] * kv_cache.shape[2] > 2**32:
        raise ValueError(f"kv_cache must have at most 2³² slots, got shape {list(kv_cache.shape)}")
    if q_weight is not None or k_weight is not None:
        checks.tensor("q_weight", q_weight, query.dtype, (k,))
        checks.tensor("k_weight", k_weight, query.dtype, (k,))
    outputs = call.empty(query.shape, query.dtype), call.empty(key.shape, key.dtype)
    cached = value, kv_cache, slot_mapping
    _run(call, RopeArgs(query, key, *outputs, q_weight, k_weight, positions, cos_sin_cache, eps, *cached))
    return outputs


_cached_operator = Operator(
    "rope_and_cache_kv",
    "(Tensor query, Tensor key, Tensor value, Tensor(a!) kv_cache, Tensor slot_mapping, Tensor? positions, "
    "Tensor cos_sin_cache, Tensor? q_weight, Tensor? k_weight, float eps) -> (Tensor, Tensor)",
    _bind_cached,
)


def rope_and_cache_kv(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    positions: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`qk_norm_rope`, and `concat_and_cache_kv` of the rotated keys, in one launch. Without weights there is no norm.

    Args:
        query: fp16 or bf16 `[T, H, D]`.
        key: `[T, Hk, D]`, of the same dtype, like `value`.
        kv_cache: `[blocks, Hk, B, 2D]` of that dtype, with its axes in any order in memory.
        slot_mapping: int64, with at most `T` entries. A token without one, or with a negative one, is only rotated.
        positions: As above, or None if row `t` of `cos_sin_cache` is that of token `t`.

    Returns:
        The rotated queries and keys, contiguous.
    """
    angles = positions, cos_sin_cache
    return _cached_operator(query, key, value, kv_cache, slot_mapping, *angles, q_weight, k_weight, float(eps))
