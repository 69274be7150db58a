"""The operator behind `fused_experts` with 4-bit weights, and the checks of their arguments."""

import math
from collections.abc import Sequence

import torch

from ..core import checks
from ..core.dtypes import FLOATS, HALF, NAMES
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from ..formats import fp4, int4
from .experts_4bit import FUSED_EXPERTS_4BIT
from .gating import ACTIVATIONS, DEFAULT_LIMITS, rows_each
from .layer_4bit import Layer, Problem, Weights
from .moe_routing import bind_routing


def group_of(quant: str, block_shape: Sequence[int] | None) -> int:
    """The problem's `group`."""
    if quant != "int4":
        if block_shape is not None:
            raise ValueError(f"block_shape must be None with use_{quant}_w4a16, got {list(block_shape)}")
        return 32
    for group in int4.GROUPS:
        if block_shape is not None and list(block_shape) == [0, group]:
            return group
    raise ValueError(f"block_shape must be [0, 32], [0, 64] or [0, 128] with use_int4_w4a16, got {block_shape}")


def _limit(activation: str, given: float | None) -> float:
    if given is None:
        return DEFAULT_LIMITS.get(activation, math.inf)
    if activation not in DEFAULT_LIMITS:
        raise ValueError(f"gemm1_clamp_limit must be None with activation {activation!r}, got {given}")
    if not given > 0:
        raise ValueError(f"gemm1_clamp_limit must be positive, got {given}")
    return given


def _checked(number: int, weights: Weights, quant: str, group: int, dtype: torch.dtype) -> Weights:
    """All that goes with the codes `w1` or `w2`. The global scale comes back with a value for each channel."""
    codes, scales, zeros, global_scale, bias = weights
    experts, rows, columns = codes.shape[0], codes.shape[1], 2 * codes.shape[2]
    groups = columns // fp4.GROUP.get(quant, group)
    checks.tensor(f"w{number}_scale", scales, fp4.SCALE_DTYPE.get(quant, dtype), (experts, rows, groups))
    if zeros is not None:
        if quant != "int4":
            raise ValueError(f"w{number}_zp must be None without use_int4_w4a16")
        checks.tensor(f"w{number}_zp", zeros, torch.uint8, (experts, rows // 2, groups))
    if bias is not None:
        checks.tensor(f"w{number}_bias", bias, FLOATS, (experts, rows))
    if quant != "nvfp4":
        if global_scale is not None:
            raise ValueError(f"g{number}_alphas must be None without use_nvfp4_w4a16")
        return weights
    shape = checks.tensor(f"g{number}_alphas", global_scale, torch.float32)
    assert global_scale is not None
    if tuple(shape) not in ((experts,), (experts, rows)):
        raise ValueError(f"g{number}_alphas must have shape [{experts}] or [{experts}, {rows}], got {list(shape)}")
    return weights._replace(global_scale=global_scale[(..., *[None] * (2 - len(shape)))].expand(experts, rows))


def _bind(
    call: Binding,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    w1_zp: torch.Tensor | None,
    w2_zp: torch.Tensor | None,
    g1_alphas: torch.Tensor | None,
    g2_alphas: torch.Tensor | None,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    quant: str,
    group: int,
    activation: str,
    limit: float | None,
    global_num_experts: int,
    factor: float,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    checks.one_of("activation", activation, ACTIVATIONS)
    m, k = checks.tensor("hidden_states", hidden_states, HALF, ("M", "K"))
    if k % group:
        raise ValueError(f"hidden_states must have a multiple of {group} columns for these weights, got {k}")
    each, dtype = rows_each(activation), hidden_states.dtype
    experts, width, _ = checks.tensor("w1", w1, torch.uint8, ("E", "2N" if each == 2 else "N", k // 2))
    if width % (each * group) or 0 in w1.shape:
        raise ValueError(
            f"w1 must be non-empty, with a multiple of {each * group} rows an expert, got {list(w1.shape)}"
        )
    n = width // each
    checks.tensor("w2", w2, torch.uint8, (experts, k, n // 2))
    up = _checked(1, Weights(w1, w1_scale, w1_zp, g1_alphas, w1_bias), quant, group, dtype)
    down = _checked(2, Weights(w2, w2_scale, w2_zp, g2_alphas, w2_bias), quant, group, dtype)
    topk, ep, out = bind_routing(
        call, hidden_states, topk_weights, topk_ids, expert_map, experts, global_num_experts, out
    )

    zeros, bias = w1_zp is not None or w2_zp is not None, w1_bias is not None or w2_bias is not None
    problem = Problem(
        m, n, k, experts, topk, quant, ep, group, zeros, activation, bias, NAMES[dtype], expert_map is not None
    )
    routed = hidden_states, topk_weights, topk_ids, out, expert_map
    call.run(FUSED_EXPERTS_4BIT, problem, Layer(*routed, factor, _limit(activation, limit), *up, *down))
    return out


FOUR_BIT_OPERATOR = with_out_operator(
    "fused_experts_4bit",
    "Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? w1_scale, "
    "Tensor? w2_scale, Tensor? w1_zp, Tensor? w2_zp, Tensor? g1_alphas, Tensor? g2_alphas, Tensor? w1_bias, "
    "Tensor? w2_bias, Tensor? expert_map, str quant, int group, str activation, float? limit, "
    "SymInt global_num_experts, float factor",
    _bind,
    in_place=("hidden_states",),
)
