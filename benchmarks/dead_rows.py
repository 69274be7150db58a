"""What dead rows and empty experts cost: the same live rows in tight buffers, in large ones, and none at all.

A lookup knows only the mean load, and so takes a few busy experts among many for many lightly loaded ones. The middle
columns keep the tight buffers' config, to show the cost of the dead rows alone; the last lets the lookup choose.
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from tilefit import kernels
from tilefit.kernels.core.choice import current_chooser
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.registry import find
from tilefit.kernels.core.spec import Config
from tilefit.kernels.grouped.inputs import draw_matrices
from tilefit.tuner.measure.timers import Call, GraphTimer

N, K, BLOCK = 2048, 4096, 128
BUSY_EXPERTS, ALL_EXPERTS, CAPACITY = 8, 256, 1024
ROUNDS = 9
HALF = torch.bfloat16


class Load(NamedTuple):
    counts: torch.Tensor
    """Each expert's live rows."""
    capacity: int
    """The rows that each expert has room for."""
    expected: int

    @property
    def experts(self) -> int:
        return len(self.counts)


def cases(rows: int) -> list[Load]:
    tight = torch.full((BUSY_EXPERTS,), rows, dtype=torch.int32, device="cuda")
    sparse = tight.new_zeros(ALL_EXPERTS)
    sparse[:: ALL_EXPERTS // BUSY_EXPERTS] = rows
    live = BUSY_EXPERTS * rows
    return [Load(tight, rows, live), Load(sparse, CAPACITY, live), Load(sparse * 0, CAPACITY, live)]


def masked_product(load: Load, draw: Draw) -> Call:
    return functools.partial(
        kernels.grouped_fp8_blockwise_mm,
        draw_matrices(draw, (load.experts, load.capacity, K), FP8),
        draw_matrices(draw, (load.experts, N, K), FP8).mT,
        draw.uniform((load.experts, K // BLOCK, load.capacity), torch.float32, 0.5, 1.5).mT,
        draw.uniform((load.experts, N // BLOCK, K // BLOCK), torch.float32, 0.5, 1.5).mT,
        masked_m=load.counts,
        expected_rows=load.expected,
        out=draw.empty((load.experts, load.capacity, N), HALF),
    )


def contiguous_product(load: Load, draw: Draw) -> Call:
    tokens, weights = draw.normal((load.expected, K), HALF), draw_matrices(draw, (load.experts, N, K), HALF)
    return functools.partial(kernels.grouped_mm, tokens, weights.mT, load.counts.cumsum(0, dtype=torch.int32))


def masked_quantization(load: Load, draw: Draw) -> Call:
    rows = load.experts, load.capacity
    return functools.partial(
        kernels.sgl_per_token_group_quant_8bit,
        draw_matrices(draw, (*rows, 2 * N), HALF),
        draw.empty((*rows, N), FP8),
        draw.empty((*rows, N // BLOCK), torch.float32),
        *(BLOCK, 1e-10, -448.0, 448.0),
        fuse_silu_and_mul=True,
        masked_m=load.counts,
        expected_rows=load.expected,
    )


def swiglu(load: Load, draw: Draw) -> Call:
    x = draw_matrices(draw, (load.experts, load.capacity, 2 * N), HALF).flatten(0, 1)
    return functools.partial(kernels.swiglu_quant, x, load.counts, 1, expected_rows=load.expected)


def layer(load: Load, draw: Draw) -> Call:
    """Top-1, so that a token is one row. With no live rows, every choice is -1."""
    ids = torch.repeat_interleave(load.counts)
    ids = torch.nn.functional.pad(ids, (0, load.expected - len(ids)), value=-1)[:, None]
    w1, w2 = (draw_matrices(draw, (load.experts, *shape), HALF, K**-0.5) for shape in ((N, K), (K, N // 2)))
    return functools.partial(kernels.fused_experts, draw.normal((len(ids), K), HALF), w1, w2, ids * 0 + 1.0, ids)


CALLS: dict[str, Callable[[Load, Draw], Call]] = {
    "grouped_fp8_blockwise_mm": masked_product,
    "grouped_mm": contiguous_product,
    "sgl_per_token_group_quant_8bit": masked_quantization,
    "swiglu_quant": swiglu,
    "fused_experts": layer,
}


def time_us(timer: GraphTimer, call: Call) -> float:
    call()
    return statistics.median(timer.sample([timer.record([call], expected_us=1)] * ROUNDS))


def config_of(call: Call, device: torch.device) -> Config:
    with kernels.record() as recording:
        call()
    (launch,) = recording.problems
    kernel = find(launch["op"]).kernel
    return next(current_chooser().choices(kernel, kernel.problem(**launch["problem"]), identify(device))).config


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    timer = GraphTimer(device)
    print(f"{torch.cuda.get_device_name()}, µs a call for {BUSY_EXPERTS} busy experts")
    print(f"{'':30} {'rows each':>9} {'alone':>8} {f'among {ALL_EXPERTS}':>10} {'no rows':>8} {'looked up':>10}")
    for name, make_call in CALLS.items():
        for rows in (16, CAPACITY):
            calls = [make_call(load, Draw(device)) for load in cases(rows)]
            with kernels.override(name, config_of(calls[0], device)):
                alone, among, nothing = (time_us(timer, call) for call in calls)
            print(f"{name:30} {rows:9} {alone:8.1f} {among:10.1f} {nothing:8.1f} {time_us(timer, calls[1]):10.1f}")


if __name__ == "__main__":
    main()
