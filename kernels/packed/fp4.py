"""The product of half activations and MXFP4 or NVFP4 weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.tolerance import Close
from ..formats import fp4
from ..gemm.epilogue import Epilogue
from ..gemm.epilogues.scaled import scaled
from ..gemm.operands import ROUNDED_ONCE
from ..gemm.reorder import plan_reorder
from ..gemm.weights.fp4 import CODINGS
from ..gemm.weights.nibbles import STEP, Nibbles
from ..gemm.weights.nibbles_ring import NibbleStages, nibble_stages
from .ring import ring
from .ring_tiles import HALF_TILES, Tiling
from .schedule import Packed, Shape
from .variants import batch_invariant, dense, fused

# The weights are exact, so only the output is rounded.
_TOLERANCES = {"fp16": Close(rms=4e-4, worst=2e-3), "bf16": ROUNDED_ONCE}
_RING_TILES = Tiling(8, 64, 4, 0.12), Tiling(8, 128, 4, 0.19), *HALF_TILES


class Fp4Problem(NamedTuple):
    m: int
    n: int
    k: int
    quant: str = "nvfp4"
    dtype: str = "bf16"
    bias: bool = False


class Fp4Args(NamedTuple):
    a: torch.Tensor
    weight: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    """[N]"""
    bias: torch.Tensor | None
    out: torch.Tensor


def _shape(problem: Fp4Problem) -> Shape:
    """As for GPTQ's groups of 32, whose scale is as large as NVFP4's two."""
    return Shape(problem.m, problem.n, problem.k, 4, 2, 32, along_k=True)


def _epilogue(args: Fp4Args) -> Epilogue:
    return scaled(channels=args.global_scale, bias=args.bias)


def _reordered_tokens(plan: Plan, problem: Fp4Problem, args: Fp4Args) -> torch.Tensor:
    return plan_reorder(plan, args.a)


def _reordered_weights(problem: Fp4Problem, args: Fp4Args, config: Config) -> Nibbles:
    return Nibbles.of(CODINGS[problem.quant], fp4.GROUP[problem.quant], args.a.dtype, args.weight, args.scales)


def _staged(problem: Fp4Problem, args: Fp4Args, config: Config) -> NibbleStages:
    tiling = config["num_warps"], config["BLOCK_N"], config["BLOCK_K"]
    return nibble_stages(CODINGS[problem.quant], args.weight[None], args.scales[None], None, 1, *tiling)


def _tokens(plan: Plan, problem: Fp4Problem, args: Fp4Args) -> torch.Tensor:
    return args.a


def _weights(problem: Fp4Problem, args: Fp4Args, config: Config) -> Nibbles:
    return _reordered_weights(problem, args, config)._replace(REORDERED=False)


def _check_problem(problem: Fp4Problem) -> None:
    if problem.k % 32:
        raise ValueError(f"k must be a multiple of 32, got {problem.k}")


def _make_args(problem: Fp4Problem, draw: Draw) -> Fp4Args:
    m, n, k, quant = problem[:4]
    dtype = DTYPES[problem.dtype]
    weights = draw.integers((n, k // 2), torch.uint8, 0, 256), *fp4.draw_scales(draw, (n, k), quant)
    bias = draw.normal((n,), dtype) if problem.bias else None
    return Fp4Args(draw.normal((m, k), dtype), *weights, bias, draw.empty((m, n), dtype))


def _reference(problem: Fp4Problem, args: Fp4Args) -> None:
    out = args.a.float() @ fp4.dequantized(args.weight, args.scales, args.global_scale).T
    args.out.copy_(out if args.bias is None else out + args.bias)


def _cost(problem: Fp4Problem) -> Cost:
    m, n, k, quant = problem[:4]
    return Cost(2 * m * (k + n) + n * k // 2 + n * k // fp4.GROUP[quant], 2 * m * n * k)


def _dense_peer(problem: Fp4Problem, args: Fp4Args) -> Callable[[], object]:
    weights = fp4.dequantized(args.weight, args.scales, args.global_scale).to(args.a.dtype)
    return lambda: torch.mm(args.a, weights.T)


_REORDERED = Packed(_shape, _reordered_tokens, _epilogue)
FP4_GEMM = declare(
    Kernel(
        name="fp4_w4a16_gemm",
        summary="Product of half activations and MXFP4 or NVFP4 weights",
        operators={"fp4_w4a16_gemm": {}},
        problem=Fp4Problem,
        batch="m",
        sizes=("n", "k"),
        incidental=("dtype", "bias"),
        choices={"quant": (*fp4.GROUP,), "dtype": ("bf16", "fp16")},
        check_problem=_check_problem,
        variants=(
            ring(_REORDERED, _staged, lambda problem: _RING_TILES if problem.n % 16 == 0 else (), num_warps=(4, 8)),
            dense(Packed(_shape, _tokens, _epilogue), _weights, lambda problem: 768),
            fused(
                _REORDERED,
                _reordered_weights,
                shortest=STEP,
                num_warps=(4, 8),
            ),
        ),
        batch_invariant=batch_invariant(_shape, STEP),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": _TOLERANCES[problem.dtype]},
        cost=_cost,
        peers={"torch.mm, unpacked": _dense_peer},
        examples=(
            Fp4Problem(3, 70, 352, bias=True),
            Fp4Problem(19, 68, 160, dtype="fp16"),
            Fp4Problem(5, 33, 96, "mxfp4"),
            Fp4Problem(7, 80, 608),
        ),
        usual=(
            *(Fp4Problem(m, 4096, 14336) for m in (1, 16, 128, 4096)),
            Fp4Problem(16, 28672, 4096),
            Fp4Problem(16, 4096, 14336, "mxfp4"),
        ),
    )
)


def _bind(
    binding: Binding,
    a: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    m, k = checks.tensor("a", a, HALF, ("M", "K"))
    if k % 32:
        raise ValueError(f"a must have a multiple of 32 columns, got {k}")
    n, _ = checks.tensor("weight", weight, torch.uint8, ("N", k // 2))
    checks.tensor("weight_scale", weight_scale, (torch.uint8, FP8))
    quant = "nvfp4" if weight_scale.dtype == FP8 else "mxfp4"
    checks.tensor(f"{quant.upper()}'s weight_scale", weight_scale, None, (n, k // fp4.GROUP[quant]))
    if quant == "nvfp4":
        shape = checks.tensor("NVFP4's global_scale", global_scale, torch.float32)
        assert global_scale is not None
        if tuple(shape) not in ((), (1,), (n,)):
            raise ValueError(f"global_scale must have shape [], [1] or [{n}], got {list(shape)}")
        global_scale = global_scale.expand(n)
    elif global_scale is not None:
        raise ValueError(f"global_scale must be None for MXFP4, which a uint8 weight_scale means; NVFP4's is {FP8}")
    if bias is not None:
        checks.tensor("bias", bias, FLOATS, (n,))
    out = binding.empty((m, n), a.dtype)
    problem = Fp4Problem(m, n, k, quant, NAMES[a.dtype], bias is not None)
    binding.run(FP4_GEMM, problem, Fp4Args(a, weight, weight_scale, global_scale, bias, out))
    return out


_OPERATOR = Operator(
    "fp4_w4a16_gemm",
    "(Tensor a, Tensor weight, Tensor weight_scale, Tensor? global_scale, Tensor? bias) -> Tensor",
    _bind,
)


def fp4_w4a16_gemm(
    a: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    global_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ Wᵀ + bias` for half `a [M, K]`, with MXFP4 or NVFP4 weights as checkpoints hold them.

    `weight` is uint8 `[N, K / 2]`: e2m1 codes, with the even column in each byte's low nibble. `K` is a multiple of 32,
    and `bias` is a float `[N]`. The dtype of `weight_scale`, which is not swizzled, says which format it is:

    | Format | `weight_scale` | `global_scale` | A weight is |
    | --- | --- | --- | --- |
    | MXFP4 | uint8 `[N, K / 32]` | None | `code · 2^(scale − 127)` |
    | NVFP4 | fp8 `[N, K / 16]` | fp32: one element, or `[N]` | `code · scale · global_scale` |

    `global_scale` is ModelOpt's `weight_scale_2`, or the reciprocal of compressed-tensors' `weight_global_scale`. It
    is applied to the fp32 sum, so NVFP4 weights are exact. MXFP4 weights are rounded to the dtype of `a`, and must fit
    its range. In bf16 they are exact; in fp16 their scales must be at most 2^15, and those below 2^-24 count as 0.

    Hopper's fastest kernel needs `N` to be a multiple of 16, and the scales' rows adjacent in memory, as
    `weight_scale.T.contiguous().T` gives them. Weights that are not contiguous are read much more slowly. Workspace: a
    copy of `a`, and at most 512 KiB an SM for partial sums; or `2 · N · K` bytes for `W` in the `dense` variant, which
    is for batches of a few hundred rows or more.
    """
    return _OPERATOR(a, weight, weight_scale, global_scale, bias)
