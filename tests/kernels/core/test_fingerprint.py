"""What makes a built-in variant's stored races stale."""

import functools

import pytest
import triton.language as tl

from tilefit.kernels.core import fingerprint
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.gemm.epilogues import zero_point
from tilefit.kernels.gemm.weights import gptq_ring, plain
from tilefit.kernels.movement import silu
from tilefit.kernels.packed import ring
from tilefit.kernels.products import ring_plans
from tilefit.kernels.quantization import row_kernels

VARIANTS = {(kernel.name, variant.name): variant for kernel in KERNELS.values() for variant in kernel.variants}
DENSE = "scaled_mm", "blockwise_mm", "bf16_mm", "gated_mm"
APART = "stream", "dense", "fused"


def fingerprints():
    return {name: fingerprint.plan_fingerprint(variant.plan) for name, variant in VARIANTS.items()}


@pytest.mark.parametrize(
    ("module", "name", "value", "stale"),
    [
        (ring_plans, "FOLDED_BYTES", 1000, {(kernel, "folded") for kernel in DENSE}),
        (ring_plans, "SHARED_BYTES", 1000, {(kernel, "gluon") for kernel in DENSE} | {("gated_mm", "gated")}),
        (
            ring,
            "registers_of",
            row_kernels._stream,
            {(f"{name}_gemm", "ring") for name in ("gptq", "gated_awq", "qserve", "fp4_w4a16")},
        ),
        (gptq_ring, "_CHUNK", tl.constexpr(64), {("gptq_gemm", "ring"), ("gated_awq_gemm", "ring")}),
        (silu, "_stream", row_kernels._stream, {("silu_mul", "tiled"), *(("gated_awq_gemm", each) for each in APART)}),
        (zero_point, "_apply", plain.transposed, {name for name in VARIANTS if name[0] == "qserve_gemm"}),
    ],
    ids=["stages", "staging", "registers", "format", "a step of another plan", "epilogue"],
)
def test_a_change_makes_exactly_its_variants_stale(module, name, value, stale, monkeypatch):
    before = fingerprints()
    monkeypatch.setattr(module, name, value)
    assert {name for name, after in fingerprints().items() if after != before[name]} == stale


def test_wording_and_caches_do_not_count_but_a_partial_argument_does():
    def spelled(function):
        function.__module__ = "tilefit.kernels.example"
        return function

    @spelled
    def plan(size: int) -> None:
        """One docstring."""
        if size > 4:
            raise ValueError("too large")

    first = plan

    @functools.lru_cache(16)
    @spelled
    def plan(size: float):
        if size > 4:
            raise ValueError(f"{size} is too large")

    assert fingerprint.plan_fingerprint(first) == fingerprint.plan_fingerprint(plan)
    bound = (functools.partial(plan, each) for each in (ring.registers_of, row_kernels._stream, 3, 4))
    assert len({fingerprint.plan_fingerprint(each) for each in bound}) == 4
