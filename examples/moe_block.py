"""Runs a DeepSeek-V3 MoE block in a CUDA graph, checks it against PyTorch, and times it untuned, tuned and in bf16.

    python examples/moe_block.py [--tokens N] [--trials N] [--budget SECONDS]

The block is one rank's share at TP 8, with random blockwise-fp8 weights, and takes about 5 GB. Without a GPU a tiny one
runs in Triton's interpreter, whose times mean nothing. Tuning goes to a temporary database, not to yours.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.

from tilefit import kernels, tuner  # noqa: E402

HIDDEN, WIDTH, EXPERTS, TOPK, GROUPS, TOP_GROUPS = (7168, 256, 256, 8, 8, 4) if ON_GPU else (128, 128, 4, 2, 2, 1)
ROUTED_SCALE = 2.5
BLOCK = 128
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
# Rounding to fp8 costs 2.6% each time. The tokens reach the result through two factors, the intermediate through one.
ALLOWED_ERROR = 0.06


class Weights(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    bf16: torch.Tensor

    @classmethod
    def random(cls, count: int, rows: int, columns: int) -> "Weights":
        values = torch.randn(count, rows // BLOCK, BLOCK, columns // BLOCK, BLOCK, dtype=torch.bfloat16)
        codes = values.to(FP8)
        scales = (torch.rand(count, rows // BLOCK, columns // BLOCK) + 0.5) * columns**-0.5
        values.copy_(codes).mul_(scales[:, :, None, :, None])
        return cls(codes.view(count, rows, columns), scales, values.view(count, rows, columns))


class MoeBlock:
    def __init__(self) -> None:
        self.router = torch.randn(EXPERTS, HIDDEN, dtype=torch.bfloat16) * HIDDEN**-0.5
        self.router_bias = torch.randn(EXPERTS) * 0.01
        self.w1, self.w2 = Weights.random(EXPERTS, 2 * WIDTH, HIDDEN), Weights.random(EXPERTS, HIDDEN, WIDTH)
        self.shared_w1, self.shared_w2 = Weights.random(1, 2 * WIDTH, HIDDEN), Weights.random(1, HIDDEN, WIDTH)

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and ids of each token's best experts, from among its best groups of experts."""
        scores = logits.sigmoid()
        biased = (scores + self.router_bias).unflatten(1, (GROUPS, -1))
        dropped = biased.topk(2).values.sum(2).topk(GROUPS - TOP_GROUPS, largest=False).indices
        ids = biased.scatter(1, dropped[..., None].expand(-1, -1, biased.shape[2]), -1.0).flatten(1).topk(TOPK).indices
        return F.normalize(scores.gather(1, ids), p=1), ids

    def with_tilefit(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.choose(kernels.dsv3_router_gemm(x, self.router, torch.float32))
        routed = kernels.fused_experts(
            x,
            self.w1.codes,
            self.w2.codes,
            weights,
            ids,
            use_fp8_w8a8=True,
            w1_scale=self.w1.scales,
            w2_scale=self.w2.scales,
            block_shape=[BLOCK, BLOCK],
            routed_scaling_factor=ROUTED_SCALE,
        )
        return routed + fp8_linear(fp8_linear(x, self.shared_w1), self.shared_w2, silu_and_mul=True)

    def with_pytorch(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.choose(x.float() @ self.router.float().T)
        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
        hidden = swiglu(torch._grouped_mm(x[order // TOPK], self.w1.bf16.mT, ends))
        rows = torch._grouped_mm(hidden, self.w2.bf16.mT, ends)[order.argsort()].unflatten(0, ids.shape)
        routed = ((weights * ROUTED_SCALE).to(x.dtype)[:, None] @ rows)[:, 0]
        return routed + swiglu(x @ self.shared_w1.bf16[0].T) @ self.shared_w2.bf16[0].T


def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate) * up


def fp8_linear(x: torch.Tensor, weights: Weights, silu_and_mul: bool = False) -> torch.Tensor:
    k = weights.codes.shape[2]
    codes, scales = x.new_empty(len(x), k, dtype=FP8), x.new_empty(k // BLOCK, len(x), dtype=torch.float32).T
    kernels.sgl_per_token_group_quant_8bit(
        x, codes, scales, BLOCK, 1e-10, -FP8_MAX, FP8_MAX, fuse_silu_and_mul=silu_and_mul
    )
    return kernels.fp8_blockwise_scaled_mm(codes, weights.codes[0].T, scales, weights.scales[0].T, x.dtype)


def captured(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Replays `forward` on whatever `x` holds by then. A graph keeps the configs that it was captured with."""
    forward(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(x)

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay


def microseconds(runs: dict[str, Callable[[], torch.Tensor]]) -> dict[str, float]:
    """The median time of a call. The runs take turns, so that a change in the card's clock favours none."""
    rounds, calls = (15, 20) if ON_GPU else (1, 1)
    samples: dict[str, list[float]] = {label: [] for label in runs}
    for label, run in list(runs.items()) * rounds:
        began = time.perf_counter()
        for _ in range(calls):
            run()
        if ON_GPU:
            torch.cuda.synchronize()
        samples[label].append((time.perf_counter() - began) / calls * 1e6)
    return {label: statistics.median(times) for label, times in samples.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=64 if ON_GPU else 4, help="the batch size")
    parser.add_argument("--trials", type=int, default=20 if ON_GPU else 2, help="configs to try for each problem")
    parser.add_argument("--budget", type=int, default=20 if ON_GPU else None, help="the most seconds to tune for")
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        if value is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        block, x = MoeBlock(), torch.randn(arguments.tokens, HIDDEN, dtype=torch.bfloat16)

    def prepared(forward: Callable[[torch.Tensor], torch.Tensor], graph: bool = ON_GPU) -> Callable[[], torch.Tensor]:
        return captured(forward, x) if graph else lambda: forward(x)

    # On other cards `torch._grouped_mm` reads its offsets on the host, which a graph cannot hold.
    runs = {"PyTorch, bf16": prepared(block.with_pytorch, ON_GPU and torch.cuda.get_device_capability()[0] in (9, 10))}
    with tempfile.TemporaryDirectory() as folder:
        database, traffic = Path(folder, "tilefit.sqlite"), Path(folder, "traffic.jsonl")
        os.environ.update(TILEFIT_DB=str(database), TILEFIT_SHIPPED="0")
        warnings.filterwarnings("ignore", "tilefit: the database .* does not exist")  # Tuning will make it.
        with kernels.record(traffic):
            block.with_tilefit(x)
        runs["tilefit, untuned"] = prepared(block.with_tilefit)
        results = tuner.tune(workload=traffic, trials=arguments.trials, budget=arguments.budget)
        finished = sum(result.status == "tuned" for result in results)
        print(f"tuned {finished} of the block's problems for {arguments.tokens} tokens")
        runs["tilefit, tuned"] = prepared(block.with_tilefit)

        x.normal_()  # New tokens go to other experts than those that the graphs saw.
        want = block.with_pytorch(x).float()
        errors = {label: ((run().float() - want).norm() / want.norm()).item() for label, run in runs.items()}
        for label, us in microseconds(runs).items():
            print(f"{label:<17} {us:>10.1f} µs   differs from PyTorch by {errors[label]:.1%}")
    if not all(error <= ALLOWED_ERROR for error in errors.values()):
        raise SystemExit(f"FAILED: the results should differ by at most {ALLOWED_ERROR:.0%}")
    print("OK: the results are as close as fp8 allows")


if __name__ == "__main__":
    main()
