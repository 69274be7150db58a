"""From a router's logits to each token's experts and their weights."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.device import Device
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, NAMES
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.operator import Binding, Operator
from ..core.overlap import admit_then_await
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..core.tolerance import Close, exact

_MOST_EXPERTS, _MOST_CHOICES = 1024, 32
_TAKEN = tl.constexpr(-(2**31))


class TopK(NamedTuple):
    m: int
    experts: int = 128
    topk: int = 8
    dtype: str = "bf16"


class TopKArgs(NamedTuple):
    logits: torch.Tensor
    is_padding: torch.Tensor | None
    weights: torch.Tensor
    ids: torch.Tensor
    renormalize: bool = True


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["m", "padded", "renormalize"])
def _topk_softmax(
    logits: Matrix,
    padding: Matrix,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    m: tl.tensor,
    padded: tl.tensor,  # The length of `padding`: m or 0.
    experts: tl.tensor,
    renormalize: tl.tensor,
    TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lanes, slots = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    admit_then_await(PDL)
    x = load_floats(logits, 0, rows, lanes, (rows < m) & (lanes < experts), "")
    skipped = tl.load(at(padding, 0, 0, rows), rows < padded, other=0) != 0
    # A warp finds the largest integer in one instruction, but the largest float in five steps.
    x = tl.where(x == x, x + 0.0, -float("inf"))
    keys = tl.where(lanes < experts, _flipped(x.to(tl.int32, bitcast=True)), _TAKEN)
    ids, best = tl.zeros((BLOCK_M, BLOCK_K), tl.int32), tl.full((BLOCK_M, BLOCK_K), -float("inf"), tl.float32)
    for choice in tl.static_range(TOPK):
        key = tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(keys == key, lanes, BLOCK_E), 1, keep_dims=True)
        keys = tl.where(lanes == expert, _TAKEN, keys)
        logit = _flipped(key).to(tl.float32, bitcast=True)
        ids, best = tl.where(slots == choice, expert, ids), tl.where(slots == choice, logit, best)
        if choice == 0:
            largest = logit
    shares = tl.exp(best - largest)
    total = tl.sum(shares, 1, keep_dims=True)
    if renormalize == 0:
        total = tl.sum(tl.where(lanes < experts, tl.exp(x - largest), 0.0), 1, keep_dims=True)
    live = (rows < m) & (slots < TOPK)
    tl.store(weights_ptr + rows * TOPK + slots, tl.where(total > 0, shares / total, 0.0), live)
    tl.store(ids_ptr + rows * TOPK + slots, tl.where(skipped, -1, ids), live)


def _plan(plan: Plan, problem: TopK, args: TopKArgs, config: Config) -> None:
    """The options are not compiled in, so that a warm-up need not know which an engine will ask for."""
    m, experts, topk = problem[:3]
    padding = (args.ids.flatten()[:0] if args.is_padding is None else args.is_padding).view(torch.uint8)
    tensors = matrix(args.logits), matrix(padding, varying=True), args.weights, args.ids
    blocks = config["BLOCK_M"], triton.next_power_of_2(experts), triton.next_power_of_2(topk)
    arguments = *tensors, m, len(padding), experts, int(args.renormalize), topk, *blocks
    plan.launch(_topk_softmax, (triton.cdiv(m, config["BLOCK_M"]),), *arguments, num_warps=1, makes_room=True)


def _reference(problem: TopK, args: TopKArgs) -> None:
    logits = args.logits.float()
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : problem.topk]
    weights = logits.gather(1, ids).softmax(1) if args.renormalize else logits.softmax(1).gather(1, ids)
    args.weights.copy_(weights.nan_to_num(0.0))
    args.ids.copy_(ids if args.is_padding is None else ids.masked_fill(args.is_padding[:, None], -1))


def _make_args(problem: TopK, draw: Draw) -> TopKArgs:
    m, experts, topk = problem[:3]
    padding = draw.computed((m,), torch.bool, lambda: torch.arange(m) % 8 == 2)
    outputs = draw.empty((m, topk), torch.float32), draw.empty((m, topk), torch.int32)
    return TopKArgs(draw.normal((m, experts), DTYPES[problem.dtype]), padding, *outputs)


def takes(experts: int, topk: int) -> bool:
    return 0 < topk <= min(experts, _MOST_CHOICES) and experts <= _MOST_EXPERTS


def _check(problem: TopK) -> None:
    if not takes(problem.experts, problem.topk):
        raise ValueError(
            f"topk must be from 1 to {_MOST_CHOICES}, and the experts from topk to {_MOST_EXPERTS}, "
            f"got topk={problem.topk} and {problem.experts} experts"
        )


def _heuristic(problem: TopK, device: Device) -> Config:
    return {"BLOCK_M": 1 if problem.m <= 16 * device.sm_count else 4}


TOPK_SOFTMAX = declare(
    Kernel(
        name="topk_softmax",
        summary="Each token's best experts, and their weights by softmax",
        operators={"topk_softmax": {}},
        problem=TopK,
        batch="m",
        sizes=("experts", "topk"),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16", "fp32")},
        check_problem=_check,
        variants=(Variant(name="triton", knobs={"BLOCK_M": (1, 2, 4, 8)}, plan=_plan, heuristic=_heuristic),),
        batch_invariant=lambda problem, device: {"variant": "triton", "BLOCK_M": 1},
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"weights": Close(1e-5, 1e-5), "ids": exact},
        cost=lambda problem: Cost(problem.m * (problem.experts * DTYPES[problem.dtype].itemsize + 8 * problem.topk)),
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(TopK(5, 24, 3), TopK(9, 160, 6, "fp32"), TopK(2, 4, 4, dtype="fp16")),
        usual=tuple(map(TopK, (16, 512, 8192))),
    )
)


def _bind(
    call: Binding, gating_output: torch.Tensor, topk: int, renormalize: bool, is_padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    m, experts = checks.tensor("gating_output", gating_output, FLOATS, ("T", "E"))
    if is_padding is not None:
        checks.tensor("is_padding", is_padding, torch.bool, (m,))
    problem = TopK(m, experts, topk, NAMES[gating_output.dtype])
    _check(problem)
    outputs = call.empty((m, topk), torch.float32), call.empty((m, topk), torch.int32)
    call.run(TOPK_SOFTMAX, problem, TopKArgs(gating_output, is_padding, *outputs, renormalize))
    return outputs


_operator = Operator(
    "topk_softmax", "(Tensor gating_output, int topk, bool renormalize, Tensor? is_padding) -> (Tensor, Tensor)", _bind
)


def topk_softmax(
    gating_output: torch.Tensor, topk: int, renormalize: bool = False, is_padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Chooses each token's `topk` experts with the largest logits, largest first, and the lower id among equals.

    A logit that is NaN counts as −∞. A token whose largest logit is infinite gets weights of 0.

    Args:
        gating_output: fp16, bf16 or fp32 `[T, E]`, with at most 1,024 experts.
        topk: From 1 to 32, and at most `E`.
        renormalize: Whether the softmax is over the chosen experts, and not over all.
        is_padding: bool `[T]`. These tokens' ids are -1, which `fused_experts` skips.

    Returns:
        The weights, fp32 `[T, topk]`, and the ids, int32 `[T, topk]`.
    """
    return _operator(gating_output, topk, bool(renormalize), is_padding)
