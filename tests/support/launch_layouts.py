"""Captures the layouts that kernels are called with, and compares their binaries with those of warm-up's inputs.

The interpreter has no binaries, so the comparison runs as a script, on a pickle of what was captured.
"""

import contextlib
import pickle
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from tilefit.db.lookup import Catalog
from tilefit.kernels.core import operator
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.choice import ranked
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Unsupported
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.run.devices import target_device


class Layout(NamedTuple):
    """A pickled meta tensor would lose its offset, and so its alignment."""

    shape: tuple
    strides: tuple
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def tensor(self):
        return torch.empty(2**40, dtype=self.dtype, device="meta").as_strided(self.shape, self.strides, self.offset)


def _replaced(args, kind, convert):
    return args._make(convert(each) if isinstance(each, kind) else each for each in args)


@contextlib.contextmanager
def captured():
    """The distinct calls of the block. They are checked, bound and recorded as ever, but compute nothing."""
    calls = set()

    def capture(tracing, kernel, problem, args):
        calls.add((kernel.name, problem, _replaced(args, torch.Tensor, Layout.of)))
        tracing.launched.append(operator.Launched(kernel, problem, "heuristic", tracing.device, tracing.op))

    operator.forget()
    try:
        with mock.patch.object(operator._Tracing, "run", capture):
            yield calls
    finally:
        operator.forget()


def _binaries(kernel, problem, args, config, device):
    try:
        return [
            Binary.of(launch, device.arch) for launch in plan_config(kernel, problem, args, config, device).launches
        ]
    except Unsupported:
        return None


def mismatches(calls):
    """The calls that need another binary than warm-up builds on an H100, under any config that they could get."""
    catalog = Catalog()
    device = target_device("h100", catalog)
    for name, problem, layouts in calls:
        kernel = KERNELS[name]
        called, warmed = _replaced(layouts, Layout, Layout.tensor), kernel.make_args(problem, Draw("meta"))
        for choice in ranked(kernel, problem, device, catalog):
            needed, built = (_binaries(kernel, problem, args, choice.config, device) for args in (called, warmed))
            if needed != built:
                yield f"{problem} with {choice.config}: {layouts}"
                break


if __name__ == "__main__":
    from launch_layouts import mismatches as imported  # The pickle's classes are that module's, not this script's.

    for line in imported(pickle.loads(Path(sys.argv[1]).read_bytes())):
        print(line)
