"""Turns a program's call into launches that a worker can repeat on copies of its tensors."""

import contextlib
import ctypes
import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch
import triton
from triton.runtime import Autotuner, KernelInterface
from triton.runtime.jit import TensorWrapper

from tilefit.kernels.core.arguments import map_tensors, tensors_in
from tilefit.kernels.core.device import INTERPRETING, default_torch_device
from tilefit.kernels.core.plan import Launch, stand_in
from tilefit.kernels.custom.launches import bound_launch, has_descriptor

from ..candidates.captured import CapturedKernel, Hooks, Recording, bytes_of
from ..measure.agreement import View, relative_error
from ..workers.pickling import KernelPickler
from .key import kernel_name, layers

# The worker holds the tensors as they were, the agreed outputs, two sets to launch on and a comparison's temporaries.
_COPIES, _CONTEXT_BYTES = 6, 1 << 30
_MFD_CLOEXEC = 1


@contextlib.contextmanager
def captured(
    autotuner: Autotuner, configs: Mapping[str, triton.Config], named: Mapping[str, Any]
) -> Iterator[tuple[CapturedKernel, Callable[[], None]]]:
    """Also gives the function that copies the tensors to a file in memory, which cannot outlive the program."""
    recorder = _Recorder()
    for name, value in named.items():
        if hasattr(value, "data_ptr") and not isinstance(value, torch.Tensor | TensorWrapper):
            raise TypeError(f"{name} is a {type(value).__name__}, whose memory cannot be copied")
        for tensor in tensors_in(value):
            recorder.view_of(tensor, name)
    hooks = functools.cache(lambda hook: recorder.pickled(_hooks(autotuner, hook)))
    launches = {
        name: (recorder.pickled(_launch(autotuner, config, named)), hooks(config.pre_hook))
        for name, config in configs.items()
    }
    sizes = [storage.nbytes() for storage in recorder.storages]
    _require_room(sum(sizes))
    with open(_file_in_memory(), "wb") as file:
        file.truncate(sum(sizes) + 1)  # An empty file cannot be mapped.
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        error = relative_error(recorder.views, layers(autotuner)[1])
        recording = Recording(path, sizes, recorder.views, recorder.functions, launches, error)
        yield CapturedKernel.of(kernel_name(autotuner), recording), functools.partial(_copy, recorder.storages, path)


def _file_in_memory() -> int:
    """Pythons that were built for an old glibc, as conda-forge's are, have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tilefit-arguments", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _copy(storages: Sequence[torch.UntypedStorage], path: str) -> None:
    parts = bytes_of(path, [storage.nbytes() for storage in storages], shared=True)
    for part, storage in zip(parts, storages, strict=True):
        part.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


class _Recorder:
    """Pickles values with references in place of their tensors and jitted functions."""

    def __init__(self) -> None:
        self.storages: list[torch.UntypedStorage] = []
        self.views: dict[View, str] = {}
        self.functions: list[Any] = []

    def view_of(self, tensor: torch.Tensor, name: str) -> View:
        if not INTERPRETING and tensor.device != default_torch_device():
            raise ValueError(f"{name} is on {tensor.device}, not on {default_torch_device()}")
        position = _position(self.storages, tensor.untyped_storage())
        view = View(position, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        self.views.setdefault(view, name)
        return view

    def pickled(self, value: Any) -> bytes:
        file = io.BytesIO()
        try:
            _Pickler(file, self).dump(value)
        except (TypeError, AttributeError) as error:
            raise TypeError(f"its hooks or arguments cannot be sent to a worker ({error})") from None
        return file.getvalue()


class _Pickler(KernelPickler):
    def __init__(self, file: io.BytesIO, recorder: _Recorder) -> None:
        super().__init__(file)
        self._recorder = recorder

    def persistent_id(self, value: Any) -> View | int | None:
        if isinstance(value, torch.Tensor):
            return self._recorder.view_of(value, "a tensor that a hook or a heuristic uses")
        return _position(self._recorder.functions, value) if isinstance(value, KernelInterface) else None


def _position(known: list[Any], value: Any) -> int:
    if not any(each is value for each in known):
        known.append(value)
    return next(position for position, each in enumerate(known) if each is value)


def _launch(autotuner: Autotuner, config: triton.Config, named: Mapping[str, Any]) -> tuple[Launch, dict[str, Any]]:
    """And what hooks get. Heuristics and the grid are computed here, since they may use anything in the program."""
    given = dict(**named, **config.all_kwargs())
    if config.pre_hook is not None and has_descriptor(list(given.values())):
        given = _with_block_shapes(config.pre_hook, given)
    heuristics, function = layers(autotuner)
    arguments = dict(given)
    for name, derive in (each for layer in heuristics for each in layer.values.items()):
        arguments[name] = derive(dict(arguments))
    grid = arguments.pop("grid")
    del arguments["warmup"], given["grid"]
    return bound_launch(function, grid, arguments), given


def _with_block_shapes(hook: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The binary depends on the block shapes that a hook gives descriptors. It runs on tensors without data."""
    originals = {}

    def without_data(tensor: torch.Tensor) -> torch.Tensor:
        originals[id(empty := stand_in(tensor))] = tensor
        return empty

    hook(changed := map_tensors(without_data, arguments))
    return map_tensors(lambda tensor: originals[id(tensor)], changed)


def _hooks(autotuner: Autotuner, config_hook: Any) -> Hooks:
    """Triton's default hooks refer to the autotuner, and so to its module, which a worker should not import."""
    return Hooks(
        config_hook,
        autotuner.pre_hook if autotuner.user_defined_pre_hook else None,
        autotuner.post_hook if autotuner.user_defined_post_hook else None,
        autotuner.reset_to_zero,
        autotuner.restore_value,
    )


def _require_room(size: int) -> None:
    needed = size * _COPIES + _CONTEXT_BYTES
    free = torch.cuda.mem_get_info()[0] if default_torch_device().type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(f"copies of its tensors need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")
