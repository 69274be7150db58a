"""What reports must know of the loaded kernels, as the plain data that `tilefit.dashboards` takes."""

from collections.abc import Sequence

from tilefit.dashboards.subjects import KernelInfo
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.custom import load_user_kernels


def loaded_kernels(imports: Sequence[str] | None) -> dict[str, KernelInfo]:
    load_user_kernels(imports)
    return {name: KernelInfo(kernel.facts, kernel.operators) for name, kernel in KERNELS.items()}
