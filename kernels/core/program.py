"""A plan made runnable: it allocates what the plan asked for and starts its launches on real tensors."""

import inspect
import threading
from collections.abc import Sequence
from typing import Any

import torch

from tilefit.db.forking import fork_safe_lock

from .arguments import tensors_in
from .binaries import Binary, for_triton, triton_descriptor
from .counters import counters_of
from .device import Device, identify
from .draw import Draw
from .launcher import Locate, Step
from .plan import MAX_COUNTERS, Descriptor, Hook, Launch, Plan, byte_offset, stand_in
from .spec import Args, Config, Kernel, Problem

_interpreter_lock = fork_safe_lock()  # Triton's interpreter keeps the running program's id in a global.
_this_thread = threading.local()

# On the current device. This is what Inductor's code calls, and it takes half the time of `torch.empty`.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)


class _Buffers:
    """The tensors that a plan's arguments may be views of."""

    def __init__(self, planned: Sequence[torch.Tensor]) -> None:
        self._planned = planned
        self._numbers = {tensor.untyped_storage()._cdata: number for number, tensor in enumerate(planned)}

    def locate(self, view: torch.Tensor) -> tuple[int, int]:
        buffer = self._numbers.get(view.untyped_storage()._cdata)
        if buffer is None:
            raise RuntimeError(
                f"a launch was given a {view.dtype} {tuple(view.shape)} tensor that is a copy or a result: "
                "a plan may only take views of its arguments and its workspace"
            )
        return buffer, byte_offset(view) - byte_offset(self._planned[buffer])


class _HostStep:
    """A hook or an interpreted launch. Both take tensors, where a binary takes addresses."""

    def __init__(self, step: Launch | Hook, locate: Locate) -> None:
        self._function: Any = step.function
        self._grid = step.grid if isinstance(step, Launch) else None
        self._arguments = dict(step.arguments)
        self._views: dict[str, tuple[Any, ...]] = {}
        for name, value in step.arguments.items():
            tensor, *tiles = value if isinstance(value, Descriptor) else [value]
            if isinstance(tensor, torch.Tensor):
                self._arguments[name], self._views[name] = None, (_place(tensor, locate), *tiles)
        self._locate = locate if tensors_in(self._arguments) else None  # For tensors inside other arguments.

    def __call__(self, buffers: list[torch.Tensor]) -> None:
        arguments = self._arguments.copy()
        if locate := self._locate:
            values = for_triton(lambda tensor: _view(buffers, *_place(tensor, locate)), tuple(arguments.values()))
            arguments = dict(zip(arguments, values, strict=True))
        for name, (place, *tiles) in self._views.items():
            view = _view(buffers, *place)
            arguments[name] = triton_descriptor(Descriptor(view, *tiles), view) if tiles else view
        if self._grid is None:
            self._function(arguments)
            return
        # By position, since Triton keeps the keywords `grid` and `warmup` for itself.
        bound = inspect.signature(self._function.fn).bind(**arguments)
        with _interpreter_lock:
            self._function[self._grid](*bound.args, **bound.kwargs)
        if buffers[-1].any():
            raise RuntimeError(f"{self._function.fn.__name__} did not reset its counters")


def _place(tensor: torch.Tensor, locate: Locate) -> tuple[Any, ...]:
    return *locate(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _view(buffers: list[torch.Tensor], buffer: int, offset: int, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    home = buffers[buffer]
    empty = torch.empty(0, dtype=dtype, device=home.device)
    return empty.set_(home.untyped_storage(), (byte_offset(home) + offset) // dtype.itemsize, *geometry)


class Program:
    """Runs a plan for any tensors that have the layouts of `inputs`, the stand-ins that it was planned on.

    A server keeps thousands, so it lets go of the plan and its tensors, which the garbage collector would visit.
    """

    def __init__(self, plan: Plan, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._index = device.index
        self._allocations = tuple((tuple(each.shape), each.stride(), each.dtype) for each in plan.allocations)
        counters = [] if plan.counter_block is None else [plan.counter_block]
        locate = _Buffers([*inputs, *plan.allocations, *counters]).locate
        self._interprets = plan.device.interprets
        self._counters = counters_of(self._index) if counters and not self._interprets else None
        self._steps: list[Any] = [
            _HostStep(step, locate)
            if self._interprets or isinstance(step, Hook)
            else Step(step, plan.device.arch, self._index, locate)
            for step in plan.steps
        ]

    def run(self, tensors: list[torch.Tensor], addresses: list[int]) -> None:
        """Launches on the current stream. What it allocates is appended to `tensors`."""
        if self._interprets:
            for shape, strides, dtype in self._allocations:
                tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            buffers = [*tensors, torch.zeros(MAX_COUNTERS, dtype=torch.int32, device=self._device)]
            for step in self._steps:
                step(buffers)
        elif torch._C._cuda_getDevice() == self._index == getattr(_this_thread, "context", None):
            self._launch(tensors, addresses)
        else:
            with torch.cuda.device(self._index):
                torch.cuda.set_device(self._index)  # A new thread has no CUDA context until this.
                _this_thread.context = self._index
                self._launch(tensors, addresses)

    def _launch(self, tensors: list[torch.Tensor], addresses: list[int]) -> None:
        for allocation in self._allocations:
            tensor = _allocate(*allocation)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if self._counters is not None:
            addresses.append(self._counters.address(stream))
        for step in self._steps:
            if type(step) is Step:
                step(addresses, stream)
            else:
                step(tensors)


def _tensors(args: Args) -> list[torch.Tensor]:
    return [value for value in args if isinstance(value, torch.Tensor)]


def plan_config(kernel: Kernel, problem: Problem, args: Args, config: Config, device: Device) -> Plan:
    plan = Plan(device)
    kernel.variant(config["variant"]).plan(plan, problem, args, config)
    return plan


def binaries_of(kernel: Kernel, problem: Problem, config: Config, device: Device) -> list[Binary]:
    """What a config launches for the input maker's layout. This needs no GPU."""
    plan = plan_config(kernel, problem, kernel.make_args(problem, Draw("meta")), config, device)
    return [Binary.of(launch, device.arch) for launch in plan.launches]


class Runner:
    """One config of a kernel, compiled and loaded for arguments laid out like `args`, bypassing the lookup."""

    def __init__(self, kernel: Kernel, problem: Problem, args: Args, config: Config) -> None:
        device = _tensors(args)[0].device
        planned = args._make(stand_in(value) if isinstance(value, torch.Tensor) else value for value in args)
        plan = plan_config(kernel, problem, planned, config, identify(device))
        self._program = Program(plan, _tensors(planned), device)

    def __call__(self, args: Args) -> None:
        tensors = _tensors(args)
        self._program.run(tensors, [tensor.data_ptr() for tensor in tensors])
