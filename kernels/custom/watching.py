"""What a wrapper may do with its tensors while it is traced."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import TensorWrapper

from ..core.arguments import tensors_in
from ..core.plan import ALIGNMENT, byte_offset

_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
_ZEROS: dict[Any, Any] = {
    torch.zeros: torch.empty,
    torch.zeros_like: torch.empty_like,
    torch.Tensor.new_zeros: torch.Tensor.new_empty,
}
_WRITES = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


class _Address:
    """What `data_ptr` gives. Only its alignment is the same in every call, so `%` is all that it takes."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self.read_for_alignment = False

    def __mod__(self, divisor: int) -> int:
        self.read_for_alignment = ALIGNMENT % divisor == 0
        return self._offset % divisor


class Watching(TorchFunctionMode):
    """Notes allocations, and refuses any work on data: it would be done once here, and not in each call."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.inputs = {storage_of(each) for each in inputs if isinstance(each, torch.Tensor)}
        self.allocations: dict[int, torch.Tensor] = {}
        self.zeroed: list[int] = []
        self._addresses: list[_Address] = []
        self._allows_work = False

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        if not all(address.read_for_alignment for address in self._addresses):
            raise ValueError(
                f"a wrapper has no addresses to read, other than `data_ptr() % {ALIGNMENT}`, and can launch only the "
                "`kernel` that it is given"
            )

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if name == "data_ptr":
            self._addresses.append(_Address(byte_offset(args[0])))
            return self._addresses[-1]
        if self._allows_work:
            return func(*args, **kwargs)
        if name in _WRITES or "out" in kwargs or (name.endswith("_") and not name.endswith("__")):
            raise _computes(name)
        if func in _EMPTY or func in _ZEROS:
            tensor = _ZEROS.get(func, func)(*args, **{**kwargs, "device": "meta"})
            self.allocations[storage_of(tensor)] = tensor
            self.zeroed += [storage_of(tensor)] * (func in _ZEROS)
            return tensor
        result = func(*args, **kwargs)
        if not all(map(self._knows, tensors_in(result))):
            raise _computes(name)
        return result

    @contextlib.contextmanager
    def allowing_work(self) -> Iterator[None]:
        """For a hook, which each call runs again on its real tensors."""
        self._allows_work = True
        try:
            yield
        finally:
            self._allows_work = False

    def check_known(self, arguments: dict[str, Any]) -> None:
        if not all(map(self._knows, tensors_in(arguments))):
            raise ValueError("the kernel was given a tensor from outside the wrapper; pass it as an argument")
        for name, value in arguments.items():
            if hasattr(value, "data_ptr") and not isinstance(value, torch.Tensor | TensorWrapper):
                raise TypeError(f"{name} must be a tensor or from `triton.reinterpret`, got {type(value).__name__}")

    def _knows(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self.inputs or storage_of(tensor) in self.allocations


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _computes(name: str) -> ValueError:
    return ValueError(
        f"a wrapper may take views, allocate with torch.empty or torch.zeros, and launch, but its `{name}` computes or "
        "copies; do that in the kernel, or before calling the operator"
    )
