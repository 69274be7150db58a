"""Compiling ahead of measurement. Binaries reach the measuring worker through Triton's cache on disk."""

import os
from multiprocessing.connection import Connection

import triton

from tilefit.db.records import Status, minor_version
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of, plan_config
from tilefit.kernels.core.spec import Args, Config, Kernel, Problem

from .child import Fault, Service, reason_of
from .crew import Crew
from .pickling import Subject
from .worker import Ticket

_NICENESS = 5  # The measuring worker must not queue for a core.


class Compiler(Service):
    """Runs in each process of the pool."""

    lifetime = 50  # Each compile leaves about a megabyte behind.

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        os.nice(_NICENESS)

    def compile(self, subject: Subject, config: Config, device: Device, launch: int, seconds: float) -> None:
        kernel, problem = subject.open()
        self.announce(launch, seconds)
        compiled = binaries_of(kernel, problem, config, device)[launch].compile()
        if compiled.metadata.shared > device.shared_memory:
            raise triton.OutOfResources(compiled.metadata.shared, device.shared_memory, "shared memory")
        if minor_version(triton.__version__) == "3.6":
            _build_launcher(compiled)


def _build_launcher(compiled: triton.compiler.CompiledKernel) -> None:
    """Triton 3.6 runs gcc for each new signature when it loads a binary. That needs libcuda, but no context."""
    from triton.backends.nvidia.driver import CudaLauncher, libcuda_dirs

    try:
        libcuda_dirs()
    except AssertionError:
        return
    CudaLauncher(compiled.src, compiled.metadata)


class Build:
    """The binaries of one config."""

    def __init__(self, tickets: list[Ticket], fault: Fault | None = None) -> None:
        self._tickets = tickets
        self._fault = fault

    @property
    def done(self) -> bool:
        return all(ticket.done for ticket in self._tickets)

    @property
    def fault(self) -> Fault | None:
        for ticket in self._tickets:
            if ticket.fault is not None:
                status: Status = "timeout" if ticket.fault.status == "timeout" else "compile_error"
                return Fault(status, f"compiling: {ticket.fault.reason}")
        return self._fault


class Builds:
    """Has each binary compiled once, whichever problems and configs share it, and remembers those that failed."""

    def __init__(self, crew: Crew, device: Device, seconds: float) -> None:
        self._crew = crew
        self._device = device
        self._seconds = seconds
        self._tickets: dict[Binary, Ticket] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def start(self, subject: Subject, kernel: Kernel, problem: Problem, layout: Args, config: Config) -> Build:
        """`layout` is the problem's arguments on the meta device."""
        if self._device.interprets:
            return Build([])
        try:
            plan = plan_config(kernel, problem, layout, config, self._device)
            binaries = [Binary.of(launch, self._device.arch) for launch in plan.launches]
        except Exception as error:
            return Build([], Fault("compile_error", f"planning: {reason_of(error)}"))
        for launch, binary in enumerate(binaries):
            if binary not in self._tickets:
                ticket = Ticket(("compile", (subject, config, self._device, launch, self._seconds)))
                self._tickets[binary] = self._crew.queue_compile(ticket)
        return Build([self._tickets[binary] for binary in binaries])

    def forget_unfinished(self) -> None:
        self._tickets = {binary: ticket for binary, ticket in self._tickets.items() if ticket.done}
