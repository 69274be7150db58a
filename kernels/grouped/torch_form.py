"""`grouped_mm`: the four forms of `torch._grouped_mm`."""

from collections.abc import Sequence

import torch

from ..core import checks
from ..core.dtypes import FLOATS, NAMES
from ..core.operator import Binding, Operator
from .matmul import GROUPED_MM, Problem
from .operands import Grouped


def _bind(
    call: Binding, mat_a: torch.Tensor, mat_b: torch.Tensor, offs: torch.Tensor | None, row_multiple: int
) -> torch.Tensor:
    """The result's rows are padded to `row_multiple`, which is how Inductor gets PyTorch's strides."""
    for name, matrix, dtypes in (("mat_a", mat_a, FLOATS), ("mat_b", mat_b, getattr(mat_a, "dtype", None))):
        if len(checks.tensor(name, matrix, dtypes)) not in (2, 3):
            raise ValueError(f"{name} must have 2 or 3 axes, got shape {list(matrix.shape)}")
    *stacked_a, m, k = mat_a.shape
    leading: Sequence[int | str] = stacked_a or ("E",)
    *stacked_b, _, n = checks.tensor("mat_b", mat_b, None, (*leading[: mat_b.dim() - 2], k, "N"))
    if stacked_a and stacked_b:
        if offs is not None:
            raise ValueError("offs must be None when mat_a and mat_b both have 3 axes, got a tensor")
        (experts,) = stacked_a
    else:
        (experts,) = checks.tensor("offs", offs, torch.int32, stacked_b or leading)

    width = (n + row_multiple - 1) // row_multiple * row_multiple
    padded = call.empty((experts, m, width) if mat_a.dim() == mat_b.dim() else (m, width), mat_a.dtype)
    out, dtype = padded.narrow(-1, 0, n), NAMES[mat_a.dtype]
    if stacked_a and stacked_b:
        call.run(GROUPED_MM, Problem(m, n, k, experts, dtype, "none"), Grouped(mat_a, mat_b.mT, out, None, "masks"))
    elif stacked_a:
        call.run(GROUPED_MM, Problem(n, m, k, experts, dtype), Grouped(mat_b.T, mat_a, out.T, offs))
    else:
        problem = Problem(m, n, k, experts, dtype, "m" if stacked_b else "k")
        call.run(GROUPED_MM, problem, Grouped(mat_a, mat_b.mT, out, offs))
    return padded


OPERATOR = Operator("grouped_mm", "(Tensor mat_a, Tensor mat_b, Tensor? offs, int row_multiple) -> Tensor", _bind)


def check_options(mat_a: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None) -> None:
    if bias is not None:
        raise ValueError(f"bias must be None, as in torch._grouped_mm, got a {type(bias).__name__}")
    if out_dtype is not None and isinstance(mat_a, torch.Tensor) and out_dtype != mat_a.dtype:
        raise ValueError(f"out_dtype must be None or {mat_a.dtype}, like mat_a, got {out_dtype}")


def grouped_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Multiplies groups of uneven size, like `torch._grouped_mm`, reading their sizes on the device.

    The operands share a dtype (bf16, fp16 or fp32) and may have any strides. `offs` is int32 `[E]` and holds each
    group's end, so group `e` is the range `r = offs[e - 1] : offs[e]`, which may be empty.

    | `mat_a` | `mat_b` | Result | Product |
    | --- | --- | --- | --- |
    | `[M, K]` | `[E, K, N]` | `[M, N]` | `out[r] = mat_a[r] @ mat_b[e]` |
    | `[M, K]` | `[K, N]` | `[E, M, N]` | `out[e] = mat_a[:, r] @ mat_b[r]` |
    | `[E, M, K]` | `[K, N]` | `[M, N]` | `out[:, r] = mat_a[e] @ mat_b[:, r]` |
    | `[E, M, K]` | `[E, K, N]` | `[E, M, N]` | `out[e] = mat_a[e] @ mat_b[e]`, without `offs` |

    Sums are in fp32 and rounded once. The result is contiguous, and unwritten past the last group. As in PyTorch,
    `bias` must be None and `out_dtype` None or the operands' dtype.
    """
    check_options(mat_a, bias, out_dtype)
    return OPERATOR(mat_a, mat_b, offs, 1)
