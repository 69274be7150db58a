"""The Triton kernels that give each row one scale, with or without SwiGLU before it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.dtypes import DTYPES
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config, Problem, Variant
from ..core.streaming import Stream, streaming_variant
from ..formats.fp8 import FP8_MAX
from ..formats.scaling import encode
from ..gemm.activations import silu

WIDEST_WHOLE = 32768  # As fp32, half of an SM's registers.
_CHUNK = 8192


class RowArgs(NamedTuple):
    x: torch.Tensor
    """`[S, k]`, or `[S, 2k]` if gated."""
    q: torch.Tensor
    """fp8 or int8 codes, or in a half type the values themselves."""
    s: torch.Tensor
    counts: torch.Tensor | None = None
    """They sum to the number of live rows. None means that all are live."""


@triton.jit
def _values(
    values: Matrix,
    rows: tl.tensor,
    offs_k: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    GATED: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None] & (offs_k < k)
    x = load_floats(values, 0, rows[:, None], offs_k, mask, EVICT)
    if GATED:
        x = silu(x) * load_floats(values, 0, rows[:, None], offs_k.to(tl.int64) + k, mask, EVICT)
    return x


@triton.jit(do_not_specialize=["m", "lists"])
def _quantize_rows(
    values: Matrix,
    codes: Matrix,
    scales: Matrix,
    counts: Matrix,  # [lists], or None
    m: tl.tensor,
    k: tl.tensor,
    lists: tl.tensor,
    GATED: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    CODES: tl.constexpr = codes.ptr.dtype.element_ty
    SCALED: tl.constexpr = CODES.primitive_bitwidth == 8
    LIMIT: tl.constexpr = 127.0 if CODES.is_int8() else FP8_MAX
    rows = m
    if counts is not None:
        each = tl.load(at(counts, 0, 0, tl.arange(0, BLOCK_L)), tl.arange(0, BLOCK_L) < lists, other=0)
        rows = tl.minimum(tl.maximum(tl.sum(each.to(tl.int64), 0), 0), m).to(m.dtype)
    lanes = tl.arange(0, BLOCK_K)[None, :]

    for tile in tl.range(
        tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0), num_stages=STAGES if WHOLE else 1
    ):
        offs_m = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = offs_m < rows
        scale = tl.full((BLOCK_M,), 1.0, tl.float32)
        if WHOLE:
            x = _values(values, offs_m, lanes, live, k, GATED, EVICT)
            if SCALED:
                scale = tl.div_rn(tl.max(tl.abs(x), 1), LIMIT)
            pointers = at(codes, 0, offs_m[:, None], lanes)
            tl.store(pointers, encode(x, scale, CODES), live[:, None] & (lanes < k), eviction_policy=EVICT)
        else:
            if SCALED:
                largest = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
                for start in tl.range(0, k, BLOCK_K, num_stages=STAGES):
                    largest = tl.maximum(largest, tl.abs(_values(values, offs_m, start + lanes, live, k, GATED, "")))
                scale = tl.div_rn(tl.max(largest, 1), LIMIT)
            for start in tl.range(0, k, BLOCK_K, num_stages=STAGES):
                offs_k = start + lanes
                y = encode(_values(values, offs_m, offs_k, live, k, GATED, EVICT), scale, CODES)
                pointers = at(codes, 0, offs_m[:, None], offs_k)
                tl.store(pointers, y, live[:, None] & (offs_k < k), eviction_policy=EVICT)
        tl.store(at(scales, 0, 0, offs_m), scale, live)


def _stream(is_gated: Callable[[Problem], bool], has_dead_rows: bool, widest: int, problem: Problem) -> Stream:
    unit = min(triton.next_power_of_2(problem.k), widest)
    element_bytes = DTYPES[problem.dtype].itemsize * (1 + is_gated(problem))
    return Stream(problem.m, min(problem.k, unit), element_bytes, unit, has_dead_rows=has_dead_rows)


def _plan(stream_of: Callable[[Problem], Stream], plan: Plan, problem: Problem, args: RowArgs, config: Config) -> None:
    x, q, _, counts = args
    stream = stream_of(problem)
    tile = stream.tile(config)
    lists = 0 if counts is None else len(counts)
    stream.launch(
        plan,
        _quantize_rows,
        triton.cdiv(len(q), tile.rows),
        config,
        *(*map(matrix, args), *q.shape, lists),
        GATED=x.shape[1] > q.shape[1],
        WHOLE=problem.k <= tile.columns,
        BLOCK_L=triton.next_power_of_2(max(lists, 1)),
        BLOCK_M=tile.rows,
        BLOCK_K=tile.columns,
        makes_room=True,
    )


def row_variants(is_gated: Callable[[Problem], bool], *, has_dead_rows: bool) -> tuple[Variant, Variant]:
    """`whole` holds a row in registers and reads it once. `chunked` reads a wide row again, from the cache."""
    whole, chunked = (partial(_stream, is_gated, has_dead_rows, widest) for widest in (WIDEST_WHOLE, _CHUNK))
    return (
        streaming_variant(
            "whole",
            partial(_plan, whole),
            whole,
            takes=lambda problem: problem.k <= WIDEST_WHOLE,
            # The widest rows leave an SM one program, whose loads and stores cannot overlap.
            suits=lambda problem, device: problem.k <= WIDEST_WHOLE // 2 or problem.m <= 2 * device.sm_count,
        ),
        streaming_variant("chunked", partial(_plan, chunked), chunked, searches=lambda problem: problem.k > _CHUNK),
    )
