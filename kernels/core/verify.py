"""Comparing a launch with its kernel's reference: the correctness gate of the tuner, the benchmark and the tests."""

import torch

from .spec import Args, Kernel, Problem
from .tolerance import bits


def poison(tensor: torch.Tensor) -> None:
    """Sets all bits, which is NaN in every float type."""
    raw = bits(tensor)
    raw.fill_(255 if raw.dtype == torch.uint8 else -1)


class Expectation:
    """What `args` must hold after a launch. Call `reset`, launch, then `fault`."""

    def __init__(self, kernel: Kernel, problem: Problem, args: Args) -> None:
        self._args = args
        self._tolerances = kernel.outputs(problem)
        self._initial = {name: self._bits(name).clone() for name in kernel.in_place if name in self._tolerances}
        self.reset()
        kernel.reference(problem, args)
        self._wanted = {name: getattr(args, name).clone() for name in self._tolerances}
        self.reset()

    def reset(self) -> None:
        """Restores in-place inputs, and poisons the other outputs."""
        for name in self._tolerances:
            if name in self._initial:
                self._bits(name).copy_(self._initial[name])
            else:
                poison(getattr(self._args, name))

    def fault(self) -> str | None:
        for name, tolerance in self._tolerances.items():
            if fault := tolerance(getattr(self._args, name), self._wanted[name]):
                return f"{name}: {fault}"
        return None

    def _bits(self, name: str) -> torch.Tensor:
        return bits(getattr(self._args, name))
