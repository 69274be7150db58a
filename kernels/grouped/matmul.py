"""The kernel of `grouped_mm` and `npu_grouped_matmul`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core.draw import Draw
from ..core.dtypes import DTYPES
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close
from ..gemm.activations import ACTIVATIONS
from . import variants
from .inputs import draw_ends, draw_matrices, touched_experts
from .operands import Grouped, runs
from .tiling import Work

MEASURED_SHAPES = ((256, 4096, 7168, 32), (8192, 4096, 7168, 32), (4096, 1536, 2048, 128))
"""`(m, n, k, experts)`: DeepSeek-V3's gate and up product at EP 8, in decode and prefill, and Qwen3-30B's."""


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    experts: int = 8
    dtype: str = "bf16"
    split: str = "m"
    """The axis that the groups share out, which counts all of them together. With `none`, each has `m` rows."""
    activation: str = "none"
    """Naming one also adds a bias."""


def _work(problem: Problem) -> Work:
    rows = problem.m if problem.split == "m" else problem.m * problem.experts
    k = -(-problem.k // max(problem.experts, 1)) if problem.split == "k" else problem.k
    return Work(rows, problem.experts, problem.n, k, DTYPES[problem.dtype].itemsize, splits_k=problem.split == "k")


def _check(problem: Problem) -> None:
    if problem.split == "k" and problem.dtype == "int8":
        raise ValueError("split=k needs a float dtype, got int8")


def _make_args(problem: Problem, draw: Draw) -> Grouped:
    m, n, k, experts = problem[:4]
    dtype = DTYPES[problem.dtype]
    out = draw.empty((m, n) if problem.split == "m" else (experts, m, n), _out_dtype(problem))
    if problem.split == "k":
        a, w = draw.normal((k, m), dtype).T, draw.normal((k, n), dtype).T
        product = Grouped(a, w, out, draw_ends(draw, k, experts))
    else:
        a, w = draw.normal((*out.shape[:-1], k), dtype), draw_matrices(draw, (experts, n, k), dtype, k**-0.5)
        whole = problem.split == "none"
        product = Grouped(a, w, out, None, "masks") if whole else Grouped(a, w, out, draw_ends(draw, m, experts))
    if dtype == torch.int8:
        unit = 1 / (74 * 74 * k**0.5)
        scale_a = draw.uniform((*out.shape[:-1], 1), torch.float32, 0.5, 1.5)
        product = product._replace(
            scale_a=scale_a, scale_w=draw.uniform((experts, n, 1), torch.float32, unit, 2 * unit)
        )
    if problem.activation != "none":
        product = product._replace(bias=draw.normal((experts, n), torch.float32), activation=problem.activation)
    return product


def _out_dtype(problem: Problem) -> torch.dtype:
    return torch.bfloat16 if problem.dtype == "int8" else DTYPES[problem.dtype]


def _reference(problem: Problem, args: Grouped) -> None:
    # An int8 sum outgrows fp32's 24 bits.
    exact = torch.float64 if args.a.dtype == torch.int8 else torch.float32
    if args.sizes is None:
        parts = [slice(each, each + 1) if problem.split == "none" else slice(None) for each in range(len(args.w))]
    else:
        parts = runs(args.sizes, args.sizes_are == "counts")
    experts = len(args.out if problem.split == "k" else args.w)
    for expert, part in enumerate(parts[len(parts) - experts :]):
        if problem.split == "k":
            a, w, out = args.a[:, part], args.w[:, part], args.out[expert]
        else:
            a, w, out = args.a[part], args.w[expert], args.out[part]
        if not out.numel():
            continue
        y = a.to(exact) @ w.to(exact).T
        bias = None if args.bias is None else args.bias[expert]
        if bias is not None and bias.dtype == torch.int32:
            y, bias = y + bias, None
        y = y.float()
        if args.scale_w is not None:
            y *= args.scale_w[expert].T
        if args.scale_a is not None:
            y *= args.scale_a[part]
        out.copy_(ACTIVATIONS[args.activation](y if bias is None else y + bias))


def _cost(problem: Problem) -> Cost:
    m, n, k, experts = problem[:4]
    size, out_size = DTYPES[problem.dtype].itemsize, _out_dtype(problem).itemsize
    unit = "int8" if problem.dtype == "int8" else "bf16"
    if problem.split == "k":
        return Cost((m + n) * k * size + experts * m * n * out_size, 2 * m * n * k, unit)
    rows, touched = (m, touched_experts(m, experts)) if problem.split == "m" else (m * experts, experts)
    return Cost(round((rows + touched * n) * k * size + rows * n * out_size), 2 * rows * n * k, unit)


def _torch(problem: Problem, args: Grouped) -> Callable[[], object]:
    if problem.dtype != "bf16" or problem.activation != "none":
        raise NotImplementedError("torch._grouped_mm has a kernel only for plain bf16")
    return functools.partial(torch._grouped_mm, args.a, args.w.mT, args.sizes)


GROUPED_MM = declare(
    Kernel(
        name="grouped_mm",
        summary="Products of uneven groups of rows, each with its own weights",
        operators={"grouped_mm": {}, "npu_grouped_matmul": {}},
        problem=Problem,
        batch="m",
        sizes=("n", "k", "experts"),
        incidental=("activation",),
        choices={"dtype": ("bf16", "fp16", "fp32", "int8"), "split": ("m", "k", "none"), "activation": (*ACTIVATIONS,)},
        check_problem=_check,
        variants=(variants.HOPPER.by_shape(_work), variants.portable(_work)),
        batch_invariant=variants.batch_invariant(_work),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": Close(1e-4, 1e-3) if problem.dtype == "fp32" else Close(3e-3, 1e-2)},
        cost=_cost,
        peers={"torch": _torch},
        examples=(
            Problem(37, 72, 136, 5),
            Problem(290, 40, 72, 2, "fp16", activation="gelu_tanh"),
            Problem(3, 33, 50, 6, "fp32"),
            Problem(45, 70, 160, 3, "int8", activation="silu"),
            Problem(24, 40, 150, 3, split="k", activation="relu"),
            Problem(19, 24, 72, 2, split="none", activation="gelu_sigmoid"),
        ),
        usual=(
            *(Problem(*shape) for shape in MEASURED_SHAPES),
            Problem(256, 7168, 2048, 32),
            Problem(8192, 7168, 2048, 32),
        ),
    )
)
