"""From the first product of a 4-bit MoE layer to the input of the second: a bias, clamps, an activation and a gate.

In the portable pipeline this is a launch of its own, since an epilogue there treats gates and ups alike and cannot
reorder its output. It also adds the partial sums of a product that split K. The ring's consumer shares its functions.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import Matrix, load_floats, matrix
from ..core.numerics import cast, rounded, widen
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..gemm.activations import activate
from ..gemm.epilogue import by_channel
from ..gemm.reorder import programs_for, reordered, runs_of
from ..gemm.split_k import sum_partials
from .layer import result_dtype
from .schedule import padded

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "swigluoai", "swigluoai_uninterleave", "relu2_no_mul"
"""By vLLM's names."""
DEFAULT_LIMITS = {"silu": math.inf, "swigluoai": 7.0, "swigluoai_uninterleave": 7.0}
"""Of those that may be clamped."""


def rows_each(activation: str) -> int:
    """Rows of the first weights for each intermediate value."""
    return 1 if activation == "relu2_no_mul" else 2


def gated(x: torch.Tensor, activation: str, limit: float) -> torch.Tensor:
    """The reference."""
    if activation == "relu2_no_mul":
        return F.relu(x).square()
    gate, up = (x[:, ::2], x[:, 1::2]) if activation == "swigluoai" else x.chunk(2, 1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.startswith("swigluoai"):
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


class _Sums(NamedTuple):
    ptr: Any
    """`[SPLITS, capacity, width]`, with the rows sorted by expert."""
    bias: Matrix | None
    ends: Any
    experts: Varying
    capacity: Varying
    width: Any
    SPLITS: Constant
    ROUNDING: Constant
    PADDED: Constant


@triton.jit
def _biased(sums: _Sums, rows: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    pointers = sums.ptr + rows * sums.width + columns
    if sums.SPLITS == 1:
        x = widen(tl.load(pointers, live, other=0.0))
    else:
        x = widen(
            cast(sum_partials(pointers, live, sums.SPLITS, sums.capacity.to(tl.int64) * sums.width), sums.ROUNDING)
        )
    if sums.bias is not None:  # An epilogue would add it once for each split.
        index = tl.arange(0, sums.PADDED)[None, :]
        earlier = (tl.load(sums.ends + index, index < sums.experts) <= rows) & (index < sums.experts)
        x += load_floats(sums.bias, 0, tl.sum(earlier.to(tl.int32), 1)[:, None], columns, live, "")
    return x


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    gate, up = tl.minimum(gate, limit), tl.maximum(tl.minimum(up, limit), -limit)
    if ACTIVATION == "swigluoai" or ACTIVATION == "swigluoai_uninterleave":
        gate, up = activate(gate, "gelu_sigmoid"), up + 1.0
    elif ACTIVATION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * gate)
    else:
        gate = activate(gate, ACTIVATION)
    return gate * up


@triton.jit
def squared_relu(x: tl.tensor) -> tl.tensor:
    x = activate(x, "relu")
    return x * x


@triton.jit
def gating_kernel(
    sums: _Sums, out_ptr: tl.tensor, limit: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    rows, columns = runs_of(tl.program_id(0), N)
    live = rows < tl.load(sums.ends + sums.experts - 1)
    if ACTIVATION == "relu2_no_mul":
        x = squared_relu(_biased(sums, rows, columns, live))
    else:
        gates = 2 * columns if ACTIVATION == "swigluoai" else columns
        ups = gates + 1 if ACTIVATION == "swigluoai" else gates + N
        x = apply_gate(_biased(sums, rows, gates, live), _biased(sums, rows, ups, live), limit, ACTIVATION)
    tl.store(out_ptr + rows * N + columns, reordered(cast(x, out_ptr.dtype.element_ty)), live)


def plan_gating(
    plan: Plan,
    sums: torch.Tensor,
    ends: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str,
    limit: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The intermediate, reordered, up to the last of `ends`. `sums` is `[splits, rows, channels]`."""
    splits, capacity, width = sums.shape
    n, experts = width // rows_each(activation), len(ends)
    rounding = tl.bfloat16 if result_dtype(dtype) == torch.bfloat16 else tl.float32
    source = _Sums(sums, matrix(bias), ends, experts, capacity, width, splits, rounding, padded(experts))
    out = plan.empty((capacity, n), dtype)
    plan.launch(gating_kernel, (programs_for(out),), source, out, limit, n, activation)
    return out


@triton.jit
def _in_fp32(total: tl.tensor, scales: tl.tensor, bias: tl.tensor = None) -> tl.tensor:
    return total * scales if bias is None else total * scales + bias


@triton.jit
def _in_bf16(total: tl.tensor, scales: tl.tensor, bias: tl.tensor = None) -> tl.tensor:
    return _in_fp32(rounded(total * scales, tl.bfloat16), 1.0, bias)


def rounded_then_biased(scales: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype) -> tuple[Any, Any]:
    """The vectors and function of an epilogue that gives the activation's input."""
    vectors = by_channel(scales), *(() if bias is None else (by_channel(bias),))
    return vectors, _in_bf16 if result_dtype(dtype) == torch.bfloat16 else _in_fp32
