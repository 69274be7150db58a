"""The measuring worker, with what else only the process that has imported the engine can answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilefit.kernels.core.spec import Config

from ...candidates.engine_kernel import refusing
from ...measure.measurer import Measurer
from ...workers.pickling import ProblemRef, pickled
from .candidates import EngineConfig, EngineLaunch, started
from .engine import Lookup
from .layer import Problem


class Installed(NamedTuple):
    version: str
    shipped: Path
    """The folder of the files that come with it."""
    kernels: bytes
    """Its jitted functions, pickled."""


class EngineMeasurer(Measurer):
    """Engines are named by their `MoeEngine`, as `module:Class`."""

    def describe_engine(self, location: str) -> Installed:
        self.announce(None, EngineConfig.load_seconds)
        with self._spending("importing the engine"):
            engine, version = started(location)
        shipped = Path(str(engine.loader.__file__)).resolve().with_name("configs")
        return Installed(version, shipped, pickled(tuple(engine.kernels)))

    def defaults(self, location: str, problem: Problem, sizes: Sequence[int]) -> dict[int, Config]:
        with refusing("asking for its defaults"):
            return started(location)[0].defaults(problem, sizes)

    def look_up(self, location: str, problem: Problem, sizes: Sequence[int], root: Path | None) -> Lookup:
        return started(location)[0].look_up(problem, sizes, root)

    def capture(self, ref: ProblemRef, candidate: EngineConfig) -> list[EngineLaunch]:
        """The launches that a config makes. The layer's other kernels compile themselves now, if they have to."""
        inputs = self._inputs_of(ref)
        self.announce(0, candidate.load_seconds)
        with self._spending("capturing launches"):
            return candidate.call(inputs.problem, inputs.copies[0]).dry_run()
