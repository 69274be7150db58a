"""One launch of `npu_grouped_matmul`, on tensors rather than lists."""

import torch

from ..core import checks
from ..core.dtypes import FLOATS, NAMES
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from .matmul import GROUPED_MM, Problem
from .operands import Grouped


def _bind(
    call: Binding,
    x: torch.Tensor,
    weight: torch.Tensor,
    group_list: torch.Tensor | None,
    bias: torch.Tensor | None,
    scale: torch.Tensor | None,
    per_token_scale: torch.Tensor | None,
    counts: bool,
    activation: str,
    splits_k: bool,
    dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Without `group_list`, the one weight takes every row. With a longer one, the weights are the last groups'."""
    m, k = checks.tensor("x", x, FLOATS if splits_k else (*FLOATS, torch.int8), ("M", "K"))
    experts, *_, n = checks.tensor("weight", weight, x.dtype, (k, "N") if splits_k else ("E", k, "N"))
    if group_list is not None:
        (groups,) = checks.tensor("group_list", group_list, (torch.int64, torch.int32), ("E",))
        experts = groups if splits_k else experts
    quantized = x.dtype == torch.int8
    if bias is not None:
        checks.tensor("bias", bias, (*FLOATS, torch.int32) if quantized else (x.dtype, torch.float32), (experts, n))
    if quantized:
        checks.int8_sum("K", k)
        checks.tensor("scale", scale, (torch.float32, torch.bfloat16), (experts, n))
    elif scale is not None or per_token_scale is not None:
        raise ValueError(f"scale and per_token_scale need an int8 x, got {x.dtype}")
    if per_token_scale is not None:
        checks.tensor("per_token_scale", per_token_scale, torch.float32, (m,))
    if out is None:
        out = call.empty((experts, m, n) if splits_k else (m, n), dtype)
    product = Grouped(
        a=x,
        w=weight.mT,
        out=out,
        sizes=group_list,
        sizes_are="counts" if counts and group_list is not None else "ends",
        scale_a=None if per_token_scale is None else per_token_scale[:, None],
        scale_w=None if scale is None else scale[..., None],
        bias=bias,
        activation=activation,
    )
    call.run(GROUPED_MM, Problem(m, n, k, experts, NAMES[x.dtype], "k" if splits_k else "m", activation), product)
    return out


launch = with_out_operator(
    "npu_grouped_matmul",
    "Tensor x, Tensor weight, Tensor? group_list, Tensor? bias, Tensor? scale, Tensor? per_token_scale, "
    "bool counts, str activation, bool splits_k, ScalarType dtype",
    _bind,
)
