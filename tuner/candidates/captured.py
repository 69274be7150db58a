"""A launch that was captured from a running program, with one config of its `triton.autotune`."""

import collections
import contextlib
import io
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from tilefit.db.records import Cost
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Launch
from tilefit.kernels.core.spec import Args, Kernel, Problem

from ..measure.agreement import AgreedOutputs, Agreement, View
from ..measure.inputs import Inputs
from .base import Candidate, Loaded


class Hooks(NamedTuple):
    """What Triton's autotuner does around each launch that it times. A user's hook replaces the default one."""

    config: Callable[..., object] | None
    before: Callable[..., object] | None
    after: Callable[..., object] | None
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]


class Recording(NamedTuple):
    path: str
    """A file with the bytes of the call's storages, one after another."""
    sizes: Sequence[int]
    views: Mapping[View, str]
    """The tensors in those storages, with their names."""
    functions: Sequence[Any]
    launches: Mapping[str, tuple[bytes, bytes]]
    """By config, pickled: its `Launch` with the hooks' arguments, and its `Hooks`, which compiling does not load."""
    relative_error: float

    def storages(self, draw: Draw) -> Args:
        fields = [f"storage{number}" for number in range(len(self.sizes))]
        tensors = [draw.empty((size,), torch.uint8) for size in self.sizes]
        if draw.device.type != "meta":
            for tensor, stored in zip(tensors, bytes_of(self.path, self.sizes, shared=False), strict=True):
                tensor.copy_(stored)
        return collections.namedtuple("Storages", fields)(*tensors)  # type: ignore[call-arg]

    def unpickled(self, pickled: bytes, storages: Args) -> Any:
        return _Unpickler(pickled, storages, self.functions).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, storages: Args, functions: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._storages = storages
        self._functions = functions

    def persistent_load(self, reference: View | int) -> Any:
        return reference.of(self._storages) if isinstance(reference, View) else self._functions[reference]


def bytes_of(path: str, sizes: Sequence[int], *, shared: bool) -> Sequence[torch.Tensor]:
    whole = torch.from_file(path, shared=shared, size=sum(sizes) + 1, dtype=torch.uint8, device="cpu")
    return whole.split([*sizes, 1])[:-1]


class _TheCall(NamedTuple):
    """The only problem of a captured kernel."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CapturedKernel(Kernel):
    """Its arguments are the call's storages. Any of them may be written, and its candidates check that themselves."""

    recording: Recording

    @classmethod
    def of(cls, name: str, recording: Recording) -> Self:
        return cls(
            name=name,
            summary="",
            operators={},
            problem=_TheCall,
            batch=None,
            sizes=(),
            variants=(),
            make_args=lambda problem, draw: recording.storages(draw),
            reference=lambda problem, args: None,
            outputs=lambda problem: {},
            in_place=("all",),
            cost=lambda problem: Cost(sum(recording.sizes)),
            recording=recording,
        )


class _BoundLaunch:
    """On one copy of the storages, through Triton's own launcher."""

    def __init__(self, recording: Recording, config: str, storages: Args) -> None:
        launch, hooks = recording.launches[config]
        self._launch: Launch
        self._launch, self._named = recording.unpickled(launch, storages)
        self._hooks: Hooks = recording.unpickled(hooks, storages)

    def __call__(self) -> None:
        with self.launched():
            pass

    def load(self) -> Self:
        self._run(warmup=True)
        return self

    @contextlib.contextmanager
    def launched(self) -> Iterator[None]:
        """The block sees the outputs, before a hook puts anything back."""
        hooks, named, saved = self._hooks, self._named, []
        if hooks.config:
            hooks.config(named)
        if hooks.before:
            hooks.before(named)
        else:
            for tensor in self._tensors(hooks.reset_to_zero):
                tensor.zero_()
            saved = [(tensor, tensor.clone()) for tensor in self._tensors(hooks.restore_value)]
        failure = None
        try:
            self._run(warmup=False)
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            if hooks.after:
                hooks.after(named, exception=failure)
            else:
                for tensor, copy in saved:
                    tensor.copy_(copy)

    def _tensors(self, names: Sequence[str]) -> list[torch.Tensor]:
        return [self._named[name] for name in names if self._named.get(name) is not None]

    def _run(self, *, warmup: bool) -> None:
        function, grid, arguments, options, *_ = self._launch
        function.run(grid=grid, warmup=warmup, **arguments, **options)


_agreed: weakref.WeakKeyDictionary[Inputs, tuple[str, AgreedOutputs]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class CapturedLaunch(Candidate):
    config: str
    reference: str
    """The config whose outputs it must agree with."""

    def binaries(self, kernel: Kernel, problem: Problem, layout: Args, device: Device) -> list[Binary]:
        assert isinstance(kernel, CapturedKernel)
        launch, _ = kernel.recording.unpickled(kernel.recording.launches[self.config][0], layout)
        return [Binary.of(launch, device.arch)]

    def load(self, inputs: Inputs) -> Loaded:
        assert isinstance(inputs.kernel, CapturedKernel)
        recording, storages = inputs.kernel.recording, inputs.copies[0]
        if inputs not in _agreed or _agreed[inputs][0] != self.reference:
            _agreed.pop(inputs, None)
            initial = recording.storages(Draw(storages[0].device))
            reference = _BoundLaunch(recording, self.reference, storages).load()
            outputs = AgreedOutputs(storages, initial, reference.launched, recording.views, recording.relative_error)
            _agreed[inputs] = self.reference, outputs
        calls = [_BoundLaunch(recording, self.config, copy) for copy in inputs.copies]
        return Loaded(calls, Agreement(_agreed[inputs][1], calls[0].load().launched))
