"""Device identity, and the properties that plans and heuristics read."""

import functools
import re
from typing import NamedTuple

import torch
import triton

from tilefit.db.records import INTERPRETER_NAME, DeviceId

INTERPRETING: bool = triton.knobs.runtime.interpret

ARCHITECTURES = (80, 89, 90, 100)
"""Those that every portable variant is compiled for in the tests."""

_SHARED_KIB = {0: 227, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99


class Device(NamedTuple):
    name: str
    arch: int
    sm_count: int

    @property
    def id(self) -> DeviceId:
        return DeviceId(*self)

    @property
    def interprets(self) -> bool:
        return self.arch == 0

    @property
    def shared_memory(self) -> int:
        """The most that one program may use, in bytes."""
        return _SHARED_KIB.get(self.arch, _LEAST_SHARED_KIB) * 1024

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90 or self.interprets

    @property
    def has_pdl(self) -> bool:
        return self.arch >= 90

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90

    def programs(self, tiles: int, per_sm: int) -> int:
        """How many to start: at most `per_sm` on each SM, or with 0 one for each tile."""
        return min(tiles, per_sm * self.sm_count or tiles)


# Few cores, so that persistent loops go round more than once at test sizes.
INTERPRETER = Device(INTERPRETER_NAME, 0, 4)


def normalized_name(name: str) -> str:
    """`NVIDIA H100 80GB HBM3` becomes `h100-80gb-hbm3`."""
    return "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia")


@functools.cache
def identify(device: torch.device) -> Device:
    """The device that runs kernels for tensors on `device`."""
    if INTERPRETING or device.type == "cpu":
        return INTERPRETER
    if device.type != "cuda" or torch.version.hip:
        raise NotImplementedError(f"tilefit runs on NVIDIA GPUs and the CPU, but got tensors on {device}")
    properties = torch.cuda.get_device_properties(device)
    arch = properties.major * 10 + properties.minor
    return Device(normalized_name(properties.name), arch, properties.multi_processor_count)


def default_torch_device() -> torch.device:
    if INTERPRETING or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
