import pytest

pytestmark = pytest.mark.kernel

KEYS = """
import sys
import tilefit.kernels
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of
from tilefit.kernels.core.registry import KERNELS

card, keys = Device("card", 90, 132), set()
for kernel in list(KERNELS.values())[:: int(sys.argv[1])]:
    for config in kernel.heuristics(kernel.usual[0], card):
        keys |= {binary.function.cache_key for binary in binaries_of(kernel, kernel.usual[0], config, card)}
print(sorted(keys), {name: kernel.facts.fingerprints for name, kernel in KERNELS.items()})
"""


def test_cache_keys_do_not_depend_on_what_a_process_did_before(python):
    assert python("-c", KEYS, 1, TRITON_INTERPRET=None) == python("-c", KEYS, -1, TRITON_INTERPRET=None)
