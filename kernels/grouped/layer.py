"""What an MoE layer computes: its problem and arguments, its reference, inputs for tuning it, and its cost."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from triton import cdiv

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8
from ..core.spec import Args
from ..core.spec import Problem as AnyProblem
from ..core.tolerance import Close
from ..formats.fp8 import BLOCK, FP8_MAX, dequantized
from ..formats.scaling import DEFAULT_EPS
from .inputs import draw_choices, draw_matrices, touched_experts
from .operands import runs

# The intermediate is rounded, so a small difference in a sum moves a few of its values by a whole step: 6 to 12% in
# fp8. Hopper's short fp8 accumulator, which per-channel scales allow, moves about one value in thirty.
TOLERANCES = {"none": Close(5e-3, 5e-2), "fp8-block": Close(1.5e-2, 0.25), "fp8": Close(3e-2, 0.3)}


class Problem(NamedTuple):
    m: int
    """Tokens."""
    n: int
    """The intermediate size on this rank."""
    k: int
    """The hidden size."""
    experts: int = 8
    """Those on this rank."""
    topk: int = 2
    quant: str = "fp8-block"
    ep: int = 1
    """The ranks that share the experts out: one choice in `ep` is of an expert on this rank."""
    dtype: str = "bf16"
    mapped: bool = False
    """Whether the ids go through an `expert_map`."""


class Layer(NamedTuple):
    x: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    out: torch.Tensor
    w1_scale: torch.Tensor | None = None
    """[E, 2N, 1], or a scale for each block."""
    w2_scale: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    factor: float = 1.0


def result_dtype(tokens: torch.dtype) -> torch.dtype:
    """Of an expert's result, which may pass fp16's range before its routing weight brings it back."""
    return torch.float32 if tokens == torch.float16 else tokens


def check(problem: AnyProblem) -> None:
    if problem.topk > problem.experts * problem.ep:
        raise ValueError(f"topk must be at most experts × ep = {problem.experts * problem.ep}, got {problem.topk}")
    if problem.quant == "fp8-block" and problem.n % BLOCK:
        raise ValueError(f"n must be a multiple of {BLOCK} with quant=fp8-block, got {problem.n}")


def make_args(problem: Problem, draw: Draw) -> Layer:
    _, n, k, experts = problem[:4]
    dtype = DTYPES[problem.dtype]

    def weights(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        unit = columns**-0.5
        if problem.quant == "none":
            return draw_matrices(draw, (experts, rows, columns), dtype, unit), None
        shape = (cdiv(rows, BLOCK), cdiv(columns, BLOCK)) if problem.quant == "fp8-block" else (rows, 1)
        scales = draw.uniform((experts, *shape), torch.float32, 0.5 * unit, 1.5 * unit)
        return draw_matrices(draw, (experts, rows, columns), FP8), scales

    (w1, w1_scale), (w2, w2_scale) = weights(2 * n, k), weights(k, n)
    return draw_layer(problem, draw, w1, w2)._replace(w1_scale=w1_scale, w2_scale=w2_scale)


def draw_layer(problem: AnyProblem, draw: Draw, w1: torch.Tensor, w2: torch.Tensor) -> Layer:
    """Tokens and their routing, around these weights."""
    m, _, k, experts, topk = problem[:5]
    dtype = DTYPES[problem.dtype]

    def local(ids: torch.Tensor) -> torch.Tensor:
        return ids.where(ids < experts, -1)

    choices = draw_choices(draw, m, experts * problem.ep, topk)
    ids = draw.computed((m, topk), torch.int32, lambda: choices if problem.mapped else local(choices))
    expert_map = None
    if problem.mapped:
        everyone = experts * problem.ep
        expert_map = draw.computed((everyone,), torch.int32, lambda: local(torch.arange(everyone)))
    topk_weights = draw.uniform((m, topk), torch.float32, 0.5 / topk, 1.5 / topk)
    x, out = draw.normal((m, k), dtype), draw.empty((m, k), dtype)
    return Layer(x, w1, w2, topk_weights, ids, out, expert_map=expert_map)


def _as_seen(x: torch.Tensor, quant: str) -> torch.Tensor:
    """In fp32, the values that a product gets once `x` is quantized."""
    if quant == "none":
        return x.float()
    k = x.shape[1]
    width = BLOCK if quant == "fp8-block" else k
    groups = F.pad(x.float(), (0, -k % width)).unflatten(1, (cdiv(k, width), width))
    amax = groups.abs().amax(2, keepdim=True).clamp(min=DEFAULT_EPS.value)
    codes = (groups * (torch.full_like(amax, FP8_MAX.value) / amax)).clamp(-FP8_MAX.value, FP8_MAX.value).to(FP8)
    return (codes.float() * (amax / FP8_MAX.value)).flatten(1)[:, :k]


def _sorted_pairs(args: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    """The pairs of a token and a choice in order of expert, skipped ones last, and where each expert's end."""
    experts, ids = len(args.w1), args.topk_ids.flatten()
    if args.expert_map is not None:
        known = (ids >= 0) & (ids < len(args.expert_map))
        ids = args.expert_map[ids * known].where(known, -1)
    ids, order = ids.where(ids >= 0, experts).sort()
    return order, torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)


def reference(problem: Problem, args: Layer) -> None:
    def weights(codes: torch.Tensor, scales: torch.Tensor | None, expert: int) -> torch.Tensor:
        if scales is None:
            return codes[expert].float().T
        if problem.quant == "fp8-block":
            return dequantized(codes[expert], scales[expert], BLOCK).T
        return (codes[expert].float() * scales[expert]).T

    def result(expert: int, rows: torch.Tensor) -> torch.Tensor:
        gate, up = (rows @ weights(args.w1, args.w1_scale, expert)).chunk(2, 1)
        hidden = _as_seen((F.silu(gate) * up).to(args.x.dtype), problem.quant)
        return hidden @ weights(args.w2, args.w2_scale, expert)

    sum_experts(args, _as_seen(args.x, problem.quant), result)


def sum_experts(args: Args, x: torch.Tensor, result: Callable[[int, torch.Tensor], torch.Tensor]) -> None:
    """Fills `out` with the weighted sum of each expert's `result` for its rows of the fp32 tokens `x`."""
    order, ends = _sorted_pairs(args)
    total = torch.zeros_like(x)
    topk_weights = args.topk_weights.flatten().float()
    for expert, run in enumerate(runs(ends)):
        if run.stop > run.start:
            pairs = order[run]
            tokens = pairs // args.topk_ids.shape[1]
            rounded = result(expert, x[tokens]).to(result_dtype(args.x.dtype))
            total.index_add_(0, tokens, rounded * topk_weights[pairs, None])
    args.out.copy_(total * args.factor)


def cost(problem: Problem) -> Cost:
    m, n, k, experts, topk, quant, ep = problem[:7]
    weights = touched_experts(m, experts * ep, topk) / ep * 3 * n * k * (2 if quant == "none" else 1)
    return Cost(round(weights + 4 * m * k), 6 * m * topk * n * k // ep, "bf16" if quant == "none" else "fp8")


def torch_bf16(problem: Problem, args: Layer) -> Callable[[], object]:
    """The same shapes in bf16: a sort, two calls of `torch._grouped_mm`, and the weighted sum."""
    x, w1, w2, topk_weights = (each.bfloat16() for each in (args.x, args.w1, args.w2, args.topk_weights))

    def layer() -> torch.Tensor:
        order, ends = _sorted_pairs(args)
        gate, up = torch._grouped_mm(x[order // problem.topk], w1.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(F.silu(gate) * up, w2.mT, ends)
        return topk_weights[:, None] @ rows[order.argsort()].unflatten(0, topk_weights.shape)

    return layer
