"""Sorting the *pairs* of a token and a choice by expert. Both ways are stable, so they give the same rows.

For a few tokens, each expert's program reads all pairs, which takes one launch. For many, each program ranks a chunk
of pairs among themselves, and a second launch adds what the other chunks counted.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import at, matrix
from ..core.overlap import await_inputs
from ..core.plan import Plan
from .schedule import padded

_SHORT_STEP, _LONG_STEP = 256, 2048
_MOST_IN_ONE_LAUNCH = 2 * _LONG_STEP
_CHUNK, _COMPARED = tl.constexpr(512), tl.constexpr(64)
_COUNTS_PER_STEP = tl.constexpr(16384)


class Choices(NamedTuple):
    ids: Varying
    """`[tokens, TOPK]`"""
    expert_map: Varying
    """`[mapped]`, or None."""
    tokens: Varying
    experts: Varying
    mapped: Varying
    TOPK: Constant

    @classmethod
    def of(cls, ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> "Choices":
        mapped = 0 if expert_map is None else len(expert_map)
        return cls(matrix(ids), matrix(expert_map), len(ids), experts, mapped, ids.shape[1])


class Sort(NamedTuple):
    choices: Choices
    ends: Any
    """Of each expert's rows."""
    sources: Any
    """The token of each row."""
    places: Any
    """The row of each pair, or -1."""
    counts: Any
    """`[chunks, PADDED]`, or None if one launch sorts."""
    programs: Varying
    PADDED: Constant
    STEP: Constant
    """How many pairs a program reads at once, if one launch sorts."""

    @classmethod
    def of(cls, plan: Plan, ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> "Sort":
        ends, sources, places = (plan.empty((size,), torch.int32) for size in (experts, ids.numel(), ids.numel()))
        programs, counts, width = experts, None, 0
        if ids.numel() > _MOST_IN_ONE_LAUNCH:
            programs, width = triton.cdiv(ids.numel(), _CHUNK.value), padded(experts)
            counts = plan.empty((programs, width), torch.int32)
        step = _SHORT_STEP if ids.numel() <= _SHORT_STEP else _LONG_STEP
        return cls(Choices.of(ids, expert_map, experts), ends, sources, places, counts, programs, width, step)


@triton.jit
def local_experts(choices: Choices, pairs: tl.tensor, PAST_L1: tl.constexpr = False) -> tl.tensor:
    """The expert of each pair, or `experts` if it has none here."""
    CACHE: tl.constexpr = ".cg" if PAST_L1 else ""
    pointers = at(choices.ids, 0, pairs // choices.TOPK, pairs % choices.TOPK)
    ids = tl.load(pointers, pairs < choices.tokens * choices.TOPK, other=-1, cache_modifier=CACHE)
    if choices.expert_map is not None:
        is_known = (ids >= 0) & (ids < choices.mapped)
        ids = tl.load(at(choices.expert_map, 0, 0, ids), is_known, other=-1, cache_modifier=CACHE)
    return tl.where((ids >= 0) & (ids < choices.experts), ids, choices.experts).to(tl.int32)


@triton.jit
def _find_rows(sort: Sort, expert: tl.tensor) -> None:
    lanes = tl.arange(0, sort.STEP)
    earlier = tl.zeros_like(lanes)
    for first in range(0, sort.choices.tokens * sort.choices.TOPK, sort.STEP):
        earlier += (local_experts(sort.choices, first + lanes) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, sort.choices.tokens * sort.choices.TOPK, sort.STEP):
        pairs = first + lanes
        ids = local_experts(sort.choices, pairs)
        mine = ids == expert
        places = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(sort.sources + places, pairs // sort.choices.TOPK, mine)
        skipped = (ids == tl.where(expert == 0, sort.choices.experts, -1)) & (
            pairs < sort.choices.tokens * sort.choices.TOPK
        )
        tl.store(sort.places + pairs, tl.where(mine, places, -1), mine | skipped)
        end += tl.sum(mine.to(tl.int32), 0)
    tl.store(sort.ends + expert, end)


@triton.jit
def _rank_chunk(sort: Sort, chunk: tl.tensor) -> None:
    """Leaves in `places` how many earlier pairs of the chunk have each one's expert."""
    lanes, counts = tl.arange(0, _COMPARED), tl.zeros((sort.PADDED,), tl.int32)
    for first in range(0, _CHUNK, _COMPARED):
        pairs = chunk * _CHUNK + first + lanes
        ids = local_experts(sort.choices, pairs)
        ranks = tl.sum(((ids[:, None] == ids[None, :]) & (lanes[:, None] < lanes[None, :])).to(tl.int32), 0)
        bins = tl.minimum(ids, sort.PADDED - 1)
        tl.store(sort.places + pairs, ranks + tl.gather(counts, bins, 0), ids < sort.choices.experts)
        counts += tl.histogram(bins, sort.PADDED, ids < sort.choices.experts)
    tl.store(sort.counts + chunk * sort.PADDED + tl.arange(0, sort.PADDED), counts)


@triton.jit
def begin_sort(sort: Sort, program: tl.tensor) -> None:
    """For each of the sort's `programs`, in a launch that may do other work too."""
    if sort.counts is None:
        _find_rows(sort, program)
    else:
        _rank_chunk(sort, program)


@triton.jit
def place_kernel(sort: Sort, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    STEP: tl.constexpr = max(_COUNTS_PER_STEP // sort.PADDED, 1)
    chunk, experts = tl.program_id(0), tl.arange(0, sort.PADDED)
    pairs = chunk * _CHUNK + tl.arange(0, _CHUNK)
    ids = local_experts(sort.choices, pairs)
    ranks = tl.load(sort.places + pairs, ids < sort.choices.experts)
    totals, later = tl.zeros_like(experts), tl.zeros_like(experts)
    for first in range(0, sort.programs, STEP):
        chunks = (first + tl.arange(0, STEP))[:, None]
        counts = tl.load(sort.counts + chunks * sort.PADDED + experts[None, :], chunks < sort.programs, other=0)
        totals += tl.sum(counts, 0)
        later += tl.sum(tl.where(chunks >= chunk, counts, 0), 0)
    ends = tl.cumsum(totals, 0)
    places = tl.gather(ends - later, tl.minimum(ids, sort.PADDED - 1), 0) + ranks
    tl.store(sort.sources + places, pairs // sort.choices.TOPK, ids < sort.choices.experts)
    tl.store(
        sort.places + pairs,
        tl.where(ids < sort.choices.experts, places, -1),
        pairs < sort.choices.tokens * sort.choices.TOPK,
    )
    if chunk == 0:
        tl.store(sort.ends + experts, ends, experts < sort.choices.experts)


def plan_end_of_sort(plan: Plan, sort: Sort) -> None:
    if sort.counts is not None:
        plan.launch(place_kernel, (sort.programs,), sort, num_warps=8)
