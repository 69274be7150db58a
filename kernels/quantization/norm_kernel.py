"""The Triton kernel that adds the residual, normalizes and may quantize, with each row in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.numerics import cast
from ..core.overlap import FEW_ROWS, admit_kernel_behind, await_inputs, prefetch
from ..core.plan import Plan
from ..core.spec import Config
from ..core.streaming import Stream, streaming_variant
from ..formats.fp8 import FP8_MAX
from ..formats.scaling import encode


class NormQuant(NamedTuple):
    m: int
    k: int
    group: int = 0
    """The columns that share a scale, or 0 for a whole row."""
    dtype: str = "bf16"
    quant: str = "fp8"


class NormArgs(NamedTuple):
    x: torch.Tensor
    residual: torch.Tensor
    weight: torch.Tensor
    total: torch.Tensor
    """Gets `x + residual`. It may be `residual`."""
    q: torch.Tensor
    s: torch.Tensor | None
    """`[m, groups]`, or None if `q` gets the values themselves."""
    eps: float = 1e-6


@triton.jit(do_not_specialize=["m"])
def _add_norm_quantize(
    values: Matrix,
    residuals: Matrix,
    weights: Matrix,
    totals: Matrix,
    codes: Matrix,
    scales: Matrix,
    m: tl.tensor,
    k: tl.tensor,
    eps: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # On an H100, an 8-bit product that starts this soon is spread unevenly over the SMs, and loses more than it gains.
    if scales is None and m <= FEW_ROWS:
        admit_kernel_behind(PDL)
        sectors = tl.minimum(tl.arange(0, max(BLOCK_K // 16, 1)) * 16, k - 1)
        prefetch(at(weights, 0, 0, sectors), PDL)
        prefetch(at(residuals, 0, tl.maximum(m - 1 - tl.program_id(0) * BLOCK_M, 0), sectors), PDL)
    await_inputs(PDL)
    CODES: tl.constexpr = codes.ptr.dtype.element_ty
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    lanes, slots = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_M * GROUPS)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.num_programs(0), num_stages=STAGES):
        # Backwards: the last rows that the product ahead wrote are still in L2, and the next one starts at the first.
        first = tl.cast(tl.cdiv(m, BLOCK_M) - 1 - tile, tl.int64) * BLOCK_M
        rows = first + tl.arange(0, BLOCK_M)[:, None]
        mask = (rows < m) & (lanes < k)
        x = load_floats(values, 0, rows, lanes, mask, EVICT) + load_floats(residuals, 0, rows, lanes, mask, EVICT)
        # The weights are asked for before the first reduction, so that a lone row waits for memory only once.
        y = x * load_floats(weights, 0, 0, lanes, lanes < k, "")
        tl.store(at(totals, 0, rows, lanes), cast(x, totals.ptr.dtype.element_ty), mask, eviction_policy=EVICT)
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / k + eps)

        if scales is None:
            tl.store(at(codes, 0, rows, lanes), cast(y, CODES), mask)
        else:
            y = y.reshape(BLOCK_M * GROUPS, GROUP)
            scale = tl.div_rn(tl.max(tl.abs(y), 1), 127.0 if CODES.is_int8() else FP8_MAX)
            tl.store(at(codes, 0, rows, lanes), encode(y, scale, CODES).reshape(BLOCK_M, BLOCK_K), mask)
            row, group = first + slots // GROUPS, slots % GROUPS
            tl.store(at(scales, 0, row, group), scale, (row < m) & (group * GROUP < k))


def _stream(problem: NormQuant) -> Stream:
    return Stream(problem.m, problem.k, element_bytes=4, unit=triton.next_power_of_2(problem.k))


def _plan(plan: Plan, problem: NormQuant, args: NormArgs, config: Config) -> None:
    stream = _stream(problem)
    tile = stream.tile(config)
    stream.launch(
        plan,
        _add_norm_quantize,
        triton.cdiv(problem.m, tile.rows),
        config,
        *map(matrix, args[:5]),
        *(matrix(args.s, varying=True), problem.m, problem.k, args.eps),
        GROUP=problem.group or tile.columns,
        BLOCK_M=tile.rows,
        BLOCK_K=tile.columns,
        makes_room=args.s is not None,
    )


WHOLE = streaming_variant("whole", _plan, _stream)
