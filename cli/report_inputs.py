"""What reports must know of the kernels and of this machine, as the plain data that `tilefit.dashboards` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilefit import kernels
from tilefit.dashboards.subjects import KernelInfo, Subject, Subjects
from tilefit.db.records import DeviceId
from tilefit.kernels.core.device import default_torch_device, identify
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.custom import load_user_kernels
from tilefit.tuner.workloads import select
from tilefit.tuner.workloads.suite import CALLED_BY_ENGINES


def loaded_kernels(imports: Sequence[str] | None) -> dict[str, KernelInfo]:
    load_user_kernels(imports)
    uncalled = frozenset(kernels.__all__) - CALLED_BY_ENGINES
    return {name: KernelInfo(kernel.facts, kernel.operators, uncalled) for name, kernel in KERNELS.items()}


def local_gpu() -> DeviceId | None:
    device = identify(default_torch_device())
    return None if device.interprets else device.id


def wanted_problems(subjects: Subjects, selectors: Mapping[str, Any]) -> list[Subject]:
    """Those that the keywords of `select` name, or without any, every kernel's usual ones."""
    if selectors:
        return [subjects.of(job.kernel.name, job.kernel.stored(job.problem), job.op) for job in select(**selectors)]
    return [subjects.of(kernel.name, kernel.stored(problem)) for kernel in KERNELS.values() for problem in kernel.usual]
