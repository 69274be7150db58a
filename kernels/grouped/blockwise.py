"""The grouped product of fp8 operands with a scale for each 1 × 128 block of tokens and 128 × 128 block of weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from triton import cdiv

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FP8, HALF, NAMES
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close
from ..formats.fp8 import BLOCK, dequantized
from . import variants
from .inputs import SKEW, draw_counts, draw_ends, draw_matrices, touched_experts
from .matmul import MEASURED_SHAPES
from .operands import Grouped, runs
from .tiling import Work


class Problem(NamedTuple):
    m: int
    """The live rows of all experts together."""
    n: int
    k: int
    experts: int = 8
    masked: bool = False
    ue8m0: bool = False
    out_dtype: str = "bf16"


def _work(problem: Problem) -> Work:
    return Work(problem.m, problem.experts, problem.n, problem.k, 1, blockwise=True)


def _make_args(problem: Problem, draw: Draw) -> Grouped:
    m, n, k, experts = problem[:4]
    blocks = cdiv(k, BLOCK)
    if problem.masked:
        rows = cdiv(min(m, math.ceil(SKEW * m / experts) + 32), 16) * 16
        counts = draw_counts(draw, m, experts)
        sizes = draw.computed((experts,), torch.int32, lambda: counts.clamp(max=rows))
        a = draw_matrices(draw, (experts, rows, k), FP8)
    else:
        rows, sizes, a = m, draw_ends(draw, m, experts), draw.normal((m, k), FP8)
    slabs, padded = a.shape[:-2], cdiv(rows, 4) * 4
    if problem.ue8m0:
        scale_a = draw.integers((*slabs, cdiv(blocks, 4), padded * 4), torch.uint8, 125, 129).view(torch.int32)
    else:
        scale_a = draw.uniform((*slabs, blocks, padded), torch.float32, 0.5, 1.5)
    return Grouped(
        a,
        draw_matrices(draw, (experts, n, k), FP8),
        draw.empty((*slabs, rows, n), DTYPES[problem.out_dtype]),
        sizes,
        "masks" if problem.masked else "ends",
        scale_a[..., :rows].mT,
        draw.uniform((experts, cdiv(n, BLOCK), blocks), torch.float32, 0.5 * k**-0.5, 1.5 * k**-0.5),
        blockwise=True,
    )


def _reference(problem: Problem, args: Grouped) -> None:
    assert args.sizes is not None and args.scale_a is not None and args.scale_w is not None
    scale_a = args.scale_a
    if problem.ue8m0:
        exponents = (scale_a[..., None] >> torch.arange(0, 32, 8, device=scale_a.device)) & 0xFF
        scale_a = torch.exp2(exponents.flatten(-2) - 127.0)
    groups: Sequence[Any] = runs(args.sizes)
    if problem.masked:
        groups = [(expert, slice(count)) for expert, count in enumerate(args.sizes.tolist())]
    for expert, rows in enumerate(groups):
        if args.out[rows].numel():
            weights = dequantized(args.w[expert], args.scale_w[expert], BLOCK)
            args.out[rows] = (dequantized(args.a[rows], scale_a[rows], 1) @ weights.T).to(args.out.dtype)


def _cost(problem: Problem) -> Cost:
    m, n, k, experts = problem[:4]
    return Cost(round((m + touched_experts(m, experts) * n) * k + 2 * m * n), 2 * m * n * k, "fp8")


def _torch_bf16(problem: Problem, args: Grouped) -> Callable[[], object]:
    """PyTorch's grouped fp8 product takes no block scales on Hopper, so its users run the same shapes in bf16."""
    assert args.sizes is not None
    ends = args.sizes.cumsum(0, dtype=torch.int32) if problem.masked else args.sizes
    a = args.a.flatten(0, -2)[: problem.m]
    return functools.partial(torch._grouped_mm, a.bfloat16(), args.w.bfloat16().mT, ends)


GROUPED_BLOCKWISE = declare(
    Kernel(
        name="grouped_fp8_blockwise_mm",
        summary="Blockwise fp8 products of each expert's rows, contiguous or masked",
        operators={"grouped_fp8_blockwise_mm": {}},
        problem=Problem,
        batch="m",
        sizes=("n", "k", "experts"),
        incidental=("masked", "ue8m0", "out_dtype"),
        choices={"out_dtype": ("bf16", "fp16")},
        min_arch=lambda problem: 89,
        variants=(variants.HOPPER.by_shape(_work), variants.portable(_work)),
        batch_invariant=variants.batch_invariant(_work),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": Close(3e-3, 1e-2)},
        cost=_cost,
        peers={"torch-bf16": _torch_bf16},
        examples=(
            Problem(37, 264, 272, 3),
            Problem(290, 72, 144, 2, masked=True, out_dtype="fp16"),
            Problem(7, 64, 640, 4, masked=True, ue8m0=True),
            Problem(50, 40, 200, 2, ue8m0=True),
        ),
        usual=(
            *(Problem(*shape, masked=True) for shape in MEASURED_SHAPES),
            Problem(256, 7168, 2048, 32, masked=True),
            Problem(8192, 7168, 2048, 32),
        ),
    )
)


def _bind(
    call: Binding,
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    offs: torch.Tensor | None,
    masked_m: torch.Tensor | None,
    expected_rows: int | None,
    out_dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    masked = masked_m is not None
    if masked == (offs is not None):
        raise ValueError(f"exactly one of offs and masked_m must be given, got {'both' if masked else 'neither'}")
    *rows, k = checks.tensor("mat_a", mat_a, FP8, ("E", "T", "K") if masked else ("M", "K"))
    experts, _, n = checks.tensor("mat_b", mat_b, FP8, (rows[0] if masked else "E", k, "N"))
    sizes = masked_m if masked else offs
    checks.tensor("masked_m" if masked else "offs", sizes, (torch.int32, torch.int64), (experts,))
    blocks = (k + BLOCK - 1) // BLOCK
    checks.tensor("scales_a", scales_a, (torch.float32, torch.int32))
    packed = scales_a.dtype == torch.int32
    checks.tensor("scales_a", scales_a, None, (*rows, (blocks + 3) // 4 if packed else blocks))
    checks.tensor("scales_b", scales_b, torch.float32, (experts, blocks, (n + BLOCK - 1) // BLOCK))
    if expected_rows is not None:
        checks.integer("expected_rows", expected_rows)
    if out is None:
        checks.one_of("out_dtype", out_dtype, HALF)
        out = call.empty((*rows, n), out_dtype)
    checks.tensor("out", out, HALF, (*rows, n))
    m = math.prod(rows)
    if expected_rows is not None:
        m = torch.sym_min(m, torch.sym_max(expected_rows, 1))
    product = Grouped(mat_a, mat_b.mT, out, sizes, "masks" if masked else "ends", scales_a, scales_b.mT, blockwise=True)
    call.run(GROUPED_BLOCKWISE, Problem(m, n, k, experts, masked, packed, NAMES[out.dtype]), product)
    return out


_OPERATOR = with_out_operator(
    "grouped_fp8_blockwise_mm",
    "Tensor mat_a, Tensor mat_b, Tensor scales_a, Tensor scales_b, Tensor? offs, Tensor? masked_m, "
    "SymInt? expected_rows, ScalarType out_dtype",
    _bind,
)


def grouped_fp8_blockwise_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    offs: torch.Tensor | None = None,
    masked_m: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_blockwise_scaled_mm` for each expert's rows, whose number is read on the device.

    | Layout | `mat_a` | Rows of expert `e` | Result |
    | --- | --- | --- | --- |
    | Contiguous | fp8 `[M, K]` | `offs[e - 1] : offs[e]`, with no padding between experts | `[M, N]` |
    | Masked | fp8 `[E, T, K]` | The first `masked_m[e]` of `mat_a[e]` | `[E, T, N]` |

    `mat_b` is fp8 `[E, K, N]`, fastest as a transposed `[E, N, K]`, and `scales_b` is fp32 `[E, G, ceil(N / 128)]`,
    where `G = ceil(K / 128)`. `scales_a` has the leading axes of `mat_a`, then `G` fp32 scales or `ceil(G / 4)` int32
    words of packed UE8M0, with any strides. So it takes what `sgl_per_token_group_quant_8bit` and
    `per_token_quant_fp8_ue8m0` write, and `gateup_input_scale.mT` from `per_token_quant_fp8_ue8m0_scatter`.

    Blocks are summed in fp32 and rounded once to bf16 or fp16. Other rows are left untouched. A given `out` is filled
    and returned, and its dtype overrides `out_dtype`. `expected_rows`, the likely number of live rows of all experts
    together, affects only speed; without it the config is chosen as if every row were live.
    """
    return _OPERATOR(mat_a, mat_b, scales_a, scales_b, offs, masked_m, expected_rows, out_dtype, out=out)
