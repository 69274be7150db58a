"""Turns an ordinary Triton wrapper into a plan, by running it on tensors without data and noting what it asks for."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..core.arguments import map_tensors, tensors_in
from ..core.plan import Hook, Launch, Plan
from .launches import Launcher
from .watching import Watching, storage_of

_ZERO_BLOCK = 4096


@triton.jit(do_not_specialize=["size"])
def _zero(bytes_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offs = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # Only a store without a mask is vectorized.
        tl.store(bytes_ptr + offs, 0)
    else:
        tl.store(bytes_ptr + offs, 0, mask=offs < size)


class Trace:
    """One run of a wrapper on meta tensors."""

    def __init__(self, wrapper: Callable[..., Any], launcher: Launcher, inputs: Sequence[Any], seen: Watching) -> None:
        self._launcher = launcher
        self._seen = seen
        # The caller may have switched such modes off.
        with torch._C._EnableTorchFunction(), self._seen:
            self.result = wrapper(launcher, *inputs)
        self.outputs = as_outputs(self.result, "the wrapper")
        unreturned = dict(self._seen.allocations)
        for output in self.outputs:
            if storage_of(output) in self._seen.inputs:
                raise ValueError("the wrapper must not return an argument; list one that it writes in `mutates`")
            allocation = unreturned.pop(storage_of(output), None)
            if allocation is None or output.nbytes != allocation.untyped_storage().nbytes():
                raise ValueError("each tensor that the wrapper returns must be the whole of one that it allocated")
        self._workspace = unreturned

    def passed_as(self, names: Collection[str]) -> list[torch.Tensor]:
        """The tensors that the wrapper gave these parameters of the kernel."""
        return tensors_in([passed.get(name) for passed in self._launcher.passed for name in names])

    def declare(
        self, plan: Plan, steps: Sequence[Launch | Hook], outputs: Sequence[torch.Tensor], reset: Collection[str]
    ) -> None:
        """Adds the steps to a plan, moved onto `outputs` and the plan's workspace.

        An allocation that the kernel gets for a parameter in `reset` starts as zeros, however it was made.
        """
        if list(map(_layout, self.outputs)) != list(map(_layout, outputs)):
            raise ValueError("the shapes, strides and dtypes that the wrapper returns must not depend on the config")
        homes = {storage_of(traced): output for traced, output in zip(self.outputs, outputs, strict=True)}
        for storage, tensor in self._workspace.items():
            homes[storage] = plan.empty((tensor.untyped_storage().nbytes(),), torch.uint8)

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if storage_of(tensor) in self._seen.inputs:
                return tensor
            home = homes[storage_of(tensor)]
            return _view(home, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

        zeroed = {*self._seen.zeroed, *map(storage_of, self.passed_as(reset))}
        for storage, tensor in self._seen.allocations.items():
            if storage in zeroed:
                size = tensor.untyped_storage().nbytes()
                everything = _view(homes[storage], torch.uint8, 0, (size,), (1,))
                plan.launch(_zero, (triton.cdiv(size, _ZERO_BLOCK),), everything, size, _ZERO_BLOCK)
        plan.steps += [step._replace(arguments=map_tensors(moved, step.arguments)) for step in steps]


def as_outputs(result: Any, source: str) -> tuple[torch.Tensor, ...]:
    """The tensors of a result, which may have None in place of an optional one."""
    parts = result if isinstance(result, tuple | list) else [result]
    outputs = tuple(each for each in parts if each is not None)
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise TypeError(f"{source} must return a tensor, a tuple of tensors or None, got {type(result).__name__}")
    return outputs


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, tensor.numel() and strides


def _view(home: torch.Tensor, dtype: torch.dtype, offset: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return torch.empty(0, dtype=dtype, device="meta").set_(home.untyped_storage(), offset, shape, strides)
