"""Runs every variant on ragged shapes under compute-sanitizer, once that has caught a planted overrun."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.device import Device, identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Unsupported
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Config, Kernel, Problem
from tilefit.kernels.packed.schedule import STREAM_K

PLANTED = "planted"
FOUND_ERRORS = 9


@triton.jit
def overrun(x_ptr: tl.tensor) -> None:
    tl.store(x_ptr + tl.arange(0, 128), 1.0)


def one_config_each(kernel: Kernel, problem: Problem, card: Device) -> dict[str, Config]:
    """A variant that no search would try at this size is run all the same."""
    found = {config["variant"]: config for config in kernel.space(problem, card)}
    for variant in (each for each in kernel.variants if each.name not in found):
        every = dataclasses.replace(variant, shortlist=lambda problem, device: {}).combinations(problem, card)
        if config := next((each for each in every if kernel.validated(problem, each, card)), None):
            found[variant.name] = config
    return found


def runs_of(kernel: Kernel, card: Device) -> Iterator[tuple[Problem, Config]]:
    for problem in (each for each in kernel.examples if kernel.min_arch(each) <= card.arch):
        for config in one_config_each(kernel, problem, card).values():
            yield problem, config
            if STREAM_K in kernel.variant(config["variant"]).knobs.get("join", ()):
                # Programs share a tile only if there are more tiles than programs.
                taller = problem._replace(m=config["BLOCK_M"] * card.sm_count + 3)
                yield taller, config | {"join": STREAM_K, "programs_per_sm": 1}


def launch(name: str) -> None:
    device = torch.device("cuda", 0)
    if name == PLANTED:
        overrun[1,](torch.empty(100, device=device))
    else:
        kernel, card, launched = KERNELS[name], identify(device), set()
        for problem, config in runs_of(kernel, card):
            args = kernel.make_args(problem, Draw(device))
            try:
                Runner(kernel, problem, args, config)(args)
            except Unsupported:
                continue
            launched.add(config["variant"])
        missed = {variant.name for variant in kernel.variants if variant.runs_on(card)} - launched
        if launched and missed:
            sys.exit(f"no example runs {', '.join(missed)}")
        print(*sorted(launched))
    torch.cuda.synchronize()


def sanitized(name: str) -> subprocess.CompletedProcess[str]:
    # PyTorch's allocator would hide an overrun inside its own large blocks. Its kernels are not under test.
    command = ["compute-sanitizer", f"--error-exitcode={FOUND_ERRORS}", "--report-api-errors=no"]
    command += ["--kernel-name-exclude", "kns=at6native", sys.executable, __file__, name]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def main() -> None:
    names = [PLANTED, *KERNELS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = True
        for name, done in zip(names, pool.map(sanitized, names), strict=True):
            if name == PLANTED:
                if "Invalid __global__ write" not in done.stdout:
                    sys.exit(f"compute-sanitizer missed the planted overrun:\n{done.stdout}{done.stderr}")
                print("The planted overrun was caught.")
            elif done.returncode:
                clean = False
                print(f"{name} failed:\n{done.stdout[:2000]}{done.stderr[-2000:]}")
            else:
                print(name, *(line.strip("= ") for line in done.stdout.splitlines()[1:]), sep=": ")
    sys.exit(not clean)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        launch(sys.argv[1])
    else:
        main()
