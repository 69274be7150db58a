import pytest

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.registry import KERNELS

pytestmark = pytest.mark.kernel

BUILT_IN = [kernel for kernel in KERNELS.values() if kernel.usual]
PROCESSES = 5  # Each takes seconds to start.


@pytest.mark.parametrize("first", range(PROCESSES))
def test_every_variant_compiles_within_shared_memory(first, python):
    share = BUILT_IN[first::PROCESSES]
    # A process that interprets cannot also compile.
    compiled = python("-m", "compile_heuristics", *(each.name for each in share), TRITON_INTERPRET=None).splitlines()
    assert {f"{kernel.name} {variant.name} 90" for kernel in share for variant in kernel.variants} <= set(compiled)
