"""The fork server: a process that has imported everything and run nothing, so that a worker starts in milliseconds.

`multiprocessing`'s own would run the user's script again in each worker, and leave a hung one behind after `kill -9`.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from .handler import answer_requests

_PRELOADED = ("tilefit.kernels", "tilefit.tuner.measure.measurer", "tilefit.tuner.workers.compiler")
_PR_SET_PDEATHSIG = 1
_FORK_SAFE_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # In case an import asks whether CUDA is available.


def serve(descriptor: int, interpret_without_gpu: bool) -> NoReturn:
    """Starts and stops workers until the other end closes, which it does however the tuner ends."""
    control = Connection(descriptor)
    _preload(interpret_without_gpu)
    # From here on there are workers to end first, so being terminated reads as the other end closing.
    signal.signal(signal.SIGTERM, lambda *_: os.dup2(os.open(os.devnull, os.O_RDWR), descriptor))
    children: dict[int, int] = {}
    with contextlib.suppress(EOFError, OSError):
        while True:
            number, handler, changes = control.recv()
            if handler is None:
                control.send(_stop(children.pop(number)))
            else:
                children[number] = _start(handler, changes, recv_handle(control), control)
    for pid in children.values():
        _kill(pid)
    for pid in children.values():
        os.waitpid(pid, 0)
    os._exit(0)


def _preload(interpret_without_gpu: bool) -> None:
    gc.disable()
    # A process that has touched the driver cannot fork workers, so another one looks for a GPU.
    probe = os.fork()
    if probe == 0:
        os._exit(0 if _driver_has_gpu() else 1)
    os.environ[_FORK_SAFE_CHECK] = "1"
    import torch

    has_gpu = os.waitpid(probe, 0)[1] == 0 and torch.version.cuda is not None
    if interpret_without_gpu and not has_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.runtime.cache import triton_key

    # Every process that compiles or loads a binary would otherwise hash all of Triton first.
    hashing = threading.Thread(target=None if triton.knobs.runtime.interpret else triton_key)
    hashing.start()
    for module in _PRELOADED:
        importlib.import_module(module)
    hashing.join()
    del os.environ[_FORK_SAFE_CHECK]
    gc.freeze()
    gc.enable()


def _driver_has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _start(handler: str, changes: Mapping[str, str | None], descriptor: int, control: Connection) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            control.close()
            os.setpgid(0, 0)  # So that ptxas and gcc end with the worker that ran them.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # Compilers dump pages of IR when they fail. The reason comes back in the reply.
            silence = os.open(os.devnull, os.O_WRONLY)
            os.dup2(silence, 1)
            os.dup2(silence, 2)
            for name, value in changes.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            answer_requests(handler, Connection(descriptor))
        finally:
            os._exit(1)
    os.close(descriptor)
    return pid


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _stop(pid: int) -> int:
    _kill(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
