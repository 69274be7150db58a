"""Compiles the heuristic configs of every variant that claims an architecture, such as 90. Needs no GPU."""

import re
import sys

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.packed.schedule import STREAM_K
from tilefit.kernels.products.ring_plans import FOLDED_BYTES

arch = int(sys.argv[1])
for name, kernel in KERNELS.items():
    card = Device("card", arch, 132)
    problems = sorted((each for each in kernel.usual if kernel.min_arch(each) <= arch), key=kernel.cost)
    if name == "fused_experts" and arch == 89:  # fp16 tokens have fp32 results, and this card the least memory.
        problems.append(kernel.problem(4096, 768, 2048, 128, 8, "fp8", dtype="fp16"))
    if name == "fused_experts" and arch == 80:  # It has no fp8, and no other usual problem runs row by row.
        problems.insert(0, kernel.problem(1, 768, 2048, 128, 8, "none"))
    for variant in (each for each in kernel.variants if problems and each.runs_on(card)):
        guesses = [(each, guess) for each in problems if (guess := variant.heuristic(each, card)) is not None]
        guesses = guesses or [
            (each, c) for each in problems for c in kernel.space(each, card) if c["variant"] == variant.name
        ]
        # The largest problem has the largest tiles. The smallest is worth its compile where memory is tightest.
        chosen = [guesses[-1], guesses[0]] if arch == 89 or variant.architectures else [guesses[-1]]
        if STREAM_K in variant.knobs.get("join", ()):  # It has a consumer of its own.
            chosen.append((guesses[-1][0], guesses[-1][1] | {"join": STREAM_K, "programs_per_sm": 1}))
        for problem, knobs in chosen:
            config = {"variant": variant.name, **knobs}
            for binary in binaries_of(kernel, problem, config, card):
                compiled = binary.compile()
                shared = compiled.metadata.shared
                assert shared <= card.shared_memory, f"{config} takes {shared} bytes for {problem} on sm_{arch}"
                if variant.name == "folded":
                    assert shared <= FOLDED_BYTES, f"two programs of {config} do not fit an SM for {problem}"
                if arch == 90 and compiled.name.endswith(("_fp4", "_int4")):
                    detour = re.search(r"local_load .* -> tensor<\w+, #ttg.dot_op", compiled.asm["ttgir"])
                    assert not detour, f"{config} sends unpacked weights through shared memory for {problem}"
        print(name, variant.name, arch)
