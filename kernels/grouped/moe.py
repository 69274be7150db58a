"""`fused_experts`: its arguments, as SGLang and vLLM name them, and their checks."""

from collections.abc import Sequence

import torch

from ..core import checks
from ..core.dtypes import FLOATS, FP8, HALF, NAMES
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from ..formats.fp8 import BLOCK
from .experts import FUSED_EXPERTS
from .layer import Layer, Problem

_INDICES = (torch.int32, torch.int64)


def _scales(name: str, scales: torch.Tensor | None, weights: torch.Tensor, quant: str) -> torch.Tensor | None:
    """Checks a weight's scales, and returns them with three axes."""
    experts, rows, columns = weights.shape
    if quant == "none":
        if scales is not None:
            raise ValueError(f"{name} must be None without use_fp8_w8a8, got a {type(scales).__name__}")
        return None
    shape = checks.tensor(name, scales, torch.float32)
    assert scales is not None
    if quant == "fp8-block":
        checks.tensor(name, scales, None, (experts, (rows + BLOCK - 1) // BLOCK, (columns + BLOCK - 1) // BLOCK))
        return scales
    if tuple(shape) not in ((experts, rows, 1), (experts, rows), (experts,)):
        raise ValueError(
            f"{name} must have shape [{experts}, {rows}, 1], [{experts}, {rows}] or [{experts}] without block_shape, "
            f"got {list(shape)}"
        )
    return scales[(..., *[None] * (3 - len(shape)))].expand(experts, rows, 1)


def _bind(
    call: Binding,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    quant: str,
    global_num_experts: int,
    factor: float,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    m, k = checks.tensor("hidden_states", hidden_states, HALF, ("M", "K"))
    dtype = hidden_states.dtype if quant == "none" else FP8
    experts, width, _ = checks.tensor("w1", w1, dtype, ("E", "2N", k))
    multiple = 2 * BLOCK if quant == "fp8-block" else 2
    if width % multiple or 0 in w1.shape:
        raise ValueError(f"w1 must be non-empty, with a multiple of {multiple} rows an expert, got {list(w1.shape)}")
    checks.tensor("w2", w2, dtype, (experts, k, width // 2))
    _, topk = checks.tensor("topk_ids", topk_ids, _INDICES, (m, "topk"))
    if topk == 0:
        raise ValueError(f"topk_ids must have at least one column, got shape {list(topk_ids.shape)}")
    checks.tensor("topk_weights", topk_weights, FLOATS, (m, topk))
    scales = _scales("w1_scale", w1_scale, w1, quant), _scales("w2_scale", w2_scale, w2, quant)
    if expert_map is not None:
        (global_num_experts,) = checks.tensor("expert_map", expert_map, _INDICES, ("all experts",))
    if out is None:
        out = call.empty((m, k), hidden_states.dtype)
    checks.tensor("out", out, hidden_states.dtype, (m, k))
    # A token's choices are distinct, so there are at least as many experts in all.
    ep = (torch.sym_max(torch.sym_int(global_num_experts), topk) + experts - 1) // experts
    problem = Problem(m, width // 2, k, experts, topk, quant, ep, NAMES[out.dtype], expert_map is not None)
    call.run(
        FUSED_EXPERTS, problem, Layer(hidden_states, w1, w2, topk_weights, topk_ids, out, *scales, expert_map, factor)
    )
    return out


_NEW, _INTO = with_out_operator(
    "fused_experts",
    "Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? w1_scale, "
    "Tensor? w2_scale, Tensor? expert_map, str quant, SymInt global_num_experts, float factor",
    _bind,
    in_place=("hidden_states",),
)


def fused_experts(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: str = "silu",
    use_fp8_w8a8: bool = False,
    per_channel_quant: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    routed_scaling_factor: float | None = None,
    global_num_experts: int = -1,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A whole MoE layer, with no host sync: `out[t] = Σi topk_weights[t, i] · w2[e] @ (silu(gate) · up)`.

    `hidden_states` and the result are bf16 or fp16 `[M, K]`. `e = topk_ids[t, i]` is int32 or int64, and a choice
    outside `[0, E)`, such as -1, is skipped. `w1` is `[E, 2N, K]`, the gate's rows before the up projection's, and
    `w2` is `[E, K, N]`.

    | Weights | Arguments | fp32 `w1_scale`; `w2_scale` likewise | Activations |
    | --- | --- | --- | --- |
    | The tokens' dtype | | None | As they are |
    | fp8, per channel | `use_fp8_w8a8`, `per_channel_quant` | `[E, 2N, 1]` or `[E, 2N]` | fp8, a scale a row |
    | fp8, per expert | `use_fp8_w8a8` | `[E]` | fp8, a scale a row |
    | fp8, blockwise | `use_fp8_w8a8`, `block_shape=[128, 128]` | `[E, 2N / 128, ceil(K / 128)]` | fp8, groups of 128 |

    Blockwise weights need `N` to be a multiple of 128. `silu(gate) · up` is rounded to the tokens' dtype, and must
    fit its range. Each expert's result is rounded to bf16 for bf16 tokens, and kept in fp32 for fp16 ones. The
    weighted sum is in fp32, in the order of the choices, times `routed_scaling_factor`.

    With experts shared among ranks, `expert_map` gives the local index of each id, or -1. If the ids are already
    local, `global_num_experts` says how many will be skipped, which affects only speed. A given `out`, which may be
    `hidden_states`, is filled and returned. The workspace is at most
    `M · topk · (2K + 3.1N + 8) + 1.1 · M · K` bytes, with `4K` for `2K` in fp16, and for a few tokens up to
    `8192 · N` more.
    """
    checks.one_of("activation", activation, ("silu",))
    quant = "fp8" if use_fp8_w8a8 else "none"
    if block_shape is not None:
        if list(block_shape) != [BLOCK, BLOCK]:
            raise ValueError(f"block_shape must be [{BLOCK}, {BLOCK}] or None, got {list(block_shape)}")
        if per_channel_quant or not use_fp8_w8a8:
            raise ValueError("block_shape needs use_fp8_w8a8=True and per_channel_quant=False")
        quant = "fp8-block"
    factor = 1.0 if routed_scaling_factor is None else float(routed_scaling_factor)
    inputs = w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, quant, global_num_experts, factor
    if out is None:
        return _NEW(hidden_states, *inputs)
    _INTO(hidden_states, *inputs, out)
    return out
