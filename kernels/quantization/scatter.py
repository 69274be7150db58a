"""UE8M0 group quantization written straight to each token's expert rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import FP8
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.numerics import cast
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import bits, exact
from ..formats.fp8 import FP8_MAX
from ..formats.scaling import DEFAULT_EPS, by_power_of_two, row_amax
from ..formats.ue8m0 import exponent_pointers
from . import group_spec
from .group_kernel import GroupArgs, GroupQuant
from .rules import count_words


class QuantScatter(NamedTuple):
    m: int
    k: int
    topk: int = 8
    group: int = 128
    experts: int = 129


class ScatterArgs(NamedTuple):
    x: torch.Tensor
    q: torch.Tensor
    """`[E, m_max, k]`."""
    s: torch.Tensor
    """int32 `[E, G / 4, m_max]`."""
    destinations: torch.Tensor
    """`[m, topk]`, like `ids`."""
    ids: torch.Tensor


@triton.jit
def _places(routing: tl.tuple, choices: tl.tensor, TOPK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert and the row of some of a token's choices, and whether they are routed."""
    destinations_of, ids_of, token, m_max = routing
    destinations = tl.load(at(destinations_of, 0, token, choices), choices < TOPK, other=-1)
    ids = tl.load(at(ids_of, 0, token, choices), choices < TOPK, other=-1)
    experts = (destinations // m_max).to(tl.int64)
    return experts, destinations - experts * m_max, (destinations >= 0) & (ids >= 0)


@triton.jit(do_not_specialize=["tiles", "m_max"])
def _quantize_and_scatter(
    values: Matrix,
    q: Matrix,
    scales: Matrix,
    destinations: Matrix,
    ids: Matrix,
    tiles: tl.tensor,
    m_max: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    column_tiles = (groups + BLOCK_G - 1) // BLOCK_G
    choices = tl.arange(0, BLOCK_C).to(tl.int64)
    lanes = tl.arange(0, BLOCK_K)[None, :]

    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        token = tl.cast(tile // column_tiles, tl.int64)
        offs_g = tile % column_tiles * BLOCK_G + tl.arange(0, BLOCK_G)
        offs_k = offs_g.to(tl.int64)[:, None] * GROUP + lanes
        mask = (offs_g < groups)[:, None] & (lanes < GROUP)
        x = load_floats(values, 0, token, offs_k, mask, EVICT)
        routing = destinations, ids, token, m_max
        experts, rows, routed = _places(routing, choices, TOPK)

        y, exponent = by_power_of_two(x, tl.div_rn(row_amax(x, DEFAULT_EPS), FP8_MAX))
        codes = cast(y, tl.float8e4nv)
        # Rows that stream past L2 reach memory faster one copy after another. Few rows are done sooner in one store.
        if EVICT == "evict_first":
            for choice in tl.static_range(TOPK):
                expert, row, is_routed = _places(routing, tl.full((1, 1), choice, tl.int64), TOPK)
                tl.store(at(q, expert, row, offs_k), codes, mask & is_routed, eviction_policy=EVICT)
        else:
            pointers = at(q, experts[:, None, None], rows[:, None, None], offs_k[None, :, :])
            tl.store(pointers, codes[None, :, :], routed[:, None, None] & mask[None, :, :])
        tl.store(
            exponent_pointers(scales, experts[:, None], rows[:, None], offs_g[None, :]),
            exponent.to(tl.uint8)[None, :],
            routed[:, None] & (offs_g < groups)[None, :],
        )


def _stream(problem: QuantScatter) -> Stream:
    unit = triton.next_power_of_2(problem.group)
    return Stream(problem.m, problem.k // problem.group * unit, 2, unit, scatters=True)


def _plan(plan: Plan, problem: QuantScatter, args: ScatterArgs, config: Config) -> None:
    if not args.q.numel() or not problem.topk:
        return
    stream = _stream(problem)
    width = stream.tile(config).columns
    tiles = problem.m * triton.cdiv(stream.columns, width)
    stream.launch(
        plan,
        _quantize_and_scatter,
        tiles,
        config,
        *(matrix(args.x), matrix(args.q), *(matrix(each, varying=True) for each in (args.s.mT, *args[3:]))),
        *(tiles, args.q.shape[1], problem.k // problem.group),
        GROUP=problem.group,
        TOPK=problem.topk,
        BLOCK_C=triton.next_power_of_2(problem.topk),
        BLOCK_G=width // stream.unit,
        BLOCK_K=stream.unit,
    )


def _prepare_torch(problem: QuantScatter, args: ScatterArgs) -> Callable[[], None]:
    """Finds the routed choices, which waits for the device, and returns the rest of the work."""
    tokens, choices = ((args.ids >= 0) & (args.destinations >= 0)).nonzero(as_tuple=True)
    destinations = args.destinations[tokens, choices].long()
    return partial(_quantize_and_place, problem, args, tokens, destinations)


def _quantize_and_place(problem: QuantScatter, args: ScatterArgs, tokens: torch.Tensor, places: torch.Tensor) -> None:
    m, k, m_max = problem.m, problem.k, args.q.shape[1]
    codes, words = args.q.new_empty(1, m, k), args.s.new_empty(1, m, args.s.shape[1])
    group_spec.reference(GroupQuant(m, k, problem.group, ue8m0=True), GroupArgs(args.x[None], codes, words))
    experts, rows = places // m_max, places % m_max
    bits(args.q)[experts, rows] = bits(codes)[0, tokens]
    args.s.mT[experts, rows] = words[0, tokens]


def _make_args(problem: QuantScatter, draw: Draw) -> ScatterArgs:
    m, k, topk, group, experts = problem
    m_max = triton.cdiv(m * topk, experts) + 1

    def route() -> torch.Tensor:
        # Each round deals one row of every expert, so an expert's rows fill in token order, as in an engine.
        dealt = draw.uniform((m_max, experts), torch.float32, 0, 1).argsort(1)
        places = dealt * m_max + torch.arange(m_max, device=draw.device)[:, None]
        return places.flatten()[: m * topk].view(m, topk)

    destinations = draw.computed((m, topk), torch.int32, route)
    ids = draw.computed((m, topk), torch.int32, lambda: destinations // m_max)
    if m > 2:
        ids[1, 0] = destinations[2, -1] = -1
    q, s = draw.empty((experts, m_max, k), FP8), draw.empty((experts, k // group // 4, m_max), torch.int32)
    return ScatterArgs(draw.normal((m, k), torch.bfloat16), q, s, destinations, ids)


def _check_problem(problem: QuantScatter) -> None:
    if problem.group < 1 or problem.k % (4 * problem.group):
        raise ValueError(f"k must be a multiple of 4 groups of {problem.group}, got {problem.k}")


QUANT_SCATTER = declare(
    Kernel(
        name="quant_scatter",
        summary="fp8 codes with power-of-two group scales, copied to each of a token's experts",
        operators={"per_token_quant_fp8_ue8m0_scatter": {}},
        problem=QuantScatter,
        batch="m",
        sizes=("k", "topk", "group"),
        incidental=("experts",),
        check_problem=_check_problem,
        min_arch=lambda problem: 89,
        variants=(streaming_variant("tiled", _plan, _stream),),
        make_args=_make_args,
        reference=lambda problem, args: _prepare_torch(problem, args)(),
        outputs=lambda problem: {"q": exact, "s": exact},
        cost=lambda problem: Cost(
            problem.m * (2 * problem.k + problem.topk * (problem.k + problem.k // problem.group))
        ),
        peers={"torch": _prepare_torch},
        examples=(QuantScatter(5, 512, 3, experts=4), QuantScatter(3, 384, 1, 32, 2), QuantScatter(3, 96, 5, 24, 7)),
        usual=tuple(QuantScatter(m, 7168) for m in (16, 512, 8192)),
    )
)


def _by_token(name: str, indices: torch.Tensor, tokens: int, topk: int) -> torch.Tensor:
    shape = checks.tensor(name, indices, (torch.int32, torch.int64))
    checks.tensor(name, indices, None, (tokens * topk,) if len(shape) == 1 else (tokens, topk))
    return indices.view(tokens, topk)


def _bind(
    call: Binding,
    x: torch.Tensor,
    gateup_input: torch.Tensor,
    gateup_input_scale: torch.Tensor,
    src2dst: torch.Tensor,
    topk_ids: torch.Tensor,
    topk: int,
    m_max: int,
    group_size: int,
) -> None:
    m, k = checks.tensor("x", x, torch.bfloat16, ("T", "H"))
    words = count_words("x", k, group_size)
    experts, capacity, _ = checks.tensor("gateup_input", gateup_input, FP8, ("E", "m_max", k))
    if m_max != capacity:
        raise ValueError(f"m_max must be {capacity}, the rows for each expert in gateup_input, got {m_max!r}")
    checks.tensor("gateup_input_scale", gateup_input_scale, torch.int32, (experts, words, capacity))
    if not isinstance(topk, int) or topk < 0:
        raise ValueError(f"topk must be an integer of at least 0, got {topk!r}")
    indices = _by_token("src2dst", src2dst, m, topk), _by_token("topk_ids", topk_ids, m, topk)
    problem = QuantScatter(m, k, topk, group_size, experts)
    call.run(QUANT_SCATTER, problem, ScatterArgs(x, gateup_input, gateup_input_scale, *indices))


_operator = Operator(
    "per_token_quant_fp8_ue8m0_scatter",
    "(Tensor x, Tensor(a!) gateup_input, Tensor(b!) gateup_input_scale, Tensor src2dst, Tensor topk_ids, int topk, "
    "SymInt m_max, int group_size) -> ()",
    _bind,
)


def per_token_quant_fp8_ue8m0_scatter(
    x: torch.Tensor,
    gateup_input: torch.Tensor,
    gateup_input_scale: torch.Tensor,
    src2dst: torch.Tensor,
    topk_ids: torch.Tensor,
    topk: int,
    m_max: int,
    group_size: int = 128,
) -> None:
    """Quantizes as `per_token_quant_fp8_ue8m0` does, and writes each token to the rows of its experts.

    For each of a token's destinations `d`, its codes go to `gateup_input[d // m_max, d % m_max]` and its scale words
    to `gateup_input_scale[d // m_max, :, d % m_max]`. All other rows are left untouched.

    Args:
        x: bf16 `[T, H]`.
        gateup_input: fp8 `[E, m_max, H]`.
        gateup_input_scale: int32 `[E, G / 4, m_max]`, with `G = H / group_size`.
        src2dst: int32 or int64, `[T · topk]` or `[T, topk]`: distinct destinations. A negative one is skipped.
        topk_ids: The same shapes and dtypes. Only the sign matters: a negative entry skips that choice.
        topk: The choices for each token.
        m_max: The rows for each expert.
        group_size: `G` must be a multiple of 4.
    """
    _operator(x, gateup_input, gateup_input_scale, src2dst, topk_ids, topk, m_max, group_size)
