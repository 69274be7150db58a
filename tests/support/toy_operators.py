"""For `--import`: `doubler` works, and `staller` hangs at m=13."""

import os
from pathlib import Path

import toys

from tilefit.kernels.core.registry import declare


def _stall(problem, args):
    if problem.m == 13:
        Path(os.environ["STALLED"]).touch()
        while True:
            pass
    toys.reference(problem, args)


declare(toys.kernel(peers={"torch.add": lambda problem, args: lambda: args.x + args.x}))
declare(toys.kernel(name="staller", operators={"staller": {}}, reference=_stall))
