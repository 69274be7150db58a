import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import triton

from tilefit.kernels.core import binaries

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


@pytest.mark.parametrize("metadata", ["{}", '{"na'])
def test_a_binary_that_is_cut_short_in_tritons_cache_is_compiled_again(monkeypatch, metadata):
    compiled = mock.Mock()

    def compile_or_read(source, target, options):
        if triton.knobs.compilation.always_compile:
            return compiled
        return SimpleNamespace(metadata=json.loads(metadata), kernel=b"")

    monkeypatch.setattr(triton, "compile", compile_or_read)
    monkeypatch.setattr(binaries, "ASTSource", mock.Mock())
    monkeypatch.setattr(binaries.warm_cache, "as_when_warmed", contextlib.nullcontext)
    function = SimpleNamespace(is_gluon=lambda: False, _pack_args=lambda *_: (SimpleNamespace(), {}, {}, {}))
    assert binaries.Binary(function, 90, (), (), {}).compile() is compiled
    assert not triton.knobs.compilation.always_compile
