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


COMPILE = """
import os, sys, triton
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of
from tilefit.kernels.core.registry import KERNELS

os.environ.update(each.split("=") for each in sys.argv[1:])
before, hits = dict(os.environ), []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
card, kernel = Device("card", 90, 132), KERNELS["token_quant"]
(binary,) = binaries_of(kernel, kernel.usual[0], kernel.heuristics(kernel.usual[0], card)[0], card)
print(binary.compile().metadata.enable_fp_fusion, hits, dict(os.environ) == before)
"""


def test_a_warmed_binary_is_found_after_an_engine_has_moved_the_cache_and_ptxas(python, tmp_path):
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.0'\n")
    ptxas.chmod(0o755)
    variables = {
        "TRITON_INTERPRET": None,
        "TRITON_CACHE_DIR": str(tmp_path / "warmed"),
        "TRITON_DEFAULT_FP_FUSION": "0",
    }
    moved = f"TRITON_CACHE_DIR={tmp_path / 'engine'}", f"TRITON_PTXAS_PATH={ptxas}"
    assert python("-c", COMPILE, **variables) == "True [False] True\n"
    assert python("-c", COMPILE, *moved, **variables) == "True [True] True\n"
