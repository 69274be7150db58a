"""An MoE layer for a token or two, in two launches without tensor cores. Nothing is sorted, and nothing combined.

A program of the first launch takes one *pair* of a token and a choice. One of the second takes all of a token's choices
side by side, each in a *slot* of its threads, and adds them up. Each asks for all of its weights at once.

A thread reads a *run* of 16 bytes from each row in each step. Tensors are `[rows, threads, values of a run]`, and a
format has:

- `read(weights, experts, rows, k)`: the runs that start at each thread's `k`, as they are stored.
- `unpack(weights, stored)`: their values in fp32, and a factor for each run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..core.arguments import Constant
from ..core.matrix import Matrix, at, load_floats
from ..core.numerics import cast, widen
from ..core.overlap import admit_kernel_behind, await_inputs, await_kernel_ahead
from ..formats.fp8 import FP8_MAX, SCALE_BLOCK
from ..formats.scaling import DEFAULT_EPS, finite_ratio
from ..gemm.activations import silu
from .gating import apply_gate, squared_relu
from .sorting import Choices, local_experts


class Rowwise(NamedTuple):
    """One of the two products."""

    inputs: Matrix
    weights: Any
    scales: Matrix | None
    """`[experts, rows]`, like the bias."""
    bias: Matrix | None
    out: Matrix
    N: Constant
    """The columns of `out`."""
    K: Constant
    BLOCK_N: Constant
    THREADS: Constant
    SLOTS: Constant
    QUANT: Constant
    """How the inputs are quantized: `none`, `fp8` or `fp8-block`."""
    ROUNDING: Constant


@triton.jit
def _columns(product: Rowwise) -> tl.tuple:
    """For each step, where each thread's run starts."""
    EACH: tl.constexpr = product.THREADS // product.SLOTS
    first = tl.arange(0, product.THREADS)[None, :, None] % EACH * product.weights.RUN
    steps: tl.tuple = ()
    for k in tl.static_range(0, product.K, EACH * product.weights.RUN):
        steps += (first + k,)
    return steps


@triton.jit
def _read_weights(product: Rowwise, experts: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Runs past the edge repeat the last and meet inputs of zero. A mask would triple the work of unpacking."""
    columns = _columns(product)
    stored: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        k = tl.minimum(columns[i] // product.weights.RUN, product.K // product.weights.RUN - 1) * product.weights.RUN
        stored += (product.weights.read(product.weights, experts, rows[:, None, None], k),)
    return stored


@triton.jit
def _read_run(product: Rowwise, rows: tl.tensor, k: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In loads of 16 bytes, since Triton would spread a longer one over several threads."""
    if WIDTH == 8:
        x = load_floats(product.inputs, 0, rows, k + tl.arange(0, 8)[None, None, :], live, "")
    else:
        low, high = (
            _read_run(product, rows, k, live, WIDTH // 2),
            _read_run(product, rows, k + WIDTH // 2, live, WIDTH // 2),
        )
        x = tl.join(low, high).permute(0, 1, 3, 2).reshape(1, product.THREADS, WIDTH)
    return x


@triton.jit
def _shared_amax(amax: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """The largest among so many neighbours."""
    groups = amax.reshape(1, amax.numel // THREADS, THREADS)
    return tl.broadcast(tl.maximum(tl.max(groups, 2, keep_dims=True), DEFAULT_EPS), groups)[0].reshape(amax.shape)


@triton.jit
def _read_inputs(product: Rowwise, rows: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """Each step's values, or else its codes, and their scales."""
    columns = _columns(product)
    runs: tl.tuple = ()
    amax = tl.zeros((1, product.THREADS, 1), tl.float32)
    for i in tl.static_range(len(columns)):
        runs += (_read_run(product, rows, columns[i], chosen & (columns[i] < product.K), product.weights.RUN),)
        amax = tl.maximum(amax, tl.max(tl.abs(runs[i]), 2, keep_dims=True))
    if product.QUANT == "fp8":
        amax = _shared_amax(amax, product.THREADS // product.SLOTS)
    steps: tl.tuple = ()
    for i in tl.static_range(len(runs)):
        if product.QUANT == "fp8-block":
            amax = _shared_amax(tl.max(tl.abs(runs[i]), 2, keep_dims=True), SCALE_BLOCK // product.weights.RUN)
        if product.QUANT == "none":
            steps += ((runs[i], tl.cast(1.0, tl.float32)),)
        else:
            steps += ((widen(cast(runs[i] * finite_ratio(FP8_MAX, amax), tl.float8e4nv)), amax * (1 / FP8_MAX)),)
    return steps


@triton.jit
def _add_products(total: tl.tensor, values: tl.tensor, x: tl.tensor) -> tl.tensor:
    """In one chain of multiply-adds, which `tl.sum` would not fuse."""
    if x.shape[2] == 1:
        total = tl.fma(values, x, total)
    else:
        even, odd = tl.split(values.reshape(values.shape[0], x.shape[1], x.shape[2] // 2, 2))
        even_x, odd_x = tl.split(x.reshape(1, x.shape[1], x.shape[2] // 2, 2))
        total = _add_products(_add_products(total, even, even_x), odd, odd_x)
    return total


@triton.jit
def _sums(product: Rowwise, stored: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """`[rows, slots]`"""
    total = tl.zeros((product.BLOCK_N, product.THREADS, 1), tl.float32)
    for i in tl.static_range(len(stored)):
        values, factors = product.weights.unpack(product.weights, stored[i])
        total += _add_products(tl.zeros_like(total), values, inputs[i][0]) * (factors * inputs[i][1])
    return tl.sum(total.reshape(product.BLOCK_N, product.SLOTS, product.THREADS // product.SLOTS), 2)


@triton.jit
def _read_vectors(product: Rowwise, experts: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The scales and the bias, `[rows, slots]`."""
    scales, bias = tl.cast(1.0, tl.float32), tl.cast(0.0, tl.float32)
    if product.scales is not None:
        scales = tl.load(at(product.scales, 0, experts, rows[:, None]), cache_modifier=".cg")
    if product.bias is not None:
        bias = widen(tl.load(at(product.bias, 0, experts, rows[:, None]), cache_modifier=".cg"))
    return scales, bias


@triton.jit
def _program(product: Rowwise) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its row of the output, its columns, and their rows of weights. Those past the edge repeat the last."""
    ACROSS: tl.constexpr = (product.N + product.BLOCK_N - 1) // product.BLOCK_N
    columns = tl.program_id(0) % ACROSS * product.BLOCK_N + tl.arange(0, product.BLOCK_N)
    rows = tl.minimum(columns, product.N - 1) if product.N % product.BLOCK_N else columns
    return tl.program_id(0) // ACROSS, columns[:, None], rows


@triton.jit
def rowwise_up_kernel(
    product: Rowwise, choices: Choices, limit: tl.tensor, ACTIVATION: tl.constexpr, PDL: tl.constexpr
) -> None:
    pair, columns, rows = _program(product)
    if ACTIVATION == "relu2_no_mul":
        halves: tl.tuple = (rows,)
    else:
        halves = (2 * rows, 2 * rows + 1) if ACTIVATION == "swigluoai" else (rows, rows + product.N)
    await_inputs(PDL)
    expert = local_experts(choices, pair)
    if expert < choices.experts:
        stored: tl.tuple = ()
        for i in tl.static_range(len(halves)):
            stored += ((_read_weights(product, expert, halves[i]), _read_vectors(product, expert, halves[i])),)
        inputs = _read_inputs(product, pair // choices.TOPK, True)
        results: tl.tuple = ()
        for i in tl.static_range(len(halves)):
            scales, bias = stored[i][1]
            results += (widen(cast(_sums(product, stored[i][0], inputs) * scales, product.ROUNDING)) + bias,)
        if ACTIVATION == "relu2_no_mul":
            hidden = squared_relu(results[0])
        else:
            hidden = silu(results[0]) * results[1] if limit is None else apply_gate(*results, limit, ACTIVATION)
        tl.store(at(product.out, 0, pair, columns), cast(hidden, product.out.ptr.dtype.element_ty), columns < product.N)


@triton.jit
def _slots(choices: Choices, token: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each one's pair and expert, and whether it has one here. One that has none reads the last expert's weights."""
    pairs = token * choices.TOPK + tl.minimum(slots, choices.TOPK - 1)
    experts = local_experts(choices, pairs, PAST_L1=True)
    return pairs, tl.minimum(experts, choices.experts - 1), (slots < choices.TOPK) & (experts < choices.experts)


@triton.jit
def rowwise_down_kernel(
    product: Rowwise, choices: Choices, topk_weights: Matrix, factor: tl.tensor, PDL: tl.constexpr
) -> None:
    """The first launch has waited for all but the intermediate, so the rest is read while it runs, past L1."""
    admit_kernel_behind(PDL)
    token, columns, rows = _program(product)
    threads, slots = tl.arange(0, product.THREADS)[None, :, None], tl.arange(0, product.SLOTS)[None, :]
    pairs, experts, chosen = _slots(choices, token, threads // (product.THREADS // product.SLOTS))
    stored = _read_weights(product, experts, rows)
    _, slot_experts, filled = _slots(choices, token, slots)
    scales, bias = _read_vectors(product, slot_experts, rows)
    shares = widen(tl.load(at(topk_weights, 0, token, slots), filled, other=0.0, cache_modifier=".cg"))
    await_kernel_ahead(PDL)
    results = widen(
        cast(_sums(product, stored, _read_inputs(product, pairs, chosen)) * scales + bias, product.ROUNDING)
    )
    total = tl.sum(tl.where(filled, results * shares, 0.0), 1, keep_dims=True) * factor
    tl.store(at(product.out, 0, token, columns), cast(total, product.out.ptr.dtype.element_ty), columns < product.N)
