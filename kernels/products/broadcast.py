"""vLLM's product, which reads the kind of scaling from the shapes of the scales."""

import warnings

import torch

from ..core import checks
from ..core.dtypes import FP8, HALF
from ..core.operator import Binding, Operator
from ..formats.fp8 import BLOCK
from ..gemm.operands import Groups, Operands
from .blockwise import blocks, run_blockwise
from .scaled import run_scaled


def per_row(name: str, scale: torch.Tensor, length: int) -> torch.Tensor:
    if scale.numel() == 1:
        return scale.view(1).expand(length)
    return checks.vector(name, scale, torch.float32, length)


def _group(name: str, scale: torch.Tensor, axis: int, length: int) -> int:
    """How many of an operand's indices along `axis` share a scale."""
    count = scale.shape[axis]
    if count == length or (count == 1 and length == 0):
        return 1
    if 0 < count < length and length % count == 0:
        # Symbolic sizes are left to the real call, since a test of them would split the compiled graph.
        if isinstance(count * length, int) and count > 1 and count == blocks(length) and length % BLOCK:
            warnings.warn(
                f"tilefit: cutlass_scaled_mm reads {name}'s {count} scales for {length} values as groups of "
                f"{length // count}; for blocks of {BLOCK} with a short last one, call fp8_blockwise_scaled_mm",
                stacklevel=1,
            )
        return length // count
    if count == blocks(length):
        return BLOCK
    raise ValueError(
        f"{name} must have a number of scales along axis {axis} that divides {length} or is {blocks(length)} "
        f"(blocks of {BLOCK}), got shape {list(scale.shape)}"
    )


def _bind(
    binding: Binding,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    m, k = checks.tensor("a", a, (FP8, torch.int8), ("M", "K"))
    _, n = checks.tensor("b", b, a.dtype, (k, "N"))
    checks.tensor("scale_a", scale_a, torch.float32)
    checks.tensor("scale_b", scale_b, torch.float32)
    checks.one_of("out_dtype", out_dtype, HALF)
    bias = None if bias is None else checks.vector("bias", bias, out_dtype, n)
    out = binding.empty((m, n), out_dtype)
    scales = (("scale_a", scale_a, m), ("scale_b", scale_b, n))
    if all(scale.numel() == 1 or scale.numel() == length for _, scale, length in scales):
        run_scaled(binding, Operands(a, b.T, out, per_row(*scales[0]), per_row(*scales[1]), bias))
        return out
    if scale_a.dim() != 2 or scale_b.dim() != 2:
        raise ValueError(
            f"scale_a must have 1 or {m} elements and scale_b 1 or {n}, or both must be 2-D, "
            f"got shapes {list(scale_a.shape)} and {list(scale_b.shape)}"
        )
    # One scale for all rows is read as one per row, so that the batch size stays out of the binary.
    scale_a = scale_a.expand(m, -1) if scale_a.shape[0] == 1 else scale_a
    groups = Groups(
        *(_group("scale_a", scale_a, 0, m), _group("scale_a", scale_a, 1, k)),
        *(_group("scale_b", scale_b, 0, k), _group("scale_b", scale_b, 1, n)),
    )
    groups = groups._replace(a_k=int(groups.a_k), b_k=int(groups.b_k))
    run_blockwise(binding, Operands(a, b.T, out, scale_a, scale_b.T, bias, groups))
    return out


_CUTLASS_SCALED_MM = Operator(
    "cutlass_scaled_mm",
    "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype, Tensor? bias) -> Tensor",
    _bind,
)


def cutlass_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(a · scale_a) @ (b · scale_b) + bias` for fp8 or int8 `a [M, K]` and `b [K, N]`, rounded once to fp16 or bf16.

    If the fp32 `scale_a` has 1 or `M` elements and `scale_b` has 1 or `N`, they are per tensor, row or column, whatever
    their shapes. Otherwise both are 2-D and each scale covers a group: on an axis of length `D` with `S` scales the
    group is `D / S` long if `S` divides `D`, else 128 if `S = ⌈D/128⌉`. Where both hold and disagree, the first counts,
    with a warning. Such calls are tuned as `blockwise_mm`.
    """
    return _CUTLASS_SCALED_MM(a, b, scale_a, scale_b, out_dtype, bias)


cutlass_scaled_mm_vacc = cutlass_scaled_mm
