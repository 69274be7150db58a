"""The Triton kernel that gives each run of `group` columns a scale of its own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.dtypes import DTYPES, FP8
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.numerics import cast, widen
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config
from ..core.streaming import Stream, streaming_variant
from ..formats.fp8 import FP8_MAX
from ..formats.scaling import DEFAULT_EPS, LIMITS, by_amax, by_power_of_two, row_amax
from ..formats.ue8m0 import exponent_pointers, power_of_two
from ..gemm.activations import silu

V1_LEAST_RATIO = tl.constexpr(1e-10)


class GroupQuant(NamedTuple):
    m: int
    """Rows; with a mask, the live rows of all experts together."""
    k: int
    """The width of the output."""
    group: int = 128
    fused: bool = False
    masked: bool = False
    experts: int = 1
    dtype: str = "bf16"
    quant: str = "fp8"
    scales: str = "row"
    ue8m0: bool = False
    version: int = 2


class GroupArgs(NamedTuple):
    x: torch.Tensor
    """`[E, T, k]`, or `[E, T, 2k]` if fused."""
    q: torch.Tensor
    s: torch.Tensor
    """fp32 `[E, T, G]` or int32 `[E, T, ceil(G / 4)]`."""
    masked_m: torch.Tensor | None = None
    eps: float = DEFAULT_EPS.value
    low: float = -FP8_MAX.value
    high: float = FP8_MAX.value

    @property
    def bounds(self) -> tuple[float, float]:
        """The caller's limits, as far as the codes' dtype reaches."""
        least, most = LIMITS[self.q.dtype]
        return max(self.low, least), min(self.high, most)


@triton.jit(do_not_specialize=["experts", "m"])
def _quantize_groups(
    values: Matrix,
    codes: Matrix,
    scales: Matrix,
    masks: Matrix,  # [experts], or None
    experts: tl.tensor,
    m: tl.tensor,
    groups: tl.tensor,
    column_tiles: tl.tensor,
    eps: tl.tensor,
    limit: tl.tensor,
    inverse_limit: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    GROUP: tl.constexpr,
    FUSED: tl.constexpr,
    UE8M0: tl.constexpr,
    V1: tl.constexpr,
    CLAMP: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Small calls are all latency, so a program finds its addresses while the kernel ahead still runs. It cannot if
    # they depend on the mask, or if multibuffering moves loads in front of the loop.
    WAITS_LATE: tl.constexpr = masks is None and STAGES == 1
    await_inputs(PDL and not WAITS_LATE)
    if masks is not None:
        # Only live tiles are numbered, so the programs share them evenly however skewed the experts are.
        offs_e = tl.arange(0, BLOCK_E)
        live = tl.load(at(masks, 0, 0, offs_e), offs_e < experts, other=0)
        ends = tl.cumsum(tl.cdiv(tl.minimum(tl.maximum(live, 0), m), BLOCK_M), 0)
        row_tiles = tl.max(ends, 0)
    else:
        row_tiles = experts * tl.cdiv(m, BLOCK_M)
    slots = tl.arange(0, BLOCK_M * BLOCK_G)
    lanes = tl.arange(0, BLOCK_K)[None, :]

    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), num_stages=STAGES):
        row_tile = tl.cast(tile // column_tiles, tl.int32)
        offs_g = (tile - row_tile * column_tiles) * BLOCK_G + slots % BLOCK_G
        if masks is not None:
            passed = ends <= row_tile
            expert = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
            row_tile -= tl.max(tl.where(passed, ends, 0), 0)
            rows = tl.minimum(tl.load(at(masks, 0, 0, expert)), m)
        elif BLOCK_E > 1:
            expert = (row_tile // tl.cdiv(m, BLOCK_M)).to(tl.int64)
            row_tile %= tl.cdiv(m, BLOCK_M)
            rows = m
        else:
            expert = 0
            rows = m
        offs_m = row_tile.to(tl.int64) * BLOCK_M + slots // BLOCK_G
        offs_k = offs_g.to(tl.int64)[:, None] * GROUP + lanes
        real = (offs_m < rows) & (offs_g < groups)
        mask = real[:, None] & (lanes < GROUP)

        await_inputs(PDL and WAITS_LATE)
        x = load_floats(values, expert, offs_m[:, None], offs_k, mask, EVICT)
        if FUSED:
            up = load_floats(values, expert, offs_m[:, None], offs_k + groups * GROUP, mask, EVICT)
            x = widen(cast(widen(cast(silu(x), values.ptr.dtype.element_ty)) * up, values.ptr.dtype.element_ty))

        if UE8M0:
            ratio = tl.div_rn(row_amax(x, eps), limit)
            y, exponent = by_power_of_two(x, tl.maximum(ratio, V1_LEAST_RATIO) if V1 else ratio)
            scale = power_of_two(exponent)
        elif V1:
            scale = tl.div_rn(row_amax(x, eps), limit)
            y = tl.div_rn(x, tl.where(scale > 0, scale, 1.0)[:, None])
        else:
            y, scale = by_amax(x, eps, limit, inverse_limit)
        if CLAMP:
            y = tl.minimum(tl.maximum(y, least), most)
        y = y.to(tl.int8) if codes.ptr.dtype.element_ty == tl.int8 else cast(y, tl.float8e4nv)
        tl.store(at(codes, expert, offs_m[:, None], offs_k), y, mask, eviction_policy=EVICT)

        if scales.ptr.dtype.element_ty == tl.int32:
            in_word = (offs_m < rows) & ((offs_g & -4) < groups)
            byte = tl.where(real, exponent, 0).to(tl.uint8)
            tl.store(exponent_pointers(scales, expert, offs_m, offs_g), byte, in_word)
        else:
            tl.store(at(scales, expert, offs_m, offs_g), scale, real)


def _stream(problem: GroupQuant) -> Stream:
    unit = triton.next_power_of_2(problem.group)
    element_bytes = DTYPES[problem.dtype].itemsize * (1 + problem.fused)
    return Stream(problem.m, problem.k // problem.group * unit, element_bytes, unit, has_dead_rows=problem.masked)


def _as_one_matrix(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Merges the two leading axes if every tensor allows it, so that tiles can span them."""
    try:
        return [each.view(1, each.shape[0] * each.shape[1], each.shape[2]) for each in tensors]
    except (RuntimeError, ValueError):
        return tensors


def _plan(plan: Plan, problem: GroupQuant, args: GroupArgs, config: Config) -> None:
    tensors = [args.x, args.q, args.s]
    x, q, s = tensors if problem.masked else _as_one_matrix(tensors)
    experts, m, _ = q.shape
    stream = _stream(problem)
    tile = stream.tile(config)
    block_g = tile.columns // stream.unit
    column_tiles = triton.cdiv(s.shape[2] * (4 if s.dtype == torch.int32 else 1), block_g)
    stream.launch(
        plan,
        _quantize_groups,
        experts * triton.cdiv(m, tile.rows) * column_tiles,
        config,
        # A lone matrix's outer stride follows the batch size, and would only ask for more binaries.
        *(matrix(each[0] if experts == 1 else each) for each in (x, q)),
        *(matrix(s, varying=True), matrix(args.masked_m), experts, m, problem.k // problem.group, column_tiles),
        *(args.eps, args.high, 1 / args.high, *args.bounds),
        GROUP=problem.group,
        FUSED=problem.fused,
        UE8M0=problem.ue8m0,
        V1=problem.version == 1,
        CLAMP=args.bounds != LIMITS[FP8],  # The cast to fp8 saturates by itself.
        BLOCK_E=max(32, triton.next_power_of_2(experts)) if experts > 1 or problem.masked else 1,
        BLOCK_M=tile.rows,
        BLOCK_G=block_g,
        BLOCK_K=stream.unit,
        makes_room=True,
    )


TILED = streaming_variant("tiled", _plan, _stream)
