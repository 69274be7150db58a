"""The Triton kernels that give each row one scale, with or without SwiGLU before it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.dtypes import DTYPES
from ..core.numerics import cast
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config, Problem, Variant
from ..core.streaming import Stream, grid, streaming_variant
from ..formats.fp8 import FP8_MAX
from ..gemm.activations import silu
from .arithmetic import finite_ratio, load_floats

_WIDEST_WHOLE = 32768  # As fp32, half of an SM's registers.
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
def _live_rows(
    counts_ptr: tl.tensor, lists: tl.tensor, stride: tl.tensor, m: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    if counts_ptr is not None:
        offs = tl.arange(0, BLOCK)
        counts = tl.load(counts_ptr + offs.to(tl.int64) * stride, offs < lists, other=0)
        m = tl.minimum(tl.maximum(tl.sum(counts.to(tl.int64), 0), 0), m).to(m.dtype)
    return m


@triton.jit
def _values(
    x_rows: tl.tensor,
    offs_k: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    stride_xk: tl.tensor,
    GATED: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None] & (offs_k < k)
    x = load_floats(x_rows + offs_k.to(tl.int64) * stride_xk, mask, EVICT)
    if GATED:
        up = load_floats(x_rows + (offs_k.to(tl.int64) + k) * stride_xk, mask, EVICT)
        x = silu(x) * up
    return x


@triton.jit
def _encode(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    y = x * finite_ratio(1.0, scale)[:, None]
    if dtype == tl.int8:
        # Adding 1.5 · 2^23 leaves the nearest integer in the low bits, and spares the slow conversion unit.
        codes = (y + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        codes = cast(y, dtype)
    return codes


@triton.jit(do_not_specialize=["m", "lists"])
def _quantize_rows(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    s_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # [lists], or None
    m: tl.tensor,
    k: tl.tensor,
    lists: tl.tensor,
    stride_xm: tl.tensor,
    stride_xk: tl.tensor,
    stride_qm: tl.tensor,
    stride_qk: tl.tensor,
    stride_s: tl.tensor,
    stride_counts: tl.tensor,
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
    CODES: tl.constexpr = q_ptr.dtype.element_ty
    SCALED: tl.constexpr = CODES.primitive_bitwidth == 8
    LIMIT: tl.constexpr = 127.0 if CODES.is_int8() else FP8_MAX
    rows = _live_rows(counts_ptr, lists, stride_counts, m, BLOCK_L)
    lanes = tl.arange(0, BLOCK_K)[None, :]

    for tile in tl.range(
        tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0), num_stages=STAGES if WHOLE else 1
    ):
        offs_m = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = offs_m < rows
        x_rows = x_ptr + offs_m[:, None] * stride_xm
        q_rows = q_ptr + offs_m[:, None] * stride_qm
        scale = tl.full((BLOCK_M,), 1.0, tl.float32)
        if WHOLE:
            x = _values(x_rows, lanes, live, k, stride_xk, GATED, EVICT)
            if SCALED:
                scale = tl.div_rn(tl.max(tl.abs(x), 1), LIMIT)
            pointers = q_rows + lanes.to(tl.int64) * stride_qk
            tl.store(pointers, _encode(x, scale, CODES), live[:, None] & (lanes < k), eviction_policy=EVICT)
        else:
            if SCALED:
                largest = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
                for start in tl.range(0, k, BLOCK_K, num_stages=STAGES):
                    largest = tl.maximum(largest, tl.abs(_values(x_rows, start + lanes, live, k, stride_xk, GATED, "")))
                scale = tl.div_rn(tl.max(largest, 1), LIMIT)
            for start in tl.range(0, k, BLOCK_K, num_stages=STAGES):
                offs_k = start + lanes
                codes = _encode(_values(x_rows, offs_k, live, k, stride_xk, GATED, EVICT), scale, CODES)
                pointers = q_rows + offs_k.to(tl.int64) * stride_qk
                tl.store(pointers, codes, live[:, None] & (offs_k < k), eviction_policy=EVICT)
        tl.store(s_ptr + offs_m * stride_s, scale, live)


def _stream(is_gated: Callable[[Problem], bool], has_dead_rows: bool, widest: int, problem: Problem) -> Stream:
    unit = min(triton.next_power_of_2(problem.k), widest)
    element_bytes = DTYPES[problem.dtype].itemsize * (1 + is_gated(problem))
    return Stream(problem.m, min(problem.k, unit), element_bytes, unit, has_dead_rows=has_dead_rows)


def _plan(stream_of: Callable[[Problem], Stream], plan: Plan, problem: Problem, args: RowArgs, config: Config) -> None:
    x, q, s, counts = args
    stream = stream_of(problem)
    tile = stream.tile(config)
    lists = 0 if counts is None else len(counts)
    plan.launch(
        _quantize_rows,
        grid(triton.cdiv(len(q), tile.rows), config, plan.device),
        *args,
        *q.shape,
        lists,
        *x.stride(),
        *q.stride(),
        s.stride(0),
        0 if counts is None else counts.stride(0),
        GATED=x.shape[1] > q.shape[1],
        WHOLE=problem.k <= tile.columns,
        BLOCK_L=triton.next_power_of_2(max(lists, 1)),
        BLOCK_M=tile.rows,
        BLOCK_K=tile.columns,
        **stream.keywords(config),
    )


def row_variants(is_gated: Callable[[Problem], bool], *, has_dead_rows: bool) -> tuple[Variant, Variant]:
    """`whole` holds a row in registers and reads it once. `chunked` reads a wide row again, from the cache."""
    whole, chunked = (partial(_stream, is_gated, has_dead_rows, widest) for widest in (_WIDEST_WHOLE, _CHUNK))
    return (
        streaming_variant(
            "whole",
            _quantize_rows,
            partial(_plan, whole),
            whole,
            takes=lambda problem: problem.k <= _WIDEST_WHOLE,
            # The widest rows leave an SM one program, whose loads and stores cannot overlap.
            suits=lambda problem, device: problem.k <= _WIDEST_WHOLE // 2 or problem.m <= 2 * device.sm_count,
        ),
        streaming_variant(
            "chunked", _quantize_rows, partial(_plan, chunked), chunked, searches=lambda problem: problem.k > _CHUNK
        ),
    )
