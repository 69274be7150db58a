"""The measuring worker's side: an engine's kernels join `Kernel.peers`, and are checked against the reference."""

import contextlib
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Args, Kernel, Problem
from tilefit.kernels.core.tolerance import bits
from tilefit.kernels.core.verify import Expectation

from ...workers.child import WrongResult, reason_of
from ...workers.pickling import Subject
from .spec import Engine, Outputs, Packed, Peer


class Refusal(Exception):
    """The engine raised an error."""


class EngineSubject(NamedTuple):
    """A `Subject` whose kernel has an engine's peers as well as its own."""

    subject: Subject
    engine: str
    """Where the `Engine` is, as `module:name`."""

    def open(self) -> tuple[Kernel, Problem]:
        kernel, problem = self.subject.open()
        engine: Engine = pkgutil.resolve_name(self.engine)

        def make_args(problem: Problem, draw: Draw) -> Args:
            args = kernel.make_args(problem, draw)
            if restrict := engine.restrictions.get(kernel.name):
                restrict(problem, args)
            return args

        theirs = {peer.name: EnginePeer(engine, peer, kernel) for peer in engine.peers_of(kernel, problem)}
        return replace(kernel, make_args=make_args, peers={**kernel.peers, **theirs}), problem


class EnginePeer:
    """An entry of `Kernel.peers` for one problem, all of whose copies of the inputs hold the same values."""

    def __init__(self, engine: Engine, peer: Peer, kernel: Kernel) -> None:
        self._engine = engine
        self._peer = peer
        self._kernel = replace(kernel, outputs=peer.tolerances)
        self._packed: Packed | None = None

    def __call__(self, problem: Problem, args: Args) -> "CheckedCall":
        with refusing("setting it up"):
            self._engine.start()  # This process may have replaced one that crashed.
            if self._packed is None:
                self._packed = self._peer.repack(problem, args)
            # Each copy has weights of its own, or the peer would find them in L2.
            packed = {name: each.clone() if torch.is_tensor(each) else each for name, each in self._packed.items()}
            return CheckedCall(self._peer.bind(problem, args, packed), self._kernel, problem, args)


class CheckedCall:
    """Keeps its latest outputs, which are where a CUDA graph that has captured it will write."""

    def __init__(self, call: Callable[[], Outputs], kernel: Kernel, problem: Problem, args: Args) -> None:
        self._call = call
        self._kernel = kernel
        self._problem = problem
        self._args = args
        self._outputs: tuple[torch.Tensor, ...] = ()

    def __call__(self) -> None:
        with refusing("calling it"):
            outputs = self._call()
        self._outputs = outputs if isinstance(outputs, tuple) else (outputs,)

    def check(self, replay: Callable[[], object]) -> None:
        """Raises WrongResult unless `replay` computes the outputs afresh, which a launch that a graph missed fails."""
        expectation = Expectation(self._kernel, self._problem, self._args)
        for output in self._outputs:
            bits(output).fill_(255 if output.dtype == torch.uint8 else -1)
        replay()
        for name, output in zip(self._kernel.outputs(self._problem), self._outputs, strict=True):
            ours = getattr(self._args, name)
            if output.dtype != ours.dtype:
                raise WrongResult(f"{name}: it is {output.dtype}, not {ours.dtype}")
            bits(ours).copy_(bits(output).reshape(ours.shape))
        if fault := expectation.fault():
            raise WrongResult(fault)


@contextlib.contextmanager
def refusing(activity: str) -> Iterator[None]:
    """Says where an error came from, since the worker has no log and many of an engine's assertions have no message."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(each for each in reversed(frames) if not each.filename.startswith(("<", *torch.__path__)))
        raise Refusal(f"{activity}, at {Path(frame.filename).name}:{frame.lineno}: {reason_of(error)}") from None
