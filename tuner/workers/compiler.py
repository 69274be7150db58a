"""Compiling ahead of measurement. Binaries reach the measuring worker through Triton's cache on disk."""

import os
from multiprocessing.connection import Connection

import triton

from tilefit.db.records import Status, minor_version
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Args, Kernel, Problem

from ..candidates.base import Candidate
from .handler import Fault, Handler, reason_of
from .pickling import ProblemRef
from .pool import Pool
from .worker import Future

_NICENESS = 5  # The measuring worker must not queue for a core.


class Compiler(Handler):
    """Runs in each shared worker."""

    lifetime = 50  # Each compile leaves about a megabyte behind.

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        os.nice(_NICENESS)

    def compile(self, ref: ProblemRef, candidate: Candidate, device: Device, launch: int, seconds: float) -> None:
        kernel, problem = ref.open()
        self.announce(launch, seconds)
        layout = kernel.make_args(problem, Draw("meta"))
        compiled = candidate.binaries(kernel, problem, layout, device)[launch].compile()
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
    """The binaries of one candidate."""

    def __init__(self, futures: list[Future[None]], fault: Fault | None = None) -> None:
        self._futures = futures
        self._fault = fault

    @property
    def done(self) -> bool:
        return all(future.done for future in self._futures)

    @property
    def fault(self) -> Fault | None:
        for future in self._futures:
            if future.fault is not None:
                status: Status = "timeout" if future.fault.status == "timeout" else "compile_error"
                return Fault(status, f"compiling: {future.fault.reason}")
        return self._fault


class Builds:
    """Has each binary compiled once, whichever problems and candidates share it, and remembers those that failed."""

    def __init__(self, pool: Pool, device: Device, seconds: float) -> None:
        self._pool = pool
        self._device = device
        self._seconds = seconds
        self._futures: dict[Binary, Future[None]] = {}

    def __len__(self) -> int:
        return len(self._futures)

    def start(self, ref: ProblemRef, kernel: Kernel, problem: Problem, layout: Args, candidate: Candidate) -> Build:
        """`layout` is the problem's arguments on the meta device."""
        if self._device.interprets:
            return Build([])
        try:
            binaries = candidate.binaries(kernel, problem, layout, self._device)
        except Exception as error:
            return Build([], Fault("compile_error", f"planning: {reason_of(error)}"))
        for launch, binary in enumerate(binaries):
            if binary not in self._futures:
                arguments = ref, candidate, self._device, launch, self._seconds
                self._futures[binary] = self._pool.submit(Compiler.compile, *arguments)
        return Build([self._futures[binary] for binary in binaries])

    def forget_unfinished(self) -> None:
        self._futures = {binary: future for binary, future in self._futures.items() if future.done}
