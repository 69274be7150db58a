"""Products of half activations and GPTQ or AWQ weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close
from ..formats.awq import unpack_awq
from ..formats.gptq import WIDTHS, draw_words, group_size, unpack_columns, unpack_rows
from .gptq_variants import DENSE, FUSED, RING, STREAM, GptqArgs, maps_groups, shape_of
from .shuffle import index_or_none
from .variants import batch_invariant

# Each weight is rounded to the activations' dtype, and so is the output.
_TOLERANCES = {"fp16": Close(rms=6e-4, worst=3e-3), "bf16": Close(rms=5e-3, worst=2e-2)}


class GptqProblem(NamedTuple):
    m: int
    n: int
    k: int
    bits: int = 4
    group: int = 128
    shuffled: bool = True
    act_order: bool = False
    dtype: str = "fp16"
    awq: bool = False
    """Whether the zeros are in AWQ's order and hold the true zero."""
    bias: bool = False


def _check_problem(problem: GptqProblem) -> None:
    if problem.k % 32 or problem.n * problem.bits % 32:
        raise ValueError(f"k and n·bits must be multiples of 32, got k={problem.k} n={problem.n} bits={problem.bits}")
    if problem.group < 1 or (problem.k % problem.group and not maps_groups(problem)):
        raise ValueError(f"group must divide k={problem.k}, got {problem.group}")
    if problem.awq and (problem.bits != 4 or not problem.shuffled or problem.act_order):
        raise ValueError("AWQ weights have bits=4 shuffled=true act_order=false")


def _make_args(problem: GptqProblem, draw: Draw) -> GptqArgs:
    m, n, k, bits, group = problem[:5]
    dtype, groups = DTYPES[problem.dtype], -(-k // group)
    g_idx = None
    if problem.act_order:
        order = draw.permutation(k, torch.int32)
        g_idx = order if problem.shuffled else draw.computed((k,), torch.int32, lambda: order // group)
    return GptqArgs(
        draw.normal((m, k), dtype),
        draw_words(draw, (k * bits // 32, n)),
        draw_words(draw, (groups, n * bits // 32)),
        draw.uniform((groups, n), dtype, 0.05 / 2**bits, 0.15 / 2**bits),
        g_idx,
        draw.empty((m, n), dtype),
        draw.normal((n,), dtype) if problem.bias else None,
    )


def dequantized(problem: GptqProblem, args: GptqArgs) -> torch.Tensor:
    """fp32 `[K, N]`, in the stored order of rows."""
    in_order = torch.arange(problem.k, device=args.a.device) // problem.group
    groups = args.g_idx if maps_groups(problem) else in_order
    zeros = unpack_awq(args.zeros) if problem.awq else unpack_columns(args.zeros, problem.bits) + 1
    return (unpack_rows(args.weight, problem.bits, problem.shuffled) - zeros[groups]) * args.scales.float()[groups]


def _reference(problem: GptqProblem, args: GptqArgs) -> None:
    a = args.a[:, args.g_idx] if problem.act_order and problem.shuffled else args.a
    out = a.float() @ dequantized(problem, args)
    args.out.copy_(out if args.bias is None else out + args.bias)


def _cost(problem: GptqProblem) -> Cost:
    m, n, k, bits, group = problem[:5]
    weights = n * (k * bits + -(-k // group) * (16 + bits)) // 8
    return Cost(2 * m * (k + n) + weights, 2 * m * n * k)


def _dense_peer(problem: GptqProblem, args: GptqArgs) -> Callable[[], object]:
    weights = dequantized(problem, args).T.to(args.a.dtype).contiguous().T
    return lambda: torch.mm(args.a, weights)


_MEASURED_SHAPES = (
    *((m, 4096, 14336) for m in (1, 8, 16, 32, 64, 128, 512, 1024, 4096)),
    *((m, 28672, 4096) for m in (1, 16, 128)),
)

GPTQ_GEMM = declare(
    Kernel(
        name="gptq_gemm",
        summary="Product of half activations and GPTQ or repacked AWQ weights",
        operators={"gptq_gemm": {"awq": False, "bias": False}, "awq_gemm": {"awq": True}},
        problem=GptqProblem,
        batch="m",
        sizes=("n", "k"),
        incidental=("dtype", "awq", "bias"),
        choices={"bits": WIDTHS, "dtype": ("fp16", "bf16")},
        check_problem=_check_problem,
        variants=(STREAM, RING, DENSE, FUSED),
        batch_invariant=batch_invariant(shape_of),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": _TOLERANCES[problem.dtype]},
        cost=_cost,
        peers={"torch.mm, unpacked": _dense_peer},
        examples=(
            GptqProblem(3, 136, 384),
            GptqProblem(7, 64, 640, group=32, awq=True),
            GptqProblem(19, 80, 160, bits=2, group=32, act_order=True),
            GptqProblem(5, 96, 96, bits=3, group=96),
            GptqProblem(2, 32, 96, bits=3, group=32, shuffled=False, act_order=True),
            GptqProblem(70, 68, 96, bits=8, group=24, shuffled=False),
            GptqProblem(11, 128, 128, group=64, dtype="bf16", awq=True),
            GptqProblem(6, 64, 256, dtype="bf16"),
            GptqProblem(9, 96, 192, group=32, dtype="bf16", awq=True, bias=True),
            GptqProblem(4, 64, 128, bits=8, group=64, dtype="bf16"),
        ),
        usual=tuple(GptqProblem(*sizes) for sizes in _MEASURED_SHAPES),
    )
)


def _bind_gptq(
    binding: Binding,
    a: torch.Tensor,
    b_q_weight: torch.Tensor,
    b_gptq_qzeros: torch.Tensor,
    b_gptq_scales: torch.Tensor,
    b_g_idx: torch.Tensor | None,
    use_shuffle: bool,
    bit: int,
) -> torch.Tensor:
    checks.integer("bit", bit)
    checks.one_of("bit", bit, WIDTHS)
    checks.one_of("use_shuffle", use_shuffle, (False, True))
    m, k = checks.tensor("a", a, HALF, ("M", "K"))
    if k % 32:
        raise ValueError(f"a must have a multiple of 32 columns, got {k}")
    _, n = checks.tensor("b_q_weight", b_q_weight, torch.int32, (k // 32 * bit, "N"))
    if n * bit % 32:
        raise ValueError(f"b_q_weight must have columns whose {bit}-bit zeros fill whole words, got {n} columns")
    groups, _ = checks.tensor("b_gptq_qzeros", b_gptq_qzeros, torch.int32, ("G", n * bit // 32))
    checks.tensor("b_gptq_scales", b_gptq_scales, a.dtype, (groups, n))
    if b_g_idx is not None:
        checks.tensor("b_g_idx", b_g_idx, torch.int32, (k,))
    group = group_size("b_gptq_qzeros", groups, k, equal=b_g_idx is None or use_shuffle)
    out = binding.empty((m, n), a.dtype)
    problem = GptqProblem(m, n, k, bit, group, bool(use_shuffle), b_g_idx is not None, NAMES[a.dtype])
    binding.run(GPTQ_GEMM, problem, GptqArgs(a, b_q_weight, b_gptq_qzeros, b_gptq_scales, b_g_idx, out))
    return out


def awq_problem(a: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> GptqProblem:
    """Checks the arguments of `awq_gemm`."""
    m, k = checks.tensor("a", a, HALF, ("M", "K"))
    if k % 32:
        raise ValueError(f"a must have a multiple of 32 columns, got {k}")
    rows, n = checks.tensor("qweight", qweight, torch.int32, ("K/8", "N"))
    if rows != k // 8 or n % 8:
        raise ValueError(
            f"qweight must be what awq_repack returns, of shape [{k // 8}, a multiple of 8], got {[rows, n]}"
        )
    groups, _ = checks.tensor("scales", scales, a.dtype, ("G", n))
    checks.tensor("qzeros", qzeros, torch.int32, (groups, n // 8))
    return GptqProblem(m, n, k, group=group_size("scales", groups, k), dtype=NAMES[a.dtype], awq=True)


def _bind_awq(
    binding: Binding,
    a: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    problem = awq_problem(a, qweight, scales, qzeros)._replace(bias=bias is not None)
    if bias is not None:
        checks.tensor("bias", bias, FLOATS, (problem.n,))
    out = binding.empty(problem[:2], a.dtype)
    binding.run(GPTQ_GEMM, problem, GptqArgs(a, qweight, qzeros, scales, None, out, bias))
    return out


_GPTQ_GEMM = Operator(
    "gptq_gemm",
    "(Tensor a, Tensor b_q_weight, Tensor b_gptq_qzeros, Tensor b_gptq_scales, Tensor? b_g_idx, bool use_shuffle, "
    "int bit) -> Tensor",
    _bind_gptq,
)
_AWQ_GEMM = Operator(
    "awq_gemm", "(Tensor a, Tensor qweight, Tensor scales, Tensor qzeros, Tensor? bias=None) -> Tensor", _bind_awq
)


def gptq_gemm(
    a: torch.Tensor,
    b_q_weight: torch.Tensor,
    b_gptq_qzeros: torch.Tensor,
    b_gptq_scales: torch.Tensor,
    b_g_idx: torch.Tensor | None,
    use_shuffle: bool,
    bit: int,
) -> torch.Tensor:
    """`a @ W` for half `a [M, K]`, where `W[k, n] = (q[k, n] − (z[group of k, n] + 1)) · scales[group of k, n]`.

    `bit` is 2, 3, 4 or 8. Each column of `b_q_weight`, int32 `[K·bit/32, N]`, is a bit stream of codes, and so is each
    row of `b_gptq_qzeros`, int32 `[G, N·bit/32]`. `b_gptq_scales` is `[G, N]` in the dtype of `a`, to which `W` is
    rounded too. The sum is kept in fp32 and rounded once. 8 bits in bf16 take a slower path.

    `use_shuffle` says that the weight went through `gptq_shuffle`; `b_g_idx`, int32 `[K]`, is then the `q_perm` given
    there. Otherwise it holds the group of each row, which is much slower. None, an empty tensor or a `meta` one means
    that rows are in order, in `G` equal groups.

    Workspace: at most 512 KiB an SM for partial sums, a copy of `a` with a `q_perm`, and `2 · N · K` bytes for
    `W` in the `dense` variant, which is for batches of a few hundred rows or more.
    """
    return _GPTQ_GEMM(a, b_q_weight, b_gptq_qzeros, b_gptq_scales, index_or_none(b_g_idx), use_shuffle, bit)


def awq_gemm(
    a: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`a @ W + bias` for half `a [M, K]`, where `W` is what `awq_dequantize` gives. The sum is fp32, rounded once.

    `qweight`, int32 `[K/8, N]`, comes from `awq_repack`. `scales [G, N]`, in the dtype of `a`, and `qzeros`, int32
    `[G, N/8]`, are as in the checkpoint. `bias` is a float `[N]`. It runs the kernel of `gptq_gemm`, with the same
    tuned configs and workspace.
    """
    return _AWQ_GEMM(a, qweight, scales, qzeros, bias)
