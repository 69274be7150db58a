"""The launches around an MoE layer's two products: sorting and quantizing before, and the weighted sum after."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..core.numerics import cast, widen
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..formats.fp8 import SCALE_BLOCK, quantize
from ..gemm.activations import activate

_WARPS = 8
_QUANTIZED_PER_PROGRAM = 4096
_ADDED_PER_PROGRAM = 1024
_SUMMED_PER_PROGRAM = 1024
_SORTED_PER_STEP = tl.constexpr(2048)


@triton.jit
def _groups(program: tl.tensor, rows: tl.tensor, K: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """A program's `COUNT` consecutive groups of `WIDTH` columns, which may span rows, and their elements."""
    numbers = program.to(tl.int64) * COUNT + tl.arange(0, COUNT)
    per_row = tl.cdiv(K, WIDTH)
    row = (numbers // per_row)[:, None]
    columns = (numbers % per_row * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    return numbers, numbers // per_row < rows, row, columns, (row < rows) & (columns < K)


@triton.jit
def _store_quantized(x: tl.tensor, groups: tl.tuple, codes_ptr: tl.tensor, scales_ptr: tl.tensor, K: tl.tensor) -> None:
    numbers, live_groups, row, columns, live = groups
    codes, scales = quantize(widen(x))
    tl.store(codes_ptr + row * K + columns, codes, live)
    tl.store(scales_ptr + numbers, scales, live_groups)


@triton.jit
def _local_experts(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    mapped: tl.tensor,
    stride_im: tl.tensor,
    stride_ik: tl.tensor,
    stride_map: tl.tensor,
    TOPK: tl.constexpr,
) -> tl.tensor:
    """The expert of each pair of a token and a choice, or `experts` if it has none here."""
    at = (pairs // TOPK).to(tl.int64) * stride_im + (pairs % TOPK).to(tl.int64) * stride_ik
    ids = tl.load(ids_ptr + at, pairs < tokens * TOPK, other=-1)
    if map_ptr is not None:
        ids = tl.load(map_ptr + ids * stride_map, (ids >= 0) & (ids < mapped), other=-1)
    return tl.where((ids >= 0) & (ids < experts), ids, experts).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "experts", "mapped", "stride_im", "stride_ik", "stride_map"])
def route_kernel(
    ids_ptr: tl.tensor,  # [tokens, TOPK]
    map_ptr: tl.tensor,  # [mapped]
    ends_ptr: tl.tensor,  # [experts]
    sources_ptr: tl.tensor,  # [tokens · TOPK]: the token of each sorted row
    places_ptr: tl.tensor,  # [tokens · TOPK]: the sorted row of each pair, or -1
    x_ptr: tl.tensor,  # [tokens, K]
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    mapped: tl.tensor,
    K: tl.tensor,
    stride_im: tl.tensor,
    stride_ik: tl.tensor,
    stride_map: tl.tensor,
    stride_xm: tl.tensor,
    stride_xk: tl.tensor,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each expert finds that expert's rows, without waiting on any other. The rest quantize tokens."""
    await_inputs(PDL)
    program = tl.program_id(0)
    if program < experts:
        lanes = tl.arange(0, _SORTED_PER_STEP)
        earlier = tl.zeros_like(lanes)
        for first in range(0, tokens * TOPK, _SORTED_PER_STEP):
            ids = _local_experts(
                ids_ptr, map_ptr, first + lanes, tokens, experts, mapped, stride_im, stride_ik, stride_map, TOPK
            )
            earlier += (ids < program).to(tl.int32)
        end = tl.sum(earlier, 0)
        for first in range(0, tokens * TOPK, _SORTED_PER_STEP):
            pairs = first + lanes
            ids = _local_experts(
                ids_ptr, map_ptr, pairs, tokens, experts, mapped, stride_im, stride_ik, stride_map, TOPK
            )
            mine = ids == program
            places = end + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(sources_ptr + places, pairs // TOPK, mine)
            skipped = (ids == tl.where(program == 0, experts, -1)) & (pairs < tokens * TOPK)
            tl.store(places_ptr + pairs, tl.where(mine, places, -1), mine | skipped)
            end += tl.sum(mine.to(tl.int32), 0)
        tl.store(ends_ptr + program, end)
    elif codes_ptr is not None:
        groups = _groups(program - experts, tokens, K, WIDTH, COUNT)
        x = tl.load(x_ptr + groups[2] * stride_xm + groups[3] * stride_xk, groups[4], other=0.0)
        _store_quantized(x, groups, codes_ptr, scales_ptr, K)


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
    await_inputs(PDL)
    groups = _groups(tl.program_id(0), tl.load(rows_ptr), K, WIDTH, COUNT)
    _, _, row, columns, live = groups
    if SPLITS == 1:
        x = tl.load(x_ptr + row * K + columns, live, other=0.0)
    else:
        gate, up = tl.zeros((COUNT, WIDTH), tl.float32), tl.zeros((COUNT, WIDTH), tl.float32)
        for split in tl.static_range(SPLITS):
            pointers = x_ptr + (row + split * capacity) * (2 * K) + columns
            gate += tl.load(pointers, live, other=0.0)
            up += tl.load(pointers + K, live, other=0.0)
        x = cast(activate(gate, "silu") * up, ROUNDING)
    if scales_ptr is None:
        tl.store(out_ptr + row * K + columns, x, live)
    else:
        _store_quantized(x, groups, out_ptr, scales_ptr, K)


@triton.jit(do_not_specialize=["stride_wm", "stride_wk"])
def combine_kernel(
    rows_ptr: tl.tensor,  # [tokens · TOPK, K], sorted by expert
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # [tokens, TOPK]
    out_ptr: tl.tensor,  # [tokens, K]
    factor: tl.tensor,
    K: tl.tensor,
    stride_wm: tl.tensor,
    stride_wk: tl.tensor,
    stride_om: tl.tensor,
    stride_ok: tl.tensor,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = (tl.program_id(0) // tl.cdiv(K, BLOCK)).to(tl.int64)
    columns = (tl.program_id(0) % tl.cdiv(K, BLOCK) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOPK):
        place = tl.load(places_ptr + token * TOPK + choice).to(tl.int64)
        weight = widen(tl.load(weights_ptr + token * stride_wm + choice * stride_wk.to(tl.int64)))
        row = widen(tl.load(rows_ptr + place * K + columns, columns < tl.where(place >= 0, K, 0), other=0.0))
        total += row * tl.where(place >= 0, weight, 0.0)
    tl.store(
        out_ptr + token * stride_om + columns * stride_ok, cast(total * factor, out_ptr.dtype.element_ty), columns < K
    )


class Rows:
    """Workspace for a product's input: plain rows, or fp8 with a scale for each 128 columns or for each row."""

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
    ends = plan.empty((experts,), torch.int32)
    sources, places = (plan.empty((ids.numel(),), torch.int32) for _ in range(2))
    programs, sizes = into.shared_out(_QUANTIZED_PER_PROGRAM) if into else (0, {"WIDTH": 0, "COUNT": 0})
    plan.launch(
        route_kernel,
        (experts + programs,),
        ids,
        expert_map,
        ends,
        sources,
        places,
        x,
        into.values if into else None,
        into.scales if into else None,
        len(x),
        experts,
        0 if expert_map is None else len(expert_map),
        x.shape[1],
        *ids.stride(),
        0 if expert_map is None else expert_map.stride(0),
        *x.stride(),
        TOPK=ids.shape[1],
        **sizes,
        num_warps=_WARPS,
    )
    return ends, sources, places


def plan_hidden(plan: Plan, x: torch.Tensor, ends: torch.Tensor, into: Rows, rounding: tl.dtype) -> None:
    """Fills `into`, up to the last of `ends`, from activated rows or from partial sums."""
    splits = len(x) if x.dim() == 3 else 1
    programs, sizes = into.shared_out(_QUANTIZED_PER_PROGRAM if splits == 1 else _ADDED_PER_PROGRAM)
    arguments = x, into.values, into.scales, ends[-1:], *into.values.shape
    plan.launch(hidden_kernel, (programs,), *arguments, SPLITS=splits, ROUNDING=rounding, **sizes, num_warps=_WARPS)


def plan_combine(
    plan: Plan, rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, factor: float, out: torch.Tensor
) -> None:
    tokens, k = out.shape
    plan.launch(
        combine_kernel,
        (tokens * triton.cdiv(k, _SUMMED_PER_PROGRAM),),
        *(rows, places, weights, out, factor, k, *weights.stride(), *out.stride()),
        TOPK=weights.shape[1],
        BLOCK=_SUMMED_PER_PROGRAM,
    )
