"""All that the workers know of the things that they time."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.spec import Args, Kernel, Problem

from ..measure.inputs import Inputs


class Check(Protocol):
    """`reset` comes before a run, and `fault` then says what is wrong with the run's outputs."""

    def reset(self) -> None: ...

    def fault(self) -> str | None: ...


class Loaded(NamedTuple):
    calls: Sequence[Callable[[], object]]
    """One for each copy of the inputs."""
    check: Check | None
    """Of the first call. Only a peer may go without."""


class Candidate(abc.ABC):
    """One way to compute a problem, as a small value that can be sent to a worker."""

    load_seconds: ClassVar[float] = 120

    def binaries(self, kernel: Kernel, problem: Problem, layout: Args, device: Device) -> Sequence[Binary]:
        """What can be compiled ahead, without a GPU. `layout` is the problem's arguments on the meta device."""
        return ()

    @abc.abstractmethod
    def load(self, inputs: Inputs) -> Loaded: ...


@dataclass(frozen=True)
class LibraryCall(Candidate):
    """One of `Kernel.peers`. Its outputs have no fixed form, so they are not checked."""

    name: str

    def load(self, inputs: Inputs) -> Loaded:
        return Loaded([inputs.kernel.peers[self.name](inputs.problem, args) for args in inputs.copies], None)
