"""How an engine's kernels are declared as peers. A declaration imports the engine only inside its functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilefit.kernels.core.spec import Args, Kernel, Problem
from tilefit.kernels.core.tolerance import Close, Tolerance

Packed = dict[str, Any]
Outputs = torch.Tensor | tuple[torch.Tensor, ...]
"""In the order of the kernel's `outputs`, with the same values in the same order, but with any strides."""

# Engines trade accuracy for speed, as in long sums in the short fp8 accumulator. A wrong layout or a zero point that
# is off by one gives errors of 15% and more.
PRODUCT = Close(rms=2e-2, worst=0.15)
# They round the gate and the up projection before SiLU, which moves a few of the intermediate's fp8 codes by a step.
QUANTIZED_LAYER = Close(rms=5e-2, worst=0.5)


@dataclass(frozen=True, kw_only=True)
class Peer:
    name: str
    """Permanent: times are stored under it."""
    kernel: str
    applies: Callable[[Problem], bool] = lambda problem: True
    """Whether the engine has this computation. Where it does, a peer that cannot run is reported."""
    repack: Callable[[Problem, Args], Packed] = lambda problem, args: {}
    """What the engine holds in a layout of its own. It runs once, untimed, and its tensors are cloned for each copy."""
    bind: Callable[[Problem, Args, Packed], Callable[[], Outputs]]
    """The call that is timed."""
    tolerances: Callable[[Problem], Mapping[str, Tolerance]] = lambda problem: {"out": PRODUCT}


@dataclass(frozen=True, kw_only=True)
class Engine:
    start: Callable[[], str]
    """Imports the engine, which only the measuring worker may do, and returns its version. It may be called again."""
    peers: tuple[Peer, ...]
    restrictions: Mapping[str, Callable[[Problem, Args], None]] = field(default_factory=dict)
    """By kernel, each overwrites the input values that the engine cannot take. All contenders then get those inputs."""
    needs_gpu: bool = True

    def peers_of(self, kernel: Kernel, problem: Problem) -> list[Peer]:
        return [peer for peer in self.peers if peer.kernel == kernel.name and peer.applies(problem)]


def writing(out: torch.Tensor, function: Callable[..., object], *arguments: Any) -> Callable[[], Outputs]:
    """The call of a function that writes `out` instead of returning it."""

    def call() -> torch.Tensor:
        function(*arguments)
        return out

    return call
