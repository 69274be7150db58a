"""`fused_experts`: its arguments, as SGLang and vLLM name them, and their checks."""

from collections.abc import Sequence

import torch

from ..core import checks
from ..core.dtypes import FP8, HALF, NAMES
from ..core.operator import Binding
from ..core.out_operator import with_out_operator
from ..formats.fp8 import BLOCK
from .experts import FUSED_EXPERTS
from .layer import Layer, Problem
from .moe_4bit import FOUR_BIT_OPERATOR, group_of
from .moe_routing import bind_routing

_FOUR_BIT_FLAGS = "use_int4_w4a16, use_mxfp4_w4a16 or use_nvfp4_w4a16"
_FOUR_BIT_ONLY = "w1_zp", "w2_zp", "g1_alphas", "g2_alphas", "w1_bias", "w2_bias", "gemm1_clamp_limit"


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
    scales = _scales("w1_scale", w1_scale, w1, quant), _scales("w2_scale", w2_scale, w2, quant)
    topk, ep, out = bind_routing(
        call, hidden_states, topk_weights, topk_ids, expert_map, experts, global_num_experts, out
    )
    problem = Problem(m, width // 2, k, experts, topk, quant, ep, NAMES[out.dtype], expert_map is not None)
    call.run(
        FUSED_EXPERTS, problem, Layer(hidden_states, w1, w2, topk_weights, topk_ids, out, *scales, expert_map, factor)
    )
    return out


_OPERATOR = with_out_operator(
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
    use_int4_w4a16: bool = False,
    use_mxfp4_w4a16: bool = False,
    use_nvfp4_w4a16: bool = False,
    w1_zp: torch.Tensor | None = None,
    w2_zp: torch.Tensor | None = None,
    g1_alphas: torch.Tensor | None = None,
    g2_alphas: torch.Tensor | None = None,
    w1_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    gemm1_clamp_limit: float | None = None,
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
    weighted sum is in fp32, times `routed_scaling_factor`. All variants but `rowwise` add in the order of the choices.

    With experts shared among ranks, `expert_map` gives the local index of each id, or -1. If the ids are already
    local, `global_num_experts` says how many will be skipped, which affects only speed. A given `out`, which may be
    `hidden_states`, is filled and returned. The workspace is at most
    `M · topk · (2K + 3.1N + 9 + E / 64) + 1.1 · M · K` bytes, with `4K` for `2K` in fp16, and for a few tokens up to
    `8192 · N` more.

    **4-bit weights** are uint8 `w1 [E, 2N, K / 2]` and `w2 [E, K, N / 2]`, with the even column in each byte's low
    nibble. `N` and `K` are multiples of 32 and of the group. The tokens are not quantized.

    | Weights | Arguments | `w1_scale`; `w2_scale` likewise | A weight is |
    | --- | --- | --- | --- |
    | int4 | `use_int4_w4a16`, `block_shape=[0, g]` | The tokens' dtype, `[E, 2N, K / g]` | `(code − zero) · scale` |
    | MXFP4 | `use_mxfp4_w4a16` | uint8 `[E, 2N, K / 32]` | As in `fp4_w4a16_gemm` |
    | NVFP4 | `use_nvfp4_w4a16`, `g1_alphas`, `g2_alphas` | fp8 `[E, 2N, K / 16]` | As in `fp4_w4a16_gemm` |

    int4's group `g` is 32, 64 or 128, and each weight is rounded to the tokens' dtype. Its zero is 8, or comes from
    uint8 `w1_zp [E, N, K / g]` and `w2_zp [E, K / 2, N / g]`, with the even row in each byte's low nibble. NVFP4's
    global scales are fp32 multipliers: `g1_alphas` is `[E]` or `[E, 2N]`, and `g2_alphas` is `[E]` or `[E, K]`.

    Hopper's fast kernels need the scales and zeros with their rows adjacent in memory, as `s.mT.contiguous().mT` gives
    them. Otherwise the layer takes up to twice as long, and a warning says so once.

    Only 4-bit weights take the float biases `w1_bias [E, 2N]` and `w2_bias [E, K]`, and these activations:

    | `activation` | Rows of `w1` | Intermediate |
    | --- | --- | --- |
    | `silu`, `gelu`, `gelu_tanh` | Gates, then ups | `activation(gate) · up` |
    | `swigluoai` | Gate, up, gate, up, … | `gate · sigmoid(1.702 · gate) · (up + 1)` |
    | `swigluoai_uninterleave` | Gates, then ups | The same |
    | `relu2_no_mul` | `N` in place of `2N` | `relu(x)²` |

    `gemm1_clamp_limit` first clamps `gate` from above and `up` from both sides. `silu` may have one, and for the two
    `swigluoai` it is 7 unless given. The product with `w1` is rounded like an expert's result before its bias is added,
    and `w2_bias` is part of that result. The workspace is at most
    `M · topk · (2K + 6N + 9 + E / 64) + 2 · M · K + 512 · N + 4E` bytes, with `4K + 10N` in fp16, and for a
    few tokens up to `8192 · N` more. These layers are tuned and overridden as `fused_experts_4bit`.
    """
    factor = 1.0 if routed_scaling_factor is None else float(routed_scaling_factor)
    extras = w1_zp, w2_zp, g1_alphas, g2_alphas, w1_bias, w2_bias
    if use_int4_w4a16 or use_mxfp4_w4a16 or use_nvfp4_w4a16:
        if sum(map(bool, (use_int4_w4a16, use_mxfp4_w4a16, use_nvfp4_w4a16, use_fp8_w8a8, per_channel_quant))) > 1:
            raise ValueError(f"{_FOUR_BIT_FLAGS} must come alone, without another, use_fp8_w8a8 or per_channel_quant")
        quant = "int4" if use_int4_w4a16 else "mxfp4" if use_mxfp4_w4a16 else "nvfp4"
        limit = None if gemm1_clamp_limit is None else float(gemm1_clamp_limit)
        tensors = w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, *extras, expert_map
        options = quant, group_of(quant, block_shape), activation, limit, global_num_experts, factor
        return FOUR_BIT_OPERATOR(hidden_states, *tensors, *options, out=out)

    for name, value in zip(_FOUR_BIT_ONLY, (*extras, gemm1_clamp_limit), strict=True):
        if value is not None:
            raise ValueError(f"{name} must be None without {_FOUR_BIT_FLAGS}")
    if activation != "silu":
        raise ValueError(f"activation must be 'silu' without {_FOUR_BIT_FLAGS}, got {activation!r}")
    quant = "fp8" if use_fp8_w8a8 else "none"
    if block_shape is not None:
        if list(block_shape) != [BLOCK, BLOCK]:
            raise ValueError(f"block_shape must be [{BLOCK}, {BLOCK}] or None, got {list(block_shape)}")
        if per_channel_quant or not use_fp8_w8a8:
            raise ValueError("block_shape needs use_fp8_w8a8=True and per_channel_quant=False")
        quant = "fp8-block"
    inputs = w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, quant, global_num_experts, factor
    return _OPERATOR(hidden_states, *inputs, out=out)
