"""Seeded random tensors for input makers."""

from collections.abc import Callable, Sequence

import torch


class Draw:
    """Makes tensors on one device. On `meta` it computes nothing, which gives a problem's layout for free."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def computed(self, shape: Sequence[int], dtype: torch.dtype, values: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A contiguous tensor of `values()`, which is called only on a real device."""
        tensor = self.empty(shape, dtype)
        return tensor if self.generator is None else tensor.copy_(values())

    def normal(self, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        """int8 values fill their range instead."""
        if dtype == torch.int8:
            return self.integers(shape, dtype, -128, 128)
        drawn = dtype if dtype.itemsize > 1 else torch.bfloat16
        return self.computed(shape, dtype, lambda: self.empty(shape, drawn).normal_(0, std, generator=self.generator))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
        return self.computed(
            shape, dtype, lambda: self.empty(shape, torch.float32).uniform_(low, high, generator=self.generator)
        )

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int) -> torch.Tensor:
        """From `low` up to, but not including, `high`."""
        tensor = self.empty(shape, dtype)
        return tensor if self.generator is None else tensor.random_(low, high, generator=self.generator)

    def permutation(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        return self.computed(
            (length,), dtype, lambda: torch.randperm(length, generator=self.generator, device=self.device)
        )
