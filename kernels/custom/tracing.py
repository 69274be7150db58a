"""Turns an ordinary Triton wrapper into a plan, by running it on tensors without data and noting what it asks for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode

from tilefit.db.records import Fields

from ..core.plan import Plan
from .knobs import Tunable

_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
_ZEROS: dict[Any, Any] = {
    torch.zeros: torch.empty,
    torch.zeros_like: torch.empty_like,
    torch.Tensor.new_zeros: torch.Tensor.new_empty,
}
_WRITES = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_SCALARS = int | float | str | tl.dtype | tl.constexpr | None
_ZERO_BLOCK = 4096


@triton.jit(do_not_specialize=["size"])
def _zero(bytes_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offs = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # Only a store without a mask is vectorized.
        tl.store(bytes_ptr + offs, 0)
    else:
        tl.store(bytes_ptr + offs, 0, mask=offs < size)


class _Call(NamedTuple):
    grid: Sequence[int]
    arguments: dict[str, Any]


class Launcher:
    """What a wrapper gets as `kernel`. `kernel[grid](...)` notes a launch, with the knobs filled in."""

    def __init__(self, tunable: Tunable, config: Fields, sm_count: int) -> None:
        self.config = config
        self.sm_count = sm_count
        self.calls: list[_Call] = []
        self._tunable = tunable

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **keywords: Any) -> None:
            function = self._tunable.function
            named = dict(zip(function.arg_names, args, strict=False))
            if len(args) > len(named):
                raise TypeError(f"{function.fn.__name__} takes {len(named)} arguments, but was given {len(args)}")
            if fixed := [name for name in self.config if name in named or name in keywords]:
                raise TypeError(f"{fixed[0]} is a knob, so the wrapper must not pass it to the kernel")
            arguments = dict(
                **named, **keywords, **{name: value for name, value in self.config.items() if value is not None}
            )
            for name, derive in self._tunable.derived.items():
                arguments[name] = derive(arguments)
            if missing := [name for name in self._tunable.required if name not in arguments]:
                raise TypeError(f"{function.fn.__name__} was launched without {', '.join(missing)}")
            self.calls.append(_Call(grid(arguments) if callable(grid) else grid, arguments))

        return launch


class _Watching(TorchFunctionMode):
    """Notes allocations, and refuses any work on data: it would be done once here, and not in each call."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.inputs = {_storage(each) for each in inputs if isinstance(each, torch.Tensor)}
        self.allocations: dict[int, torch.Tensor] = {}
        self.zeroed: list[int] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if name == "data_ptr":
            raise ValueError("a wrapper has no addresses to read, and can launch only the `kernel` that it is given")
        if name in _WRITES or "out" in kwargs or (name.endswith("_") and not name.endswith("__")):
            raise _computes(name)
        if func in _EMPTY or func in _ZEROS:
            tensor = _ZEROS.get(func, func)(*args, **{**kwargs, "device": "meta"})
            self.allocations[_storage(tensor)] = tensor
            self.zeroed += [_storage(tensor)] * (func in _ZEROS)
            return tensor
        result = func(*args, **kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and _storage(each) not in {*self.inputs, *self.allocations}:
                raise _computes(name)
        return result


class Trace:
    """One run of a wrapper on meta tensors."""

    def __init__(self, wrapper: Callable[..., Any], launcher: Launcher, inputs: Sequence[Any]) -> None:
        self._launcher = launcher
        self._seen = _Watching(inputs)
        # The caller may have switched such modes off.
        with torch._C._EnableTorchFunction(), self._seen:
            self.result = wrapper(launcher, *inputs)
        self.outputs = as_outputs(self.result, "the wrapper")
        unreturned = dict(self._seen.allocations)
        for output in self.outputs:
            if _storage(output) in self._seen.inputs:
                raise ValueError("the wrapper must not return an argument; list one that it writes in `mutates`")
            allocation = unreturned.pop(_storage(output), None)
            if allocation is None or output.nbytes != allocation.untyped_storage().nbytes():
                raise ValueError("each tensor that the wrapper returns must be the whole of one that it allocated")
        self._workspace = unreturned

    def declare(self, plan: Plan, function: Any, outputs: Sequence[torch.Tensor]) -> None:
        """Adds the launches to a plan, moved onto `outputs` and the plan's workspace."""
        if list(map(_layout, self.outputs)) != list(map(_layout, outputs)):
            raise ValueError("the shapes, strides and dtypes that the wrapper returns must not depend on the config")
        homes = {_storage(traced): output for traced, output in zip(self.outputs, outputs, strict=True)}
        for storage, tensor in self._workspace.items():
            homes[storage] = plan.empty((tensor.untyped_storage().nbytes(),), torch.uint8)

        def moved(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                if not (isinstance(value, _SCALARS) or callable(value)):
                    raise TypeError(f"a kernel's arguments must be tensors or scalars, got {type(value).__name__}")
                return value
            if _storage(value) in self._seen.inputs:
                return value
            if _storage(value) not in homes:
                raise ValueError("the kernel was given a tensor from outside the wrapper; pass it as an argument")
            return _view(homes[_storage(value)], value.dtype, value.storage_offset(), value.shape, value.stride())

        for storage in self._seen.zeroed:
            size = self._seen.allocations[storage].untyped_storage().nbytes()
            everything = _view(homes[storage], torch.uint8, 0, (size,), (1,))
            plan.launch(_zero, (triton.cdiv(size, _ZERO_BLOCK),), everything, size, _ZERO_BLOCK)
        for grid, arguments in self._launcher.calls:
            default = {"enable_fp_fusion": triton.knobs.language.default_fp_fusion}  # As it would be without us.
            plan.launch(function, grid, **default | {name: moved(value) for name, value in arguments.items()})


def as_outputs(result: Any, source: str) -> tuple[torch.Tensor, ...]:
    outputs = () if result is None else tuple(result) if isinstance(result, tuple | list) else (result,)
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise TypeError(f"{source} must return a tensor, a tuple of tensors or None, got {type(result).__name__}")
    return outputs


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, tensor.numel() and strides


def _view(home: torch.Tensor, dtype: torch.dtype, offset: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return torch.empty(0, dtype=dtype, device="meta").set_(home.untyped_storage(), offset, shape, strides)


def _computes(name: str) -> ValueError:
    return ValueError(
        f"a wrapper may take views, allocate with torch.empty or torch.zeros, and launch, but its `{name}` computes or "
        "copies; do that in the kernel, or before calling the operator"
    )
