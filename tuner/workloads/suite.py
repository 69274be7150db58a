"""The benchmark suite: real shapes, with recorded times of the hand-written kernels that our operators replace.

The times serve where a run has no live peer. They are µs on an H100 80GB HBM3 under torch 2.11, taken with calls back
to back, whereas `bench` puts another kernel between calls. sgl-kernel (June 2026), DeepGEMM 2.6.1 and vLLM's Marlin
(August 2025) were built from source for that card.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import find
from tilefit.kernels.grouped.experts_4bit import FUSED_EXPERTS_4BIT

from ..results import Benched
from . import Job, select

RECORDED_ON = "h100-80gb-hbm3"

# An overall mean is over these: the plugins launch their kernels, and the suite has a peer of vLLM's for each.
CALLED_BY_ENGINES = frozenset(
    {
        *("fp8_blockwise_scaled_mm", "fp8_scaled_mm", "int8_scaled_mm", "cutlass_scaled_mm", "gptq_gemm", "awq_gemm"),
        *("sgl_per_token_group_quant_8bit", "sgl_per_token_quant_fp8", "fused_experts"),
    }
)

_PRODUCTS = {  # (m, n, k): DeepGEMM's blockwise fp8, torch's per-row fp8, sgl-kernel's int8
    (1, 7168, 2048): (8.5, 9.8, 8.4),
    (16, 2176, 7168): (11.9, 20.6, 10.5),
    (16, 7168, 16384): (44.5, 55.1, 43.0),
    (128, 7168, 2048): (9.9, 10.0, 9.3),
    (512, 4096, 7168): (25.3, 23.9, 24.2),
    (4096, 7168, 2048): (94.1, 84.3, 96.0),
    (4096, 4096, 7168): (169, 163, 172),
}
_FOUR_BIT = {  # (m, n, k): the faster of sgl-kernel and Marlin
    (1, 4096, 14336): ("sgl-kernel", 15.9),
    (16, 4096, 14336): ("Marlin", 19.6),
    (128, 4096, 14336): ("Marlin", 52.5),
    (4096, 4096, 14336): ("sgl-kernel", 661),
    (1, 28672, 4096): ("Marlin", 31.2),
    (16, 28672, 4096): ("Marlin", 33.5),
    (128, 28672, 4096): ("Marlin", 92.3),
}
_QSERVE = {1: (41.1, 45.5), 16: (41.9, 46.0), 128: (56.5, 63.9), 4096: (841, 1080)}  # m: per channel, per group
_ROWS = {16: (1.6, 2.4, 2.3), 512: (6.0, 7.0, 8.0), 8192: (60.8, 100, 81.9)}  # m: per group, per token, shuffle
_GROUPED = {  # (experts, m, n, k): torch's bf16, DeepGEMM's masked fp8
    (32, 256, 4096, 7168): (685, 331),
    (32, 8192, 4096, 7168): (977, 509),
    (128, 4096, 1536, 2048): (311, 155),
}


class Entry(NamedTuple):
    family: str
    job: Job
    peer: str | None
    peer_us: float | None
    borrowed: bool
    """Whether the recorded time is that of another operator's peer, which keeps it out of the overall mean."""


class Score(NamedTuple):
    """Of the ratios of a peer's time to ours."""

    family: str
    peers: Literal["live", "recorded"]
    problems: int
    counted: int
    """How many of the problems are in the overall mean."""
    least: float
    mean: float


def _entry(
    family: str, op: str, peer: str | None = None, us: float | None = None, *, borrowed: bool = False, **fields: Any
) -> Entry:
    (job,) = select(op, fields)
    return Entry(family, job, peer, us, borrowed)


def _products() -> Iterator[Entry]:
    for (m, n, k), (blockwise, per_row, int8) in _PRODUCTS.items():
        decode = "8-bit products, m ≤ 16" if m <= 16 else None
        per_row_family = decode or "Per-row products, m ≥ 128"
        yield _entry(
            decode or "Blockwise fp8, m ≥ 128", "fp8_blockwise_scaled_mm", "DeepGEMM", blockwise, m=m, n=n, k=k
        )
        yield _entry(per_row_family, "fp8_scaled_mm", "torch", per_row, m=m, n=n, k=k)
        yield _entry(per_row_family, "int8_scaled_mm", "sgl-kernel", int8, m=m, n=n, k=k)
    for m in (16, 64, 4096):
        yield _entry("Gate and up products", "gated_mm", m=m, n=2048, k=7168)
    for m, fused_a, router in ((1, 13.4, 3.5), (16, 14.0, 8.0)):
        yield _entry("DeepSeek-V3 bf16 products", "dsv3_fused_a_gemm", "sgl-kernel", fused_a, m=m, n=2112, k=7168)
        yield _entry("DeepSeek-V3 bf16 products", "dsv3_router_gemm", "sgl-kernel", router, m=m, n=256, k=7168)
    for m, n, k, us in ((16, 512, 128, 8.7), (128, 128, 512, 15.9)):
        yield _entry("Batched fp8", "bmm_fp8", "torch.bmm, bf16", us, m=m, n=n, k=k, batch=128)


def _packed() -> Iterator[Entry]:
    for (m, n, k), (peer, us) in _FOUR_BIT.items():
        yield _entry("GPTQ", "gptq_gemm", peer, us, m=m, n=n, k=k)
        yield _entry("AWQ", "awq_gemm", peer, us, borrowed=True, m=m, n=n, k=k)
    for m in (16, 512):
        yield _entry("Gate and up products", "gated_awq_gemm", m=m, n=14336, k=4096)
    for m in (1, 16, 128, 4096):
        yield _entry("FP4", "fp4_w4a16_gemm", m=m, n=4096, k=14336)
    for m, times in _QSERVE.items():
        for op, us in zip(("qserve_w4a8_per_chn_gemm", "qserve_w4a8_per_group_gemm"), times, strict=True):
            yield _entry("QServe", op, "sgl-kernel", us, m=m, n=4096, k=14336)


def _streaming() -> Iterator[Entry]:
    family = "Quantization and movement"
    for m, (per_group, per_token, shuffle) in _ROWS.items():
        yield _entry(family, "sgl_per_token_group_quant_8bit", "sgl-kernel", per_group, m=m, k=7168)
        yield _entry(family, "per_token_quant_fp8_ue8m0", "sgl-kernel", per_group, borrowed=True, m=m, k=7168)
        yield _entry(family, "sgl_per_token_quant_fp8", "sgl-kernel", per_token, m=m, k=7168)
        yield _entry(family, "shuffle_rows", "sgl-kernel", shuffle, m=m, k=7168)
    for m, swiglu, cache in ((16, 2.7, 1.8), (8192, 43.4, 9.2)):
        yield _entry(family, "swiglu_quant", "torch.compile", swiglu, m=m, k=2048)
        yield _entry(family, "concat_and_cache_mla", "torch.compile", cache, m=m)
    yield _entry(family, "awq_dequantize", "sgl-kernel", 54.2, n=4096, k=14336)
    yield _entry(family, "per_token_quant_fp8_ue8m0_scatter", m=8192, k=7168, topk=8)


def _experts() -> Iterator[Entry]:
    for (experts, m, n, k), (bf16, fp8) in _GROUPED.items():
        sizes: dict[str, Any] = {"m": m, "n": n, "k": k, "experts": experts}
        yield _entry("Grouped bf16", "grouped_mm", "torch", bf16, **sizes)
        yield _entry("Grouped blockwise fp8", "grouped_fp8_blockwise_mm", "DeepGEMM", fp8, masked=True, **sizes)
    for n, k, experts in ((256, 7168, 256), (768, 2048, 128)):  # DeepSeek-V3 at TP 8, and Qwen3-30B-A3B
        for m in (16, 64, 256, 2048, 8192):
            yield _entry("MoE layer", "fused_experts", m=m, n=n, k=k, experts=experts, topk=8)
    for problem in FUSED_EXPERTS_4BIT.usual:
        yield _entry("4-bit MoE layer", "fused_experts_4bit", **problem._asdict())


def entries() -> list[Entry]:
    """By family, then operator."""
    found = [*_products(), *_packed(), *_streaming(), *_experts()]
    order = list(dict.fromkeys(name for entry in found for name in (entry.family, entry.job.op)))
    return sorted(found, key=lambda entry: (order.index(entry.family), order.index(entry.job.op)))


def suite_jobs(op: str | None) -> list[Job]:
    """All of them, or those of one operator or kernel."""
    name = op and find(op).op
    jobs = [entry.job for entry in entries() if name in (None, entry.job.op, entry.job.kernel.name)]
    if not jobs:
        raise ValueError(f"the suite has no problem of {op}")
    return jobs


def recorded_times(suite: Sequence[Entry], device: Device) -> dict[Job, Mapping[str, float]]:
    """None on another card, where they would compare two cards and not two kernels."""
    if device.name != RECORDED_ON:
        return {}
    return {entry.job: {entry.peer: entry.peer_us} for entry in suite if entry.peer and entry.peer_us}


def scores(suite: Sequence[Entry], results: Sequence[Benched]) -> list[Score]:
    """One for each family and one for all, from results in the suite's order. Live and recorded peers never mix."""
    found = []
    for peers in ("live", "recorded"):
        families: dict[str, list[tuple[float, bool]]] = {}
        for entry, result in zip(suite, results, strict=True):
            times = (
                [result.peers[name] for name in result.engine_peers] if peers == "live" else result.recorded.values()
            )
            if times and result.us:
                counts = entry.job.op in CALLED_BY_ENGINES and (peers == "live" or not entry.borrowed)
                families.setdefault(entry.family, []).append((min(times) / result.us, counts))
        if overall := [row for rows in families.values() for row in rows if row[1]]:
            families["Overall"] = overall
        for family, rows in families.items():
            ratios, counted = zip(*rows, strict=True)
            found.append(Score(family, peers, len(rows), sum(counted), min(ratios), statistics.geometric_mean(ratios)))
    return found
