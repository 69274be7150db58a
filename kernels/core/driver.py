"""The calls to CUDA's driver that neither PyTorch nor Triton offers."""

import ctypes
import functools

_PREFERRED_SHARED_MEMORY_PERCENT = 9


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if error := getattr(_library(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {error}")


def capture_id(stream: int) -> int:
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    results = ctypes.byref(status), ctypes.byref(capture), None, None, None
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results)
    return capture.value


def prefer_shared_memory(function: int) -> None:
    """Has the SMs that run this kernel keep as much shared memory as they can, though it needs little."""
    _call("cuFuncSetAttribute", ctypes.c_void_p(function), _PREFERRED_SHARED_MEMORY_PERCENT, 100)
