"""The order of K in which 4-bit weights unpack cheapest from a checkpoint's rows, and tokens in that order.

A sum is the same in any order of K, so the tokens are reordered at each call and the weights never are. Of a *run* of
32 weights, each of the four threads that share a row of the dot then takes one word. Nibbles `i` and `i + 4` of a word
fill one register, since one mask leaves them in its two halves.
"""

import torch
import triton
import triton.language as tl

from ..core.matrix import Matrix, at, matrix
from ..core.overlap import await_inputs
from ..core.plan import Plan

RUN = tl.constexpr(32)
_RUNS_PER_PROGRAM = tl.constexpr(32)


@triton.jit
def reordered(tile: tl.tensor) -> tl.tensor:
    """Within each run, from (word, half, pair) to (pair, word, half)."""
    return tile.reshape(tile.numel // RUN, 4, 2, 4).permute(0, 3, 1, 2).reshape(tile.shape)


@triton.jit
def runs_of(program: tl.tensor, K: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of a program's runs."""
    runs = (program * _RUNS_PER_PROGRAM + tl.arange(0, _RUNS_PER_PROGRAM))[:, None]
    return (runs // (K // RUN)).to(tl.int64), runs % (K // RUN) * RUN + tl.arange(0, RUN)[None, :]


def programs_for(workspace: torch.Tensor) -> int:
    return triton.cdiv(workspace.numel(), _RUNS_PER_PROGRAM.value * RUN.value)


@triton.jit(do_not_specialize=["M"])
def reorder_kernel(x: Matrix, out_ptr: tl.tensor, M: tl.tensor, K: tl.tensor, PDL: tl.constexpr) -> None:
    rows, columns = runs_of(tl.program_id(0), K)
    await_inputs(PDL)
    tl.store(out_ptr + rows * K + columns, reordered(tl.load(at(x, 0, rows, columns), rows < M)), rows < M)


def plan_reorder(plan: Plan, x: torch.Tensor) -> torch.Tensor:
    """A reordered copy of `x [M, K]`."""
    out = plan.empty(x.shape, x.dtype)
    plan.launch(reorder_kernel, (programs_for(out),), matrix(x), out, *x.shape, makes_room=True)
    return out
