"""Where a step's GPU time goes: from a profiler's events to kernels, and from kernels to the parts of a model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_IDLE_US = 10  # After a longer gap the GPU was waiting for the host, and not for the kernel to start.

# The first match counts. Inductor names its kernels after their neighbours, and FlashAttention is built on CUTLASS.
_PARTS = {
    "norms, activations": r"^triton_(poi|red|per)|rms_?norm|rotary|^_norm_rope|(^_silu|::act)_and_mul|elementwise",
    "attention": r"flash|attn|attention|fmha|_mla|reshape_and_cache|^_cache_heads",
    "routing": r"^(route|place|spread|combine)_kernel|topk|moe_align|moe_sum|sort_expert",
    "products": r"gemm|gemv|nvjet|cutlass|splitk|machete|marlin|humming|fused_moe|^tilefit_|^(hidden|gating|reorder)_",
    "quantization": r"quant",
}


class Event(NamedTuple):
    """One kernel or copy on the GPU, in µs."""

    name: str
    start: float
    end: float


def kernel_times(events: Iterable[Event]) -> dict[str, float]:
    """Largest first. Launches overlap, so each is charged from the end of the one before, and the times add up."""
    times: dict[str, float] = defaultdict(float)
    before = float("-inf")
    for name, start, end in sorted(events, key=lambda event: event.end):
        times[name] += end - (start if start - before > _IDLE_US else before)
        before = end
    return dict(sorted(times.items(), key=lambda each: -each[1]))


def part_times(kernels: Mapping[str, float]) -> dict[str, float]:
    times = dict.fromkeys([*_PARTS, "other"], 0.0)
    for name, us in kernels.items():
        times[next((part for part, names in _PARTS.items() if re.search(names, name, re.IGNORECASE)), "other")] += us
    return times
