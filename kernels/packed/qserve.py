"""QServe's products of int8 activations and 4-bit weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close
from ..formats.qserve import QSERVE_GROUP, QSERVE_TILE, transpose_runs, unpack_qserve
from .qserve_variants import VARIANTS, QServeArgs, shape_of
from .variants import batch_invariant


class QServeProblem(NamedTuple):
    m: int
    n: int
    k: int
    per_group: bool = False


def _check_sizes(n: int, k: int, per_group: bool, n_name: str = "n", k_name: str = "k") -> None:
    for name, size, multiple in (n_name, n, QSERVE_TILE), (k_name, k, QSERVE_GROUP if per_group else QSERVE_TILE):
        if size % multiple:
            raise ValueError(f"{name} must be a multiple of {multiple}, got {size}")


def _make_args(problem: QServeProblem, draw: Draw) -> QServeArgs:
    m, n, k, per_group = problem
    args = QServeArgs(
        in_feats=draw.integers((m, k), torch.int8, -128, 128),
        kernel=draw.integers((n, k // 2), torch.int8, -128, 128),
        wscales=draw.uniform((n,), torch.float16, 0.001, 0.003),
        ascales=draw.uniform((m,), torch.float16, 0.01, 0.03),
        out=draw.empty((m, n), torch.float16),
    )
    if per_group:
        groups = k // QSERVE_GROUP, n
        return args._replace(
            zeros=draw.integers(groups, torch.int8, -128, 128), scales_i8=draw.integers(groups, torch.int8, 1, 18)
        )
    return args._replace(
        w_szs=draw.uniform((n,), torch.float16, 0.01, 0.02), a_ssums=draw.normal((m,), torch.float16, std=k**0.5)
    )


def _int8_weights(args: QServeArgs) -> torch.Tensor:
    codes = unpack_qserve(args.kernel)
    if args.zeros is not None and args.scales_i8 is not None:
        zeros, scales = (transpose_runs(each, 8).T[..., None] for each in (args.zeros, args.scales_i8))
        codes = (codes.unflatten(1, (zeros.shape[1], QSERVE_GROUP)) * scales + zeros).flatten(1)
    return codes.to(torch.int8)


def _reference(problem: QServeProblem, args: QServeArgs) -> None:
    # The sum outgrows fp32's 24 bits.
    out = (args.in_feats.double() @ _int8_weights(args).double().T).float() * args.wscales * args.ascales[:, None]
    if args.w_szs is not None and args.a_ssums is not None:
        out -= args.w_szs.float() * args.a_ssums[:, None]
    args.out.copy_(out)


def _cost(problem: QServeProblem) -> Cost:
    m, n, k, per_group = problem
    group_bytes = 2 * n * k // QSERVE_GROUP if per_group else 0
    return Cost(m * k + n * k // 2 + group_bytes + 2 * m * n, 2 * m * n * k, "int8")


def _int_mm_peer(problem: QServeProblem, args: QServeArgs) -> Callable[[], object]:
    weights = _int8_weights(args).T
    return lambda: torch._int_mm(args.in_feats, weights)


QSERVE_GEMM = declare(
    Kernel(
        name="qserve_gemm",
        summary="Product of int8 activations and QServe's 4-bit weights",
        operators={"qserve_w4a8_per_chn_gemm": {"per_group": False}, "qserve_w4a8_per_group_gemm": {"per_group": True}},
        problem=QServeProblem,
        batch="m",
        sizes=("n", "k"),
        check_problem=lambda problem: _check_sizes(problem.n, problem.k, problem.per_group),
        variants=VARIANTS,
        batch_invariant=batch_invariant(shape_of),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": Close(rms=2e-4, worst=1e-3)},
        cost=_cost,
        peers={"torch._int_mm, unpacked and unscaled": _int_mm_peer},
        examples=(
            QServeProblem(3, 96, 416),
            QServeProblem(11, 64, 384),
            QServeProblem(37, 160, 160),
            QServeProblem(5, 96, 384, per_group=True),
            QServeProblem(70, 160, 128, per_group=True),
        ),
        usual=tuple(
            QServeProblem(m, 4096, 14336, per_group) for per_group in (False, True) for m in (1, 16, 64, 128, 512, 4096)
        ),
    )
)


def _checked(
    binding: Binding,
    in_feats: torch.Tensor,
    kernel: torch.Tensor,
    wscales: torch.Tensor,
    ascales: torch.Tensor,
    out_feats: torch.Tensor | None,
    per_group: bool,
) -> tuple[QServeProblem, QServeArgs]:
    m, k = checks.tensor("in_feats", in_feats, torch.int8, ("M", "K"))
    n, _ = checks.tensor("kernel", kernel, torch.int8, ("N", k // 2))
    _check_sizes(n, k, per_group, "the row count of kernel", "the row length of in_feats")
    checks.int8_sum("the row length of in_feats", k, 128 if per_group else 15)
    wscales = checks.vector("wscales", wscales, torch.float16, n)
    ascales = checks.vector("ascales", ascales, torch.float16, m)
    if out_feats is None:
        out_feats = binding.empty((m, n), torch.float16)
    else:
        checks.tensor("out_feats", out_feats, torch.float16, (m, n))
    return QServeProblem(m, n, k, per_group), QServeArgs(in_feats, kernel, wscales, ascales, out_feats)


def _bind_per_chn(
    binding: Binding,
    in_feats: torch.Tensor,
    kernel: torch.Tensor,
    wscales: torch.Tensor,
    ascales: torch.Tensor,
    w_szs: torch.Tensor,
    a_ssums: torch.Tensor,
    out_feats: torch.Tensor | None = None,
) -> torch.Tensor:
    problem, args = _checked(binding, in_feats, kernel, wscales, ascales, out_feats, per_group=False)
    w_szs = checks.vector("w_szs", w_szs, torch.float16, problem.n)
    a_ssums = checks.vector("a_ssums", a_ssums, torch.float16, problem.m)
    binding.run(QSERVE_GEMM, problem, args._replace(w_szs=w_szs, a_ssums=a_ssums))
    return args.out


def _bind_per_group(
    binding: Binding,
    in_feats: torch.Tensor,
    kernel: torch.Tensor,
    zeros: torch.Tensor,
    scales_i8: torch.Tensor,
    wscales: torch.Tensor,
    ascales: torch.Tensor,
    out_feats: torch.Tensor | None = None,
) -> torch.Tensor:
    problem, args = _checked(binding, in_feats, kernel, wscales, ascales, out_feats, per_group=True)
    checks.tensor("zeros", zeros, torch.int8, (problem.k // QSERVE_GROUP, problem.n))
    checks.tensor("scales_i8", scales_i8, torch.int8, zeros.shape)
    binding.run(QSERVE_GEMM, problem, args._replace(zeros=zeros, scales_i8=scales_i8))
    return args.out


_PER_CHN = with_out_operator(
    "qserve_w4a8_per_chn_gemm",
    "Tensor in_feats, Tensor kernel, Tensor wscales, Tensor ascales, Tensor w_szs, Tensor a_ssums",
    _bind_per_chn,
)
_PER_GROUP = with_out_operator(
    "qserve_w4a8_per_group_gemm",
    "Tensor in_feats, Tensor kernel, Tensor zeros, Tensor scales_i8, Tensor wscales, Tensor ascales",
    _bind_per_group,
)


def qserve_w4a8_per_chn_gemm(
    in_feats: torch.Tensor,
    kernel: torch.Tensor,
    wscales: torch.Tensor,
    ascales: torch.Tensor,
    w_szs: torch.Tensor,
    a_ssums: torch.Tensor,
    out_feats: torch.Tensor | None = None,
) -> torch.Tensor:
    """`out[m, n] = (in_feats @ qᵀ)[m, n] · wscales[n] · ascales[m] − w_szs[n] · a_ssums[m]`, rounded once to fp16.

    `in_feats [M, K]` is int8. `kernel`, int8 `[N, K/2]`, holds the 4-bit codes `q` in QServe's 512-byte tiles of 32
    channels by 32 inputs, so `N` and `K` are multiples of 32. The rest are fp16 in any shape: `w_szs` is each channel's
    zero times its scale, and `a_ssums` each row's sum before quantization. A given `out_feats` is filled and returned.

    Workspace: at most 512 KiB an SM for partial sums, and `N · K` bytes for unpacked weights in the `dense` variant,
    which is for batches of several hundred rows or more.
    """
    return _PER_CHN(in_feats, kernel, wscales, ascales, w_szs, a_ssums, out=out_feats)


def qserve_w4a8_per_group_gemm(
    in_feats: torch.Tensor,
    kernel: torch.Tensor,
    zeros: torch.Tensor,
    scales_i8: torch.Tensor,
    wscales: torch.Tensor,
    ascales: torch.Tensor,
    out_feats: torch.Tensor | None = None,
) -> torch.Tensor:
    """`out[m, n] = (in_feats @ wᵀ)[m, n] · wscales[n] · ascales[m]`, with `w` the low byte of `q · scales_i8 + zeros`.

    As `qserve_w4a8_per_chn_gemm`, with groups of 128 inputs. `zeros` and `scales_i8` are int8 `[K/128, N]`, and each
    run of 32 columns holds channels 0, 8, 16, 24, 1, 9 and so on. `zeros` is already negated and scaled.
    """
    return _PER_GROUP(in_feats, kernel, zeros, scales_i8, wscales, ascales, out=out_feats)
