"""The order of K in which 4-bit weights unpack cheapest from a checkpoint's rows, and tokens in that order.

A sum is the same in any order of K, so the tokens are reordered at each call and the weights never are. Of a *run* of
128 weights, each of the four threads that share a row of the dot then takes 32 neighbours: one load, under one scale.
Nibbles `i` and `i + 4` of a word fill one register, since one mask leaves them in its two halves.
"""

import torch
import triton
import triton.language as tl

from ..core.matrix import Matrix, at, matrix
from ..core.overlap import await_inputs
from ..core.plan import Plan

RUN = tl.constexpr(128)
_RUNS_PER_PROGRAM = tl.constexpr(8)


def whole_runs(k: int) -> int:
    """The length of a reordered row."""
    return triton.cdiv(k, RUN.value) * RUN.value


@triton.jit
def reordered(tile: tl.tensor) -> tl.tensor:
    """Within each run, from (thread, word, half, pair) to (word, pair, thread, half)."""
    return tile.reshape(tile.numel // RUN, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(tile.shape)


@triton.jit
def runs_of_program(K: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of this program's runs, and where they go in a reordered workspace."""
    runs = (tl.program_id(0) * _RUNS_PER_PROGRAM + tl.arange(0, _RUNS_PER_PROGRAM))[:, None]
    within, per_row = tl.arange(0, RUN)[None, :], tl.cdiv(K, RUN)
    return (runs // per_row).to(tl.int64), runs % per_row * RUN + within, runs.to(tl.int64) * RUN + within


def programs_for(workspace: torch.Tensor) -> int:
    return triton.cdiv(workspace.numel(), _RUNS_PER_PROGRAM.value * RUN.value)


@triton.jit(do_not_specialize=["M"])
def reorder_kernel(x: Matrix, out_ptr: tl.tensor, M: tl.tensor, K: tl.tensor, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    rows, columns, places = runs_of_program(K)
    values = tl.load(at(x, 0, rows, columns), (rows < M) & (columns < K), other=0.0)
    tl.store(out_ptr + places, reordered(values), rows < M)


def plan_reorder(plan: Plan, x: torch.Tensor) -> torch.Tensor:
    """A reordered copy of `x [M, K]`, padded to whole runs with zeros."""
    out = plan.empty((len(x), whole_runs(x.shape[1])), x.dtype)
    plan.launch(reorder_kernel, (programs_for(out),), matrix(x), out, *x.shape)
    return out
