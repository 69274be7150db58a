"""A config as the engine runs it, and the launches that this makes, which compile without the engine."""

import contextlib
import functools
import pickle
import pkgutil
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch

from tilefit.kernels.core.arguments import Address, map_tensors
from tilefit.kernels.core.binaries import Binary, settle_cache_keys
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.plan import Launch, misalignment
from tilefit.kernels.core.spec import Args, Config, Kernel, Problem
from tilefit.kernels.core.verify import poison
from tilefit.kernels.core.warm_cache import as_when_warmed

from ...candidates.base import Candidate, Loaded
from ...candidates.engine_kernel import EngineKernel, refusing
from ...measure.inputs import Inputs
from .engine import MoeEngine


@functools.cache
def started(location: str) -> tuple[MoeEngine, str]:
    """The engine at `module:Class`, and its version."""
    engine: MoeEngine = pkgutil.resolve_name(location)()
    with refusing("importing it"):
        version = engine.start()
    for kernel in engine.kernels:
        settle_cache_keys(kernel)
    return engine, version


class EngineLaunch(NamedTuple):
    kernel: int
    """Its position among the engine's."""
    arguments: dict[str, Any]
    options: dict[str, Any]


class LayerCall:
    """The engine's layer under one config. It keeps its latest output, where a graph that captured it will write."""

    def __init__(self, engine: MoeEngine, config: Config, problem: Problem, args: Args) -> None:
        self._engine = engine
        self._config = config
        with refusing("setting it up"):
            self._layer = engine.bind(problem, args)
        self.output: torch.Tensor | None = None

    def __call__(self) -> None:
        self.output = self._run()

    def dry_run(self) -> list[EngineLaunch]:
        """Runs all but the tuned kernels, whose outputs it poisons instead.

        PyTorch hands the next call the same memory, so a config cannot pass on what an earlier one left there.
        """
        launches = []

        def capture(position: int, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
            names = self._engine.kernels[position].arg_names
            given = dict(zip(names, args, strict=False)) | {name: keywords.pop(name) for name in {*names} & {*keywords}}
            poison(given["c_ptr"])
            arguments = map_tensors(lambda tensor: Address(misalignment(tensor), tensor.dtype), given)
            launches.append(EngineLaunch(position, arguments, keywords))

        with contextlib.ExitStack() as patches:
            for position, kernel in enumerate(self._engine.kernels):
                patches.enter_context(mock.patch.object(kernel, "run", functools.partial(capture, position)))
            self._run()
        return launches

    def _run(self) -> torch.Tensor:
        # Importing SGLang moves Triton's cache away from where the compiling workers write.
        with as_when_warmed(), self._engine.using(self._config), refusing("calling it"):
            return self._layer()


@dataclass
class _LayerCheck:
    call: LayerCall
    inputs: Inputs

    def reset(self) -> None:
        self.call.dry_run()
        if self.call.output is not None:
            poison(self.call.output)

    def fault(self) -> str | None:
        self.inputs.copies[0].out.copy_(self.call.output)
        return self.inputs.expectation.fault()


@dataclass(frozen=True)
class EngineConfig(Candidate):
    engine: str
    config: Config
    launches: tuple[EngineLaunch, ...] = ()
    """Only for compiling. They are of `kernels`, which is the engine's jitted functions, pickled."""
    kernels: bytes = b""

    load_seconds = EngineKernel.load_seconds

    def binaries(self, kernel: Kernel, problem: Problem, layout: Args, device: Device) -> list[Binary]:
        functions = _unpickled(self.kernels)
        launches = (Launch(functions[each.kernel], (1, 1, 1), *each[1:], paired=False) for each in self.launches)
        return [Binary.of(launch, device.arch) for launch in launches]

    def call(self, problem: Problem, args: Args) -> LayerCall:
        engine, _ = started(self.engine)  # This process may have replaced one that crashed.
        return LayerCall(engine, self.config, problem, args)

    def load(self, inputs: Inputs) -> Loaded:
        calls = [self.call(inputs.problem, args) for args in inputs.copies]
        return Loaded(calls, _LayerCheck(calls[0], inputs))


_unpickled = functools.cache(pickle.loads)
