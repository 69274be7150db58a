"""The checks of an MoE layer's routing and output, which all its weight formats share."""

import torch

from ..core import checks
from ..core.dtypes import FLOATS
from ..core.operator import Binding

_INDICES = (torch.int32, torch.int64)


def bind_routing(
    call: Binding,
    hidden_states: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
    global_num_experts: int,
    out: torch.Tensor | None,
) -> tuple[int, int, torch.Tensor]:
    """Returns the problem's `topk` and `ep`, and the output."""
    m, k = hidden_states.shape
    _, topk = checks.tensor("topk_ids", topk_ids, _INDICES, (m, "topk"))
    if topk == 0:
        raise ValueError(f"topk_ids must have at least one column, got shape {list(topk_ids.shape)}")
    checks.tensor("topk_weights", topk_weights, FLOATS, (m, topk))
    if expert_map is not None:
        (global_num_experts,) = checks.tensor("expert_map", expert_map, _INDICES, ("all experts",))
    if out is None:
        out = call.empty((m, k), hidden_states.dtype)
    checks.tensor("out", out, hidden_states.dtype, (m, k))
    # A token's choices are distinct, so there are at least as many experts in all.
    return topk, (torch.sym_max(torch.sym_int(global_num_experts), topk) + experts - 1) // experts, out
