"""The step between the QKV product and attention: each head's RMSNorm, and then its rotation by position."""

from functools import partial
from typing import NamedTuple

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
from ..core.tolerance import Close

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


class RopeArgs(NamedTuple):
    query: torch.Tensor
    """`[m, heads, k]`, like the next three."""
    key: torch.Tensor
    query_out: torch.Tensor
    key_out: torch.Tensor
    query_gains: torch.Tensor
    key_gains: torch.Tensor
    positions: torch.Tensor
    cos_sin: torch.Tensor
    eps: float = 1e-6


class _Heads(NamedTuple):
    source: Matrix
    out: Matrix
    gains: Matrix


class _Angles(NamedTuple):
    positions: Matrix
    cos_sin: Matrix
    last: Varying
    """The table's last row."""


@triton.jit
def _rotate(
    heads: _Heads,
    angles: _Angles,
    rows: tl.tensor,
    m: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    RUNS: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """A head is read in `RUNS` of (start, width, padded width): the two halves that rotate, and any rest."""
    token, head = rows // HEADS, rows % HEADS
    position = tl.load(at(angles.positions, 0, 0, token), token < m, other=0)
    position = tl.minimum(tl.maximum(position, 0), angles.last)
    squares = tl.zeros(rows.shape, tl.float32)
    parts: tl.tuple = ()
    for i in tl.static_range(len(RUNS)):
        # The gains are read in the tile's shape, or they would reach its threads through shared memory.
        lanes = tl.broadcast_to(tl.arange(0, RUNS[i][2])[None, :], (rows.shape[0], RUNS[i][2]))
        x = load_floats(heads.source, token, head, RUNS[i][0] + lanes, (token < m) & (lanes < RUNS[i][1]), EVICT)
        squares += tl.sum(x * x, 1, keep_dims=True)
        parts += (x * load_floats(heads.gains, 0, 0, RUNS[i][0] + lanes, lanes < RUNS[i][1], ""),)
    lanes = tl.arange(0, RUNS[0][2])[None, :]
    cos = load_floats(angles.cos_sin, 0, position, lanes, lanes < RUNS[0][1], "")
    sin = load_floats(angles.cos_sin, 0, position, RUNS[1][0] + lanes, lanes < RUNS[0][1], "")
    scale = tl.rsqrt(squares / (RUNS[-1][0] + RUNS[-1][1]) + eps)
    rotated = (parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin) + parts[2:]
    for i in tl.static_range(len(RUNS)):
        lanes = tl.arange(0, RUNS[i][2])[None, :]
        out = cast(rotated[i] * scale, heads.out.ptr.dtype.element_ty)
        tl.store(at(heads.out, token, head, RUNS[i][0] + lanes), out, (token < m) & (lanes < RUNS[i][1]))


@triton.jit(do_not_specialize=["m"])
def _norm_rope(
    query: _Heads,
    key: _Heads,
    angles: _Angles,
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
    await_inputs(PDL)
    rows, query_tiles = tl.arange(0, BLOCK_M)[:, None], tl.cdiv(m * HEADS, BLOCK_M)
    tiles = query_tiles + tl.cdiv(m * KV_HEADS, BLOCK_M)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        if tile < query_tiles:
            _rotate(query, angles, tile * BLOCK_M + rows, m, eps, HEADS, RUNS, EVICT)
        else:
            _rotate(key, angles, (tile - query_tiles) * BLOCK_M + rows, m, eps, KV_HEADS, RUNS, EVICT)


def _stream(problem: NormRope) -> Stream:
    """Its rows are halves of heads, of which each thread holds the same columns."""
    half = triton.next_power_of_2(triton.cdiv(problem.k, 2))
    return Stream(problem.m * (problem.heads + problem.kv_heads), half, element_bytes=4, unit=half)


def _plan(plan: Plan, problem: NormRope, args: RopeArgs, config: Config) -> None:
    m, heads, kv_heads, k, rope = problem[:5]
    stream, half = _stream(problem), rope // 2
    rows = stream.tile(config).rows
    runs = (0, half), (half, half), (rope, k - rope)
    stream.launch(
        plan,
        _norm_rope,
        triton.cdiv(m * heads, rows) + triton.cdiv(m * kv_heads, rows),
        config,
        _Heads(*map(matrix, (args.query, args.query_out, args.query_gains))),
        _Heads(*map(matrix, (args.key, args.key_out, args.key_gains))),
        _Angles(matrix(args.positions, varying=True), matrix(args.cos_sin), len(args.cos_sin) - 1),
        *(m, args.eps),
        HEADS=heads,
        KV_HEADS=kv_heads,
        RUNS=tuple((start, width, triton.next_power_of_2(width)) for start, width in runs if width),
        BLOCK_M=rows,
    )


def _reference(problem: NormRope, args: RopeArgs) -> None:
    positions = args.positions[: problem.m].clamp(0, len(args.cos_sin) - 1)
    turn = torch.complex(*args.cos_sin[positions, None].float().chunk(2, -1))
    half = turn.shape[-1]
    for x, gains, out in (args.query, args.query_gains, args.query_out), (args.key, args.key_gains, args.key_out):
        normed = F.rms_norm(x.float(), (problem.k,), gains.float(), args.eps)
        real, imaginary, rest = normed.split([half, half, problem.k - problem.rope], -1)
        turned = torch.complex(real, imaginary) * turn
        out.copy_(torch.cat([turned.real, turned.imag, rest], -1))


def _make_args(problem: NormRope, draw: Draw) -> RopeArgs:
    m, heads, kv_heads, k, rope = problem[:5]
    dtype = DTYPES[problem.dtype]
    query, key, _ = draw.normal((m, heads + 2 * kv_heads, k), dtype).split([heads, kv_heads, kv_heads], 1)
    outputs = draw.empty(query.shape, dtype), draw.empty(key.shape, dtype)
    gains = draw.uniform((k,), dtype, 0.5, 1.5), draw.uniform((k,), dtype, 0.5, 1.5)
    positions, cos_sin = (
        draw.integers((m,), torch.int64, 0, _POSITIONS),
        draw.uniform((_POSITIONS, rope), dtype, -1, 1),
    )
    return RopeArgs(query, key, *outputs, *gains, positions, cos_sin)


def _check(problem: NormRope) -> None:
    if problem.rope > problem.k or problem.rope % 2:
        raise ValueError(f"rope must be even and at most k={problem.k}, got {problem.rope}")


def _batch_invariant(problem: NormRope, device: Device) -> Config:
    """The tile and its threads set the order of a head's sum, so every batch gets those of a middling one."""
    return NORM_ROPE.heuristics(problem._replace(m=64), device)[0]


NORM_ROPE: Kernel = declare(
    Kernel(
        name="norm_rope",
        summary="RMSNorm and rotary embedding of each head of the queries and keys",
        operators={"qk_norm_rope": {}},
        problem=NormRope,
        batch="m",
        sizes=("heads", "kv_heads", "k", "rope"),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16")},
        check_problem=_check,
        variants=(streaming_variant("tiled", _plan, _stream),),
        batch_invariant=_batch_invariant,
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"query_out": _ROUNDED, "key_out": _ROUNDED},
        cost=lambda problem: Cost(4 * problem.m * (problem.heads + problem.kv_heads) * problem.k),
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(NormRope(9, 4, 2, 64, 64), NormRope(5, 3, 1, 40, 24, "fp16")),
        usual=tuple(map(NormRope, (16, 512, 8192))),
    )
)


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
    if checks.tensor("positions", positions, (torch.int64, torch.int32), ("T",))[0] < m:
        raise ValueError(f"positions must have an entry for each of the {m} tokens, got {len(positions)}")
    known, rotated = checks.tensor("cos_sin_cache", cos_sin_cache, FLOATS, ("P", "R"))
    if not known or rotated % 2 or not 0 < rotated <= k:
        raise ValueError(f"cos_sin_cache must have rows of an even width up to {k}, got {list(cos_sin_cache.shape)}")
    outputs = call.empty(query.shape, query.dtype), call.empty(key.shape, key.dtype)
    queries, keys, *results = (each.unflatten(1, (each.shape[1] // k, k)) for each in (query, key, *outputs))
    problem = NormRope(m, queries.shape[1], keys.shape[1], k, rotated, NAMES[query.dtype])
    args = RopeArgs(queries, keys, results[0], results[1], q_weight, k_weight, positions, cos_sin_cache, eps)
    call.run(NORM_ROPE, problem, args)
    return outputs


OPERATOR = Operator(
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
    return OPERATOR(query, key, q_weight, k_weight, float(eps), positions, cos_sin_cache)
