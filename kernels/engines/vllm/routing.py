"""Our choice of experts, for the MoE layers that vLLM routes by a plain softmax."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from tilefit import kernels
from tilefit.kernels.core.dtypes import FLOATS
from tilefit.kernels.grouped.topk import takes

from ..signatures import after_init, around, check_init_sets
from .support import runs_here


def _choose(self: Any, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, input_ids: Any) -> Any:
    tokens, experts = router_logits.shape
    if router_logits.dtype in FLOATS and takes(experts, self.top_k) and indices_type in (None, torch.int32):
        return kernels.topk_softmax(router_logits, self.top_k, self.renormalize, get_moe_padding_mask(tokens))
    return NotImplemented


def _attach(router: Any) -> None:
    if type(router) is FusedTopKRouter and router.scoring_func == "softmax" and runs_here():
        theirs = FusedTopKRouter._compute_routing
        router._compute_routing = functools.partial(around(theirs, _choose), theirs, router)


def check() -> None:
    around(FusedTopKRouter._compute_routing, _choose)
    for name in "renormalize", "scoring_func":
        check_init_sets(FusedTopKRouter, name)


def register() -> None:
    after_init(FusedTopKRouter, _attach)
