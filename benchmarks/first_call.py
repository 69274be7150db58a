"""The first call of flash-linear-attention's `chunk_gated_delta_rule`, under Triton's autotuner and under tilefit.

Needs a GPU and `fla-core`. Each arm is a new process, and each tuner starts from empty caches. fla keeps its defaults:
it ships no tuned configs, and has Triton store what its autotuner finds in the cache that is emptied here.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

TOKENS, HEADS, WIDTH = 4096, 32, 128
CALLS, REPLAYS = 8, 50
MOST_ERROR = 0.01  # Configs add in different orders, and bf16 itself rounds by up to 0.004.
ARMS = "triton", "tilefit", "tilefit again"


def make_call(backward: bool) -> Callable[[], Sequence[Any]]:
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    torch.manual_seed(0)
    q, k, v, slope = (torch.randn(1, TOKENS, HEADS, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    decay = torch.nn.functional.logsigmoid(torch.randn(1, TOKENS, HEADS, device="cuda") + 3)
    beta = torch.randn(1, TOKENS, HEADS, device="cuda", dtype=torch.bfloat16).sigmoid()

    def call() -> Sequence[Any]:
        q_, k_, v_, decay_, beta_ = inputs = [each.detach().requires_grad_(backward) for each in (q, k, v, decay, beta)]
        # As fla's own layer calls it.
        outputs = chunk_gated_delta_rule(
            q_, k_, v_, g=decay_, beta=beta_, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        gradients = torch.autograd.grad(outputs[0], inputs, slope) if backward else ()
        return [each.detach() for each in (*outputs, *gradients)]

    return call


def steady_us(call: Callable[[], object]) -> float:
    """From a CUDA graph, so that the host's time does not count."""
    import torch

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / CALLS


def program(result: Path, backward: bool) -> None:
    """One arm. It knows nothing of tilefit."""
    import torch
    from triton.runtime import Autotuner

    call = make_call(backward)
    with mock.patch.object(Autotuner, "_bench", autospec=True, side_effect=Autotuner._bench) as timed:
        torch.cuda.synchronize()
        began = time.time()
        outputs = call()
        torch.cuda.synchronize()
        ended = time.time()
    facts = {"began": began, "ended": ended, "trials": timed.call_count, "us": steady_us(call)}
    torch.save((facts, [each.cpu() for each in outputs]), result)


def stored_trials(database: Path) -> int:
    from tilefit.db.store import Store

    return sum(len(search.trials) for search in Store(database).searches()) if database.exists() else 0


def run_arm(arm: str, folder: Path, backward: bool) -> tuple[dict[str, Any], list[Any]]:
    import torch

    tuner, database, result = arm.split()[0], folder / "tilefit.sqlite", folder / "result.pt"
    prefix = [sys.executable, "-m", "tilefit.cli", "run", "--tune", "--db", str(database), "--"]
    command = [sys.executable, __file__, "--program", str(result), *["--backward"] * backward]
    settings = os.environ | {"TRITON_CACHE_DIR": str(folder / tuner), "TILEFIT_AUTOTUNE": "0"}
    trials_before, started = stored_trials(database), time.time()
    subprocess.run(prefix + command if tuner == "tilefit" else command, env=settings, check=True)
    process_s = time.time() - started
    facts, outputs = torch.load(result)
    return {
        "first_call_s": facts["ended"] - facts["began"],
        "since_start_s": facts["ended"] - started,
        "process_s": process_s,
        "steady_us": facts["us"],
        "tritons_trials": facts["trials"],
        "tilefits_trials": stored_trials(database) - trials_before,
    }, outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backward", action="store_true", help="also compute the gradients")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("--program", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.program:
        return program(options.program, options.backward)
    rows: dict[str, dict[str, Any]] = {}
    wanted: list[Any] = []
    with tempfile.TemporaryDirectory() as folder:
        for arm in ARMS:
            row, outputs = run_arm(arm, Path(folder), options.backward)
            wanted = wanted or [each.double() for each in outputs]
            errors = [((got - want).norm() / want.norm()).item() for got, want in zip(outputs, wanted, strict=True)]
            row["error"], match = max(errors), all(error <= MOST_ERROR for error in errors)
            print(f"{arm:14}", *(f"{name}={value:.5g}" for name, value in row.items()), f"{match=}", flush=True)
            rows[arm] = row | {"match": match}
            if options.json:
                options.json.write_text(json.dumps(rows, indent=2))
    for name in ("first_call_s", "since_start_s", "process_s", "steady_us"):
        print(f"{name}, Triton's over tilefit's: {rows['triton'][name] / rows['tilefit'][name]:.3f}×")
    if not all(row["match"] for row in rows.values()):
        sys.exit("The results differ.")


if __name__ == "__main__":
    main()
