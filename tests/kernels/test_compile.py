import pytest

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.registry import KERNELS

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("kernel", [each for each in KERNELS.values() if each.usual], ids=lambda kernel: kernel.name)
def test_every_variant_compiles_within_shared_memory(kernel, python):
    # A process that interprets cannot also compile.
    compiled = python("-m", "compile_heuristics", kernel.name, TRITON_INTERPRET=None).splitlines()
    assert {f"{variant.name} 90" for variant in kernel.variants} <= set(compiled)
