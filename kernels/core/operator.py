"""The path from a public function to its launches.

An operator is a `bind` function, which checks its arguments, asks for its outputs and names the kernels to run. It is
traced once for each layout of the arguments; later calls with that layout only allocate and launch.
"""

import contextvars
import inspect
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy
import torch

from tilefit.db.forking import delaying_forks
from tilefit.db.lookup import Catalog
from tilefit.db.records import words

from .aliasing import Aliasing
from .arguments import map_tensors
from .binaries import Binary, load
from .choice import Choice, Chooser, current_chooser, overrides, replace_chooser
from .device import INTERPRETING, identify
from .layouts import Key, Launched, Layouts, Prepared, described, rebuilt
from .plan import ALIGNMENT, Plan, Unsupported, stand_in
from .program import Program
from .spec import Args, Config, Kernel, Problem

_MAX_REPLANNED = 256
_LIBRARY = torch.library.Library("tilefit", "FRAGMENT")
_active_modes = torch._C._len_torch_dispatch_stack
_log = logging.getLogger("tilefit")
_unreadable: set[tuple[str, str, str]] = set()


class Binding(Protocol):
    """What `bind` works through. It may take views of tensors, but never computes, copies or reads their values."""

    op: str
    """The operator that its launches are recorded under."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An output or an intermediate. `bind` returns None, one such tensor or a tuple of them, not views."""

    def run(self, kernel: Kernel, problem: Problem, args: Args) -> None: ...


observers: list[Callable[[Sequence[Launched]], None]] = []
"""Each is told of every call, on the caller's thread, so it must be quick."""


class _Direct:
    """Binds real CPU tensors by running references, and fake ones by running nothing."""

    def __init__(self, op: str, device: torch.device, computes: bool) -> None:
        self.op = op
        self.device = device
        self.computes = computes
        self.launched: list[Launched] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def run(self, kernel: Kernel, problem: Problem, args: Args) -> None:
        if self.computes:
            with torch.no_grad():
                kernel.reference(problem, args)
            self.launched.append(Launched(kernel, problem, "reference", self.device, self.op))


class _Tracing:
    """Binds stand-ins, planning each kernel with the first config in the lookup order that works."""

    def __init__(self, op: str, device: torch.device, chooser: Chooser) -> None:
        self.op = op
        self.device = device
        self.chooser = chooser
        self.plan = Plan(identify(device))
        self.launched: list[Launched] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.plan.empty(shape, dtype)

    def run(self, kernel: Kernel, problem: Problem, args: Args) -> None:
        failure: Exception | None = None
        tried: Config = {}
        device = self.plan.device
        for choice in self.chooser.choices(kernel.for_call(problem, args, device), problem, device):
            if isinstance(failure, Unsupported):
                self._note_unreadable(kernel, problem, tried, failure)
            elif failure is not None:
                reason = str(failure).strip().rpartition("\n")[2]
                warnings.warn(f"tilefit: passing over {kernel.name} {words(tried)}: {reason}", stacklevel=2)
            mark, tried = self.plan.mark(), choice.config
            try:
                return self._add(kernel, problem, args, choice)
            except Exception as error:
                failure = error
                self.plan.rewind(mark)
        if failure is None or isinstance(failure, Unsupported):
            raise ValueError(f"{kernel.name} cannot run {words(tried)} on these arguments: {failure}")
        raise failure

    def _note_unreadable(self, kernel: Kernel, problem: Problem, config: Config, reason: Unsupported) -> None:
        """Logged, since a process may make warnings raise, and the call is valid."""
        if (subject := (self.op, kernel.name, config["variant"])) not in _unreadable:
            _unreadable.add(subject)
            call = f"{self.op} {words(problem._asdict())}"
            _log.warning("tilefit: %s may run slower, without variant=%s: %s", call, config["variant"], reason)

    def _add(self, kernel: Kernel, problem: Problem, args: Args, choice: Choice) -> None:
        first = len(self.plan.launches)
        kernel.variant(choice.config["variant"]).plan(self.plan, problem, args, choice.config)
        if not self.plan.device.interprets:
            for launch in self.plan.launches[first:]:
                load(Binary.of(launch, self.plan.device.arch), self.device.index)
        self.launched.append(Launched(kernel, problem, choice.source, self.device, self.op))


class Operator:
    """A callable of positional arguments, registered as `torch.ops.tilefit.<name>` under `schema`.

    An input that overlaps an output is copied first; `in_place` makes exceptions, as `Aliasing` describes.
    """

    def __init__(self, name: str, schema: str, bind: Callable[..., Any], in_place: Sequence[str] | None = ()) -> None:
        self.name = name
        self._bind = bind
        self._parameters = list(inspect.signature(bind).parameters)[1:]
        self._use(Layouts())
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        # Compiled models call through the dispatcher, whose lists cannot key a layout.
        implementation = self._with_tuples if "[" in schema else self._dispatched
        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"tilefit::{name}", self._fake, lib=_LIBRARY)
        self.op = getattr(torch.ops.tilefit, name).default
        # For generated code, which can name nothing but `torch`.
        self.op.undispatched, self.op.with_known_layout = implementation, self._with_known_layout
        self._aliasing = Aliasing(self.op._schema, in_place)
        _operators.append(self)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _active_modes():
            return self.op(*args)
        return self._run(args)

    def _dispatched(self, *args: Any) -> Any:
        return self._run(args)

    def _with_tuples(self, *args: Any) -> Any:
        return self._run(tuple(tuple(each) if isinstance(each, list) else each for each in args))

    def _fake(self, *args: Any) -> Any:
        return self._bind(_Direct(self.name, self._device(args), computes=False), *args)

    def _with_known_layout(self, layout: str, *args: Any) -> Any:
        """The caller vouches that `layout` and the first argument's shape settle all but the tensors' addresses."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        addresses = [tensor.data_ptr() for tensor in tensors]
        key = overrides.get(), layout, args[0].shape, *[address % ALIGNMENT for address in addresses]
        return self._run_keyed(key, args, tensors, addresses)

    def _run(self, args: tuple[Any, ...]) -> Any:
        layout: list[Any] = [overrides.get()]
        tensors = []
        addresses = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                address = arg.data_ptr()
                tensors.append(arg)
                addresses.append(address)
                layout += arg.shape, arg.stride(), arg.dtype, arg.device, address % ALIGNMENT, arg.is_neg()
            else:
                layout += arg, type(arg)
        return self._run_keyed(tuple(layout), args, tensors, addresses)

    def _run_keyed(self, key: Key, args: tuple[Any, ...], tensors: list[torch.Tensor], addresses: list[int]) -> Any:
        try:
            prepared = self._prepared.get(key)
        except TypeError:  # An unhashable argument, which `bind` will name.
            prepared = None
        if prepared is None:
            args = tuple(arg.item() if isinstance(arg, numpy.generic) else arg for arg in args)
            device = self._device(args)
            self._aliasing.check_outputs(args)
            if any(tensor.is_neg() for tensor in tensors):  # Such a view only notes its sign, which no kernel sees.
                return self._run(tuple(arg.resolve_neg() if isinstance(arg, torch.Tensor) else arg for arg in args))
            if device.type == "meta" or (device.type == "cpu" and not INTERPRETING):
                return self._run_directly(args, device)
            prepared = self._remember(key, args, device)
        program, returned, launched, pairs, _, _ = prepared
        for output, other, touching, in_place in pairs:
            distance = addresses[other] - addresses[output]
            if distance in touching and (distance or not in_place):
                if (separated := self._aliasing.separated(args)) is not args:
                    return self._run(separated)
        program.run(tensors, addresses)
        for observer in observers:
            observer(launched)
        if type(returned) is int:
            return tensors[returned]
        return returned and tuple(None if at is None else tensors[at] for at in returned)  # type: ignore[union-attr]

    def _run_directly(self, args: tuple[Any, ...], device: torch.device) -> Any:
        binding = _Direct(self.name, device, computes=device.type == "cpu")
        result = self._bind(binding, *(self._aliasing.separated(args) if binding.computes else args))
        for observer in observers:
            observer(binding.launched)
        return result

    def _use(self, layouts: Layouts) -> None:
        self._layouts, self._prepared = layouts, layouts.prepared

    def _remember(self, key: Key, args: tuple[Any, ...], device: torch.device) -> Prepared:
        layouts = self._layouts  # A reload meanwhile replaces it, and so drops what the old database chose.
        prepared = self._prepare(args, device, current_chooser())
        layouts.add(key, prepared)
        return prepared

    def _replanned(self, chooser: Chooser) -> Layouts:
        layouts = Layouts()
        for key, old in self._layouts.by_priority()[:_MAX_REPLANNED]:
            layouts.add(key, self._prepare(tuple(map(rebuilt, old.arguments)), old.device, chooser))
        return layouts

    @delaying_forks()
    def _prepare(self, args: tuple[Any, ...], device: torch.device, chooser: Chooser) -> Prepared:
        stand_ins = [stand_in(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        tracing = _Tracing(self.name, device, chooser)
        result = self._bind(tracing, *stand_ins)
        inputs = [arg for arg in stand_ins if isinstance(arg, torch.Tensor)]
        positions = {id(tensor): position for position, tensor in enumerate([*inputs, *tracing.plan.allocations])}
        returned = map_tensors(lambda tensor: positions[id(tensor)], result)
        program, pairs = Program(tracing.plan, inputs, device), tuple(map(tuple, self._aliasing.pairs(stand_ins)))
        return Prepared(program, returned, tuple(tracing.launched), pairs, tuple(map(described, stand_ins)), device)

    def _device(self, args: Sequence[Any]) -> torch.device:
        named = zip(self._parameters, args, strict=False)
        devices = [(name, arg.device) for name, arg in named if isinstance(arg, torch.Tensor)]
        if not devices:
            return torch.device("meta")  # `bind` then names the argument that should have been a tensor.
        first, expected = devices[0]
        for name, device in devices:
            if device != expected:
                raise ValueError(f"{name} must be on {expected}, like {first}, but is on {device}")
        return expected


_operators: list[Operator] = []


def bind_within(binding: Binding, name: str, *args: Any) -> Any:
    """Makes a call of another operator part of this one, so that both cost the host a single call."""
    outer, binding.op = binding.op, name
    try:
        return next(each for each in _operators if each.name == name)._bind(binding, *args)
    finally:
        binding.op = outer


def reload() -> None:
    """Reads the database again, and compiles the new winners for the calls made so far before it switches to them.

    Captured CUDA graphs keep their configs until they are recaptured.
    """
    switch_to(Chooser(Catalog()))


def forget() -> None:
    """Drops every choice, as in a new process."""
    replace_chooser(None)
    for operator in _operators:
        operator._use(Layouts())


def switch_to(chooser: Chooser) -> None:
    """Compiles what `chooser` picks for the layouts in use, then switches, so that calls do not wait for the compiler.

    Planning thousands would hold the GIL for seconds, so of that many most are left to their next call.
    """
    without_overrides = contextvars.Context()
    ready = [without_overrides.run(operator._replanned, chooser) for operator in _operators]
    replace_chooser(chooser)
    for operator, layouts in zip(_operators, ready, strict=False):
        operator._use(layouts)
