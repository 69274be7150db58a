"""A kernel that doubles a vector, with a knob that makes it misbehave. It is not registered."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost
from tilefit.kernels.core.spec import Kernel, Variant
from tilefit.kernels.core.tolerance import exact
from tilefit.tuner.candidates.base import Candidate, Loaded
from tilefit.tuner.workloads import Job


class Problem(NamedTuple):
    m: int
    width: int = 4
    note: str = ""


class Args(NamedTuple):
    x: torch.Tensor
    out: torch.Tensor


@triton.jit(do_not_specialize=["size"])
def double(x_ptr, out_ptr, count_ptr, size, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(FAULT != "uncompilable", "no such instruction")
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    x = tl.load(x_ptr + offsets, inside)
    y = x * 2 + tl.load(count_ptr)
    if FAULT == "wrong":
        y = tl.where(offsets == size - 1, y + 1, y)
    if FAULT == "wild":
        tl.store(out_ptr + offsets.to(tl.int64) + (1 << 58), y)
    if FAULT == "hangs":
        while tl.load(count_ptr, volatile=True) == 0:
            y += 1
    if FAULT == "damages_input":
        tl.store(x_ptr + offsets, y, inside)
    if FAULT != "idle":
        tl.store(out_ptr + offsets, y, inside)
    if FAULT == "leaves_counts":
        tl.debug_barrier()
        tl.store(count_ptr, 1)


def plan(plan, problem, args, config):
    size, block = args.x.numel(), config["BLOCK"]
    plan.launch(double, [triton.cdiv(size, block)], *args, plan.counters(1), size, block, config["FAULT"])


def variant(name="toy", faults=("none",), blocks=(64,), plan=plan):
    return Variant(
        name=name,
        knobs={"FAULT": faults, "BLOCK": blocks},
        plan=plan,
        heuristic=lambda problem, device: {"FAULT": faults[0], "BLOCK": blocks[0]},
        sources=[double],
    )


def make_args(problem, draw):
    shape = problem.m, problem.width
    return Args(draw.normal(shape, torch.float32), draw.empty(shape, torch.float32))


def reference(problem, args):
    if problem.note == "no reference":
        raise ArithmeticError("cannot double")
    args.out.copy_(args.x * 2)


def kernel(*variants, **changes):
    fields = {
        "name": "doubler",
        "summary": "twice a matrix",
        "operators": {"doubler": {}},
        "problem": Problem,
        "batch": "m",
        "sizes": ("width",),
        "variants": variants or (variant(blocks=(64, 128, 256)),),
        "make_args": make_args,
        "reference": reference,
        "outputs": lambda problem: {"out": exact},
        "cost": lambda problem: Cost(8 * problem.m * problem.width, problem.m * problem.width),
    }
    return Kernel(**fields | changes)


def job(kernel, m=5, count=1, **fields):
    return Job(kernel.name, kernel, Problem(m, **fields), count)


@dataclass(frozen=True)
class Multiply(Candidate):
    """Plain PyTorch in the place of a config. Only a factor of 2 is right."""

    factor: int

    def load(self, inputs):
        calls = [partial(torch.mul, args.x, self.factor, out=args.out) for args in inputs.copies]
        return Loaded(calls, inputs.expectation)
