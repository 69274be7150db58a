"""The launches around an MoE layer's two products: sorting and quantizing before, and the weighted sum after.

A product admits the next launch only once the sort has ended, so those behind it read the routing before they wait.
They read it from L2, since until the wait L1 may hold an earlier call's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.matrix import Matrix, at, matrix
from ..core.numerics import cast, widen
from ..core.overlap import FEW_ROWS, admit_kernel_behind, admit_then_await, await_kernel_ahead
from ..core.plan import Plan
from ..formats.fp8 import SCALE_BLOCK
from ..formats.scaling import quantize
from ..gemm.activations import silu
from ..gemm.reorder import reordered
from ..gemm.split_k import sum_partials
from .sorting import Sort, begin_sort, plan_end_of_sort

_WARPS = 8
_QUANTIZED_PER_PROGRAM = 4096
_ADDED_PER_PROGRAM = 1024
_SUMMED_PER_PROGRAM = 1024
_MOST_KEPT_BYTES = 16 << 20


class _Groups(NamedTuple):
    """A program's consecutive scale groups, which may span rows, and their elements."""

    numbers: tl.tensor
    are_live: tl.tensor
    row: tl.tensor
    columns: tl.tensor
    live: tl.tensor


@triton.jit
def _groups(program: tl.tensor, rows: tl.tensor, K: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> _Groups:
    numbers = program.to(tl.int64) * COUNT + tl.arange(0, COUNT)
    per_row = tl.cdiv(K, WIDTH)
    row = (numbers // per_row)[:, None]
    columns = (numbers % per_row * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    return _Groups(numbers, numbers // per_row < rows, row, columns, (row < rows) & (columns < K))


@triton.jit
def _store_quantized(
    x: tl.tensor, groups: _Groups, codes_ptr: tl.tensor, scales_ptr: tl.tensor, K: tl.tensor, KEPT: tl.constexpr = False
) -> None:
    codes, scales = quantize(widen(x))
    tl.store(
        codes_ptr + groups.row * K + groups.columns, codes, groups.live, eviction_policy="evict_last" if KEPT else ""
    )
    tl.store(scales_ptr + groups.numbers, scales, groups.are_live)


@triton.jit
def route_kernel(
    sort: Sort,
    x: Matrix,  # [tokens, K]
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    KEPT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs sort, and the rest quantize tokens, or without scales reorder them for 4-bit weights."""
    admit_then_await(PDL)
    if tl.program_id(0) < sort.programs:
        begin_sort(sort, tl.program_id(0))
    elif codes_ptr is not None:
        groups = _groups(tl.program_id(0) - sort.programs, sort.choices.tokens, K, WIDTH, COUNT)
        values = tl.load(at(x, 0, groups.row, groups.columns), groups.live, other=0.0)
        if scales_ptr is None:
            tl.store(codes_ptr + groups.row * K + groups.columns, reordered(values), groups.live)
        else:
            _store_quantized(values, groups, codes_ptr, scales_ptr, K, KEPT)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["rows_ptr"])
def hidden_kernel(
    x_ptr: tl.tensor,  # [capacity, K], or with SPLITS the partial sums of gate and up, [SPLITS, capacity, 2K]
    out_ptr: tl.tensor,  # [capacity, K]
    scales_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    capacity: tl.tensor,
    K: tl.tensor,
    SPLITS: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Does for the intermediate what the first product could not: adding partial sums with SiLU, and quantizing."""
    admit_kernel_behind(PDL)
    groups = _groups(tl.program_id(0), tl.load(rows_ptr, cache_modifier=".cg"), K, WIDTH, COUNT)
    await_kernel_ahead(PDL)
    _, _, row, columns, live = groups
    if SPLITS == 1:
        x = tl.load(x_ptr + row * K + columns, live, other=0.0)
    else:
        gates, apart = x_ptr + row * (2 * K) + columns, capacity.to(tl.int64) * (2 * K)
        gate, up = sum_partials(gates, live, SPLITS, apart), sum_partials(gates + K, live, SPLITS, apart)
        x = cast(silu(gate) * up, ROUNDING)
    if scales_ptr is None:
        tl.store(out_ptr + row * K + columns, x, live)
    else:
        _store_quantized(x, groups, out_ptr, scales_ptr, K)


@triton.jit
def _token_and_columns(K: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    token, block = tl.program_id(0) // tl.cdiv(K, BLOCK), tl.program_id(0) % tl.cdiv(K, BLOCK)
    return token.to(tl.int64), (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)


@triton.jit
def spread_kernel(
    x: Matrix,  # [tokens, K]
    places_ptr: tl.tensor,
    rows_ptr: tl.tensor,  # [tokens · TOPK, K], sorted by expert
    K: tl.tensor,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copies each token to its rows, reordered for 4-bit weights."""
    admit_then_await(PDL)
    token, columns = _token_and_columns(K, BLOCK)
    values = reordered(tl.load(at(x, 0, token, columns), columns < K))
    for choice in tl.static_range(TOPK):
        place = tl.load(places_ptr + token * TOPK + choice).to(tl.int64)
        tl.store(rows_ptr + place * K + columns, values, columns < tl.where(place >= 0, K, 0))


@triton.jit
def combine_kernel(
    rows_ptr: tl.tensor,  # [tokens · TOPK, K], sorted by expert
    places_ptr: tl.tensor,
    weights: Matrix,  # [tokens, TOPK]
    out: Matrix,  # [tokens, K]
    factor: tl.tensor,
    K: tl.tensor,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CACHE: tl.constexpr = ".cg" if EARLY else ""
    EVICT: tl.constexpr = "" if EARLY else "evict_first"  # Rows that are yet to be read then stay in L2.
    admit_kernel_behind(PDL)
    await_kernel_ahead(PDL and not EARLY)
    token, columns = _token_and_columns(K, BLOCK)
    choices: tl.tuple = ()
    for choice in tl.static_range(TOPK):
        place = tl.load(places_ptr + token * TOPK + choice, cache_modifier=CACHE).to(tl.int64)
        choices += ((place, widen(tl.load(at(weights, 0, token, choice), cache_modifier=CACHE))),)
    await_kernel_ahead(PDL and EARLY)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOPK):
        place, weight = choices[choice]
        row = widen(
            tl.load(
                rows_ptr + place * K + columns, columns < tl.where(place >= 0, K, 0), other=0.0, eviction_policy=EVICT
            )
        )
        total += row * tl.where(place >= 0, weight, 0.0)
    tl.store(at(out, 0, token, columns), cast(total * factor, out.ptr.dtype.element_ty), columns < K)


class Rows:
    """Workspace for a product's input: rows of `dtype`, or fp8 with a scale for each 128 columns or for each row."""

    def __init__(self, plan: Plan, rows: int, k: int, quant: str, dtype: torch.dtype) -> None:
        self._width = triton.next_power_of_2(k) if quant == "fp8" else SCALE_BLOCK.value
        self._groups = rows * triton.cdiv(k, self._width)
        self.values = plan.empty((rows, k), dtype if quant == "none" else torch.float8_e4m3fn)
        self.scales = None if quant == "none" else plan.empty((rows, triton.cdiv(k, self._width)), torch.float32)

    def shared_out(self, elements: int) -> tuple[int, dict[str, Any]]:
        """How many programs write it at about `elements` each, and the constants that tell them how."""
        count = max(1, elements // self._width)
        return triton.cdiv(self._groups, count), {"WIDTH": self._width, "COUNT": count}


def plan_route(
    plan: Plan,
    x: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    into: Rows | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sorts the pairs by expert and quantizes `x`. Returns the experts' ends, rows' tokens and pairs' rows."""
    sort = Sort.of(plan, ids, expert_map, experts)
    programs, sizes = into.shared_out(_QUANTIZED_PER_PROGRAM) if into else (0, {"WIDTH": 0, "COUNT": 0})
    quantized = (into.values, into.scales) if into else (None, None)
    arguments = sort, matrix(x), *quantized, x.shape[1]
    # Each of a token's experts reads its codes again, and the weights in between would push them out of L2.
    sizes["KEPT"] = quantized[1] is not None and sort.counts is not None and x.numel() <= _MOST_KEPT_BYTES
    plan.launch(
        route_kernel, (sort.programs + programs,), *arguments, **sizes, num_warps=_WARPS, makes_room=sort.counts is None
    )
    plan_end_of_sort(plan, sort)
    return sort.ends, sort.sources, sort.places


def plan_hidden(plan: Plan, x: torch.Tensor, ends: torch.Tensor, into: Rows, rounding: tl.dtype) -> None:
    """Fills `into`, up to the last of `ends`, from activated rows or from partial sums."""
    splits = len(x) if x.dim() == 3 else 1
    programs, sizes = into.shared_out(_QUANTIZED_PER_PROGRAM if splits == 1 else _ADDED_PER_PROGRAM)
    arguments = x, into.values, into.scales, ends[-1:], *into.values.shape
    plan.launch(hidden_kernel, (programs,), *arguments, SPLITS=splits, ROUNDING=rounding, **sizes, num_warps=_WARPS)


def plan_spread(plan: Plan, x: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
    tokens, k = x.shape
    programs = tokens * triton.cdiv(k, _SUMMED_PER_PROGRAM)
    plan.launch(spread_kernel, (programs,), matrix(x), places, rows, k, len(places) // tokens, _SUMMED_PER_PROGRAM)


def plan_combine(
    plan: Plan, rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, factor: float, out: torch.Tensor
) -> None:
    tokens, k = out.shape
    plan.launch(
        combine_kernel,
        (tokens * triton.cdiv(k, _SUMMED_PER_PROGRAM),),
        *(rows, places, matrix(weights, varying=True), matrix(out), factor, k),
        TOPK=weights.shape[1],
        BLOCK=_SUMMED_PER_PROGRAM,
        EARLY=tokens <= FEW_ROWS.value,
    )
