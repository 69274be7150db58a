"""Holding a kernel's configs to its reference."""

import torch

from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Unsupported
from tilefit.kernels.core.program import Runner, plan_config
from tilefit.kernels.core.tolerance import bits
from tilefit.kernels.core.verify import Expectation


def readable(kernel, problem, configs, card):
    """The configs whose variants can read this problem's layout. Only a variant for some architectures may not."""
    args = kernel.make_args(problem, Draw("meta"))
    for config in configs:
        try:
            plan_config(kernel, problem, args, config, card)
        except Unsupported:
            if kernel.variant(config["variant"]).architectures is None:
                raise
        else:
            yield config


def assert_right(kernel, problem, configs, device):
    """Every config must launch, and match the reference."""
    args = kernel.make_args(problem, Draw(device))
    expectation = Expectation(kernel, problem, args)
    launched = 0
    for config in configs:
        runner = Runner(kernel, problem, args, config)
        outputs = []
        for _ in range(2 if device.type == "cuda" else 1):
            expectation.reset()
            runner(args)
            assert expectation.fault() is None, (problem, config)
            outputs.append([bits(getattr(args, name)).clone() for name in kernel.outputs(problem)])
        assert all(map(torch.equal, outputs[0], outputs[-1])), f"{config} gave other bits the second time"
        launched += 1
    assert launched
