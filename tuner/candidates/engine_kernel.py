"""An engine's own kernel, checked against our reference. Engines are named by their `Engine`, as `module:name`."""

import contextlib
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Args, Kernel, Problem
from tilefit.kernels.core.tolerance import bits
from tilefit.kernels.core.verify import Expectation, poison

from ..engines.peers.spec import Engine, Outputs
from ..measure.inputs import Inputs
from ..workers.handler import reason_of
from .base import Candidate, Loaded


class Refusal(Exception):
    """The engine raised an error."""


@dataclass(frozen=True)
class EngineKernel(Candidate):
    engine: str
    name: str

    load_seconds = 300  # To import the engine, and for its kernel to compile itself at first use.

    def load(self, inputs: Inputs) -> Loaded:
        engine: Engine = pkgutil.resolve_name(self.engine)
        problem, first = inputs.problem, inputs.copies[0]
        peer = next(each for each in engine.peers_of(inputs.kernel, problem) if each.name == self.name)
        calls = []
        with refusing("setting it up"):
            engine.start()  # This process may have replaced one that crashed.
            packed = peer.repack(problem, first)
            for args in inputs.copies:
                # Each copy has weights of its own, or the peer would find them in L2.
                cloned = {name: each.clone() if torch.is_tensor(each) else each for name, each in packed.items()}
                calls.append(_Call(peer.bind(problem, args, cloned)))
        return Loaded(calls, _OutputCheck(calls[0], replace(inputs.kernel, outputs=peer.tolerances), problem, first))


def engine_kernels(engine: str, kernel: Kernel, problem: Problem) -> dict[str, Candidate]:
    peers = pkgutil.resolve_name(engine).peers_of(kernel, problem)
    return {peer.name: EngineKernel(engine, peer.name) for peer in peers}


def restricted_to(engine: str, kernel: Kernel) -> Kernel:
    """The kernel, with an input maker that draws only values that the engine can take."""

    def make_args(problem: Problem, draw: Draw) -> Args:
        args = kernel.make_args(problem, draw)
        if restrict := pkgutil.resolve_name(engine).restrictions.get(kernel.name):
            restrict(problem, args)
        return args

    return replace(kernel, make_args=make_args)


class _Call:
    """Keeps its latest outputs, which are where a CUDA graph that has captured it will write."""

    def __init__(self, call: Callable[[], Outputs]) -> None:
        self._call = call
        self.outputs: tuple[torch.Tensor, ...] = ()

    def __call__(self) -> None:
        with refusing("calling it"):
            outputs = self._call()
        self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)


@dataclass
class _OutputCheck:
    """The outputs must be computed afresh, so a launch that a graph failed to capture is caught."""

    call: _Call
    kernel: Kernel
    problem: Problem
    args: Args

    def reset(self) -> None:
        self._expectation = Expectation(self.kernel, self.problem, self.args)
        for output in self.call.outputs:
            poison(output)

    def fault(self) -> str | None:
        for name, output in zip(self.kernel.outputs(self.problem), self.call.outputs, strict=True):
            ours = getattr(self.args, name)
            if output.dtype != ours.dtype:
                return f"{name}: it is {output.dtype}, not {ours.dtype}"
            bits(ours).copy_(bits(output).reshape(ours.shape))
        return self._expectation.fault()


@contextlib.contextmanager
def refusing(activity: str) -> Iterator[None]:
    """Says where an error came from, since the worker has no log and many of an engine's assertions have no message."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(each for each in reversed(frames) if not each.filename.startswith(("<", *torch.__path__)))
        raise Refusal(f"{activity}, at {Path(frame.filename).name}:{frame.lineno}: {reason_of(error)}") from None
