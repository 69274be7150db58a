"""The launches around an MoE layer's two products: sorting and quantizing before, and the weighted sum after."""

import torch
import triton
import triton.language as tl

from tilefit.kernels.core.numerics import cast, widen
from tilefit.kernels.core.overlap import await_inputs
from tilefit.kernels.core.plan import Plan
from tilefit.kernels.grouped.tiles import SCALE_BLOCK, quantize

_WARPS = 8
_QUANTIZED_PER_PROGRAM = 4096
_SUMMED_PER_PROGRAM = 1024
_SORTED_PER_STEP = tl.constexpr(2048)


@triton.jit
def _quantize_groups(
    program: tl.tensor,
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    stride_xm: tl.tensor,
    stride_xk: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Quantizes `COUNT` consecutive groups of `WIDTH` columns, which may span rows."""
    groups = program.to(tl.int64) * COUNT + tl.arange(0, COUNT)
    per_row = tl.cdiv(K, WIDTH)
    row = (groups // per_row)[:, None]
    columns = (groups % per_row * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    live = (row < rows) & (columns < K)
    codes, scales = quantize(widen(tl.load(x_ptr + row * stride_xm + columns * stride_xk, live, other=0.0)))
    tl.store(codes_ptr + row * K + columns, codes, live)
    tl.store(scales_ptr + groups, scales, groups // per_row < rows)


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
        _quantize_groups(program - experts, x_ptr, codes_ptr, scales_ptr, tokens, K, stride_xm, stride_xk, WIDTH, COUNT)


@triton.jit(do_not_specialize_on_alignment=["rows_ptr"])
def quantize_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    _quantize_groups(tl.program_id(0), x_ptr, codes_ptr, scales_ptr, tl.load(rows_ptr), K, K, 1, WIDTH, COUNT)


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


class Quantized:
    """Workspace for fp8 rows with a scale for each 128 columns, or for each row, and how programs share them out."""

    def __init__(self, plan: Plan, rows: int, k: int, blockwise: bool) -> None:
        width = SCALE_BLOCK.value if blockwise else triton.next_power_of_2(k)
        self.codes = plan.empty((rows, k), torch.float8_e4m3fn)
        self.scales = plan.empty((rows, triton.cdiv(k, width)), torch.float32)
        self.sizes = {"WIDTH": width, "COUNT": max(1, _QUANTIZED_PER_PROGRAM // width)}
        self.programs = triton.cdiv(self.scales.numel(), self.sizes["COUNT"])


def plan_route(
    plan: Plan,
    x: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    into: Quantized | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sorts the pairs by expert and quantizes `x`. Returns the experts' ends, rows' tokens and pairs' rows."""
    ends = plan.empty((experts,), torch.int32)
    sources, places = (plan.empty((ids.numel(),), torch.int32) for _ in range(2))
    plan.launch(
        route_kernel,
        (experts + (into.programs if into else 0),),
        ids,
        expert_map,
        ends,
        sources,
        places,
        x,
        into.codes if into else None,
        into.scales if into else None,
        len(x),
        experts,
        0 if expert_map is None else len(expert_map),
        x.shape[1],
        *ids.stride(),
        0 if expert_map is None else expert_map.stride(0),
        *x.stride(),
        TOPK=ids.shape[1],
        **(into.sizes if into else {"WIDTH": 0, "COUNT": 0}),
        num_warps=_WARPS,
    )
    return ends, sources, places


def plan_quantize(plan: Plan, x: torch.Tensor, ends: torch.Tensor, into: Quantized) -> None:
    """Quantizes the rows of a contiguous `x` up to the last of `ends`."""
    arguments = x, into.codes, into.scales, ends[-1:], x.shape[1]
    plan.launch(quantize_kernel, (into.programs,), *arguments, **into.sizes, num_warps=_WARPS)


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
