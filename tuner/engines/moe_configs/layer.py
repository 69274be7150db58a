"""A MoE layer in the formats that the engines' Triton kernels read: its inputs, its reference and its cost."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tilefit.db.records import Cost
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import DTYPES, FP8
from tilefit.kernels.core.tolerance import Tolerance
from tilefit.kernels.grouped.inputs import draw_choices, draw_matrices, touched_experts

from ..peers.spec import PRODUCT, QUANTIZED_LAYER

_WEIGHT_BITS = {"none": 16, "w4a16": 4, "w4a16-zeros": 4}
_STATIC_SCALE = 0.125  # Leaves fp8 room for the largest values of the intermediate.
_INT8_STD, _INT4_STD = 74, 5


class Problem(NamedTuple):
    m: int
    """Tokens."""
    n: int
    """An expert's intermediate size on this rank."""
    k: int
    """The hidden size."""
    experts: int
    """The routed ones on this rank."""
    topk: int
    quant: str = "none"
    """Or `fp8-tensor`, `fp8`, `fp8-block`, `int8`, `w8a16`, `w4a16` or `w4a16-zeros`."""
    block: int = 0
    """The side of an fp8 block, or how many inputs share a scale where only the weights are quantized."""
    ep: int = 1
    shared: int = 0
    """Further experts, which every token chooses."""
    gated: bool = True
    dtype: str = "bf16"

    @property
    def is_fp8(self) -> bool:
        return self.quant.startswith("fp8")

    @property
    def is_weight_only(self) -> bool:
        return "a16" in self.quant

    @property
    def weight_bits(self) -> int:
        return _WEIGHT_BITS.get(self.quant, 8)

    @property
    def activation_bits(self) -> int:
        return 8 if self.is_fp8 or self.quant == "int8" else 16

    @property
    def block_shape(self) -> list[int] | None:
        """As both engines spell it."""
        return [0 if self.is_weight_only else self.block, self.block] if self.block else None


class Layer(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    """Of this rank's experts, and -1 for another rank's."""
    out: torch.Tensor
    activation_scale: torch.Tensor | None
    w1: torch.Tensor
    w1_scale: torch.Tensor | None
    w1_zeros: torch.Tensor | None
    w2: torch.Tensor
    w2_scale: torch.Tensor | None
    w2_zeros: torch.Tensor | None


_Weights = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]


def make_args(problem: Problem, draw: Draw) -> Layer:
    m, n, k, experts, topk = problem[:5]
    dtype, everyone, choices = DTYPES[problem.dtype], experts * problem.ep, topk + problem.shared

    def ids() -> torch.Tensor:
        routed = draw_choices(draw, m, everyone, topk)
        routed = (routed - routed[0, 0]) % everyone  # Even one token must give this rank some work.
        shared = torch.arange(experts, experts + problem.shared, device=draw.device).expand(m, -1)
        return torch.cat([routed.where(routed < experts, -1), shared], 1)

    # A scale that is computed from the whole intermediate would take in the rows that other ranks' experts leave unset.
    static = draw.computed((), torch.float32, lambda: torch.tensor(_STATIC_SCALE))
    return Layer(
        draw.normal((m, k), dtype),
        draw.uniform((m, choices), torch.float32, 0.5 / choices, 1.5 / choices),
        draw.computed((m, choices), torch.int32, ids),
        draw.empty((m, k), dtype),
        static if problem.quant == "fp8-tensor" else None,
        *_draw_weights(problem, draw, 2 * n if problem.gated else n, k),
        *_draw_weights(problem, draw, k, n),
    )


def _draw_weights(problem: Problem, draw: Draw, rows: int, columns: int) -> _Weights:
    """Codes, scales and zero points, such that a product's outputs are about as large as its inputs."""
    experts, block, dtype = problem.experts + problem.shared, problem.block, DTYPES[problem.dtype]
    unit = columns**-0.5

    def scales(shape: tuple[int, ...], std: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return draw.uniform((experts, *shape), dtype, 0.5 * unit / std, 1.5 * unit / std)

    def codes(dtype: torch.dtype) -> torch.Tensor:
        return draw_matrices(draw, (experts, rows, columns * problem.weight_bits // 8), dtype)

    if problem.quant == "none":
        return draw_matrices(draw, (experts, rows, columns), dtype, unit), None, None
    if problem.quant == "fp8-block":
        return codes(FP8), scales((rows // block, columns // block), 1), None
    if problem.is_fp8:
        return codes(FP8), scales((rows, 1) if problem.quant == "fp8" else (), 1), None
    if problem.quant == "int8":
        return codes(torch.int8), scales((rows, 1), _INT8_STD), None
    groups = columns // block
    zeros = draw.integers((experts, rows // 2, groups), torch.uint8, 0, 256) if problem.quant == "w4a16-zeros" else None
    std = _INT4_STD if problem.weight_bits == 4 else _INT8_STD
    return codes(torch.int8).view(torch.uint8), scales((rows, groups), std, dtype), zeros


def _nibbles(packed: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], dim + 1).flatten(dim, dim + 1)


def _dequantized(problem: Problem, weights: _Weights, expert: int) -> torch.Tensor:
    codes, scales, zeros = weights
    values = (_nibbles(codes[expert], 1) if problem.weight_bits == 4 else codes[expert]).float()

    def spread(grid: torch.Tensor) -> torch.Tensor:
        grid = torch.atleast_2d(grid).float()
        rows, columns = (size // count for size, count in zip(values.shape, grid.shape, strict=True))
        return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)

    if problem.is_weight_only:
        values = values - (2 ** (problem.weight_bits - 1) if zeros is None else spread(_nibbles(zeros[expert], 0)))
    return values if scales is None else values * spread(scales[expert])


def _as_multiplied(problem: Problem, x: torch.Tensor) -> torch.Tensor:
    """In fp32, the values that a product gets once the engine has quantized `x`."""
    if problem.activation_bits == 16:
        return x.float()
    largest = torch.finfo(FP8).max if problem.is_fp8 else 127
    groups = x.float().unflatten(1, (-1, problem.block or x.shape[1]))
    dynamic = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / largest
    scale = _STATIC_SCALE if problem.quant == "fp8-tensor" else dynamic
    codes = (groups / scale).clamp(-largest, largest)
    return ((codes.to(FP8).float() if problem.is_fp8 else codes.round()) * scale).flatten(1)


def reference(problem: Problem, args: Layer) -> None:
    x = _as_multiplied(problem, args.x)
    total = torch.zeros_like(x)
    for expert in args.topk_ids[args.topk_ids >= 0].unique().tolist():
        tokens, choices = (args.topk_ids == expert).nonzero(as_tuple=True)
        up = x[tokens] @ _dequantized(problem, (args.w1, args.w1_scale, args.w1_zeros), expert).T
        up = up.to(args.x.dtype).float()
        hidden = F.silu(up[:, : problem.n]) * up[:, problem.n :] if problem.gated else up.relu().square()
        hidden = _as_multiplied(problem, hidden.to(args.x.dtype))
        down = hidden @ _dequantized(problem, (args.w2, args.w2_scale, args.w2_zeros), expert).T
        total.index_add_(0, tokens, down * args.topk_weights[tokens, choices, None])
    args.out.copy_(total)


def outputs(problem: Problem) -> dict[str, Tolerance]:
    return {"out": PRODUCT if problem.activation_bits == 16 else QUANTIZED_LAYER}


def cost(problem: Problem) -> Cost:
    m, n, k, experts, topk = problem[:5]
    size = (3 if problem.gated else 2) * n * k
    touched = touched_experts(m, experts * problem.ep, topk) / problem.ep + problem.shared
    rows = m * (topk / problem.ep + problem.shared)
    unit = "bf16" if problem.activation_bits == 16 else "fp8" if problem.is_fp8 else "int8"
    return Cost(round(touched * size * problem.weight_bits / 8 + 4 * m * k), round(2 * rows * size), unit)
