"""The tuner's handle on its fork server."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import NamedTuple

_BOOT = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from tilefit.tuner.workers.server import serve; serve(*arguments)"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_NOT_INHERITED = ("TILEFIT_RECORD", "TILEFIT_AUTOTUNE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
_READ_AT_START = ("TRITON_", "TILEFIT_", "PYTHON", "LD_")
_PATIENCE_SECONDS = 5


class Child(NamedTuple):
    number: int
    connection: Connection


class Spawner:
    """Starts the server without waiting for it, so that its imports overlap the caller's."""

    def __init__(self, *, interpret_without_gpu: bool = True, gpu: str | None = None) -> None:
        """`gpu` is the only one that workers see, as an entry of CUDA_VISIBLE_DEVICES."""
        self._control, theirs = multiprocessing.Pipe()
        self._numbers = itertools.count()
        self._environment, self._folder = _environment(gpu), os.stat(".")
        self._changes: dict[str, str | None] = {}
        boot = json.dumps([[os.fspath(each) for each in sys.path], [theirs.fileno(), interpret_without_gpu]])
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, boot],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the tuner alone.
            )

    def catch_up(self, gpu: str | None) -> bool:
        """Gives later workers this GPU and the present environment. False if only a new server could do that."""
        now, then = _environment(gpu), self._environment
        self._changes = {name: now.get(name) for name in {*now, *then} if now.get(name) != then.get(name)}
        is_outdated = any(name.startswith(_READ_AT_START) for name in self._changes)
        return not is_outdated and os.path.samestat(self._folder, os.stat(".")) and self._server.poll() is None

    def start(self, handler: str) -> Child:
        """A worker whose `Handler` is named as `module:Class`. Requests may be sent before it is up."""
        ours, theirs = multiprocessing.Pipe()
        child = Child(next(self._numbers), ours)
        with theirs:
            try:
                self._control.send((child.number, handler, self._changes))
                send_handle(self._control, theirs.fileno(), self._server.pid)
            except OSError:
                raise self._lost() from None
        return child

    def stop(self, child: Child) -> int:
        """Kills a worker if it still runs, and returns its exit code."""
        if self._control.closed:
            return -signal.SIGKILL
        try:
            self._control.send((child.number, None, {}))
            return self._control.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        finally:
            child.connection.close()

    def close(self) -> None:
        """Ends the server and all its workers."""
        self._control.close()
        self._server.terminate()
        try:
            self._server.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            # It is waiting for the driver to let go of a worker that it has killed.
            self._server.kill()
            self._server.wait()

    def _lost(self) -> RuntimeError:
        return RuntimeError(f"the process that starts the tuner's workers ended with exit code {self._server.wait()}")


def _environment(gpu: str | None) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return inherited | _ONE_THREAD | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
