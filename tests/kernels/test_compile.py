import pytest

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.device import ARCHITECTURES, Device
from tilefit.kernels.core.registry import KERNELS

pytestmark = pytest.mark.kernel

BUILT_IN = [kernel for kernel in KERNELS.values() if kernel.usual]


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == 90 else pytest.mark.slow) for arch in ARCHITECTURES]
)
def test_every_variant_compiles_within_shared_memory(arch, python):
    # A process that interprets cannot also compile.
    compiled = python("-m", "compile_heuristics", arch, TRITON_INTERPRET=None).splitlines()
    card = Device("card", arch, 132)
    kernels = [kernel for kernel in BUILT_IN if min(map(kernel.min_arch, kernel.usual)) <= arch]
    variants = [(kernel, variant) for kernel in kernels for variant in kernel.variants]
    claimed = {f"{kernel.name} {variant.name} {arch}" for kernel, variant in variants if variant.runs_on(card)}
    assert claimed <= set(compiled) and (arch != 90 or len(claimed) == sum(len(each.variants) for each in BUILT_IN))
