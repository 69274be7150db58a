"""A plan made runnable: it allocates what the plan asked for and starts its launches on real tensors."""

import inspect
import threading
from collections.abc import Sequence
from typing import Any

import torch

from tilefit.db.forking import fork_safe_lock

from .arguments import map_tensors
from .binaries import Binary, triton_descriptor
from .counters import counters_of
from .device import Device, identify
from .draw import Draw
from .launcher import Step
from .plan import MAX_COUNTERS, Descriptor, Hook, Plan, byte_offset, stand_in
from .spec import Args, Config, Kernel, Problem

_interpreter_lock = fork_safe_lock()  # Triton's interpreter keeps the running program's id in a global.
_this_thread = threading.local()

# On the current device. This is what Inductor's code calls, and it takes half the time of `torch.empty`.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)


class Program:
    """Runs a plan for any tensors that have the layouts of `inputs`, the stand-ins that it was planned on."""

    def __init__(self, plan: Plan, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._index = device.index
        self._allocations = [(tuple(each.shape), each.stride(), each.dtype) for each in plan.allocations]
        counters = [] if plan.counter_block is None else [plan.counter_block]
        self._planned = [*inputs, *plan.allocations, *counters]
        self._buffers = {tensor.untyped_storage()._cdata: number for number, tensor in enumerate(self._planned)}
        self._launches = plan.steps
        self._interprets = plan.device.interprets
        if not self._interprets:
            self._counters = counters_of(self._index) if counters else None
            self._steps = [
                step if isinstance(step, Hook) else Step(step, plan.device.arch, self._index, self._locate)
                for step in plan.steps
            ]

    def run(self, tensors: list[torch.Tensor], addresses: list[int]) -> None:
        """Launches on the current stream. What it allocates is appended to `tensors`."""
        if self._interprets:
            for shape, strides, dtype in self._allocations:
                tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            self._interpret(tensors)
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
            if isinstance(step, Hook):
                step.function(self._real(tensors, step.arguments))
            else:
                step(addresses, stream)

    def _locate(self, view: torch.Tensor) -> tuple[int, int]:
        buffer = self._buffers.get(view.untyped_storage()._cdata)
        if buffer is None:
            raise RuntimeError(
                f"a launch was given a {view.dtype} {tuple(view.shape)} tensor that is a copy or a result: "
                "a plan may only take views of its arguments and its workspace"
            )
        return buffer, byte_offset(view) - byte_offset(self._planned[buffer])

    def _real(self, buffers: list[torch.Tensor], arguments: dict[str, Any]) -> dict[str, Any]:
        """Planned arguments, moved onto a call's memory."""

        def view(tensor: torch.Tensor) -> torch.Tensor:
            buffer, offset = self._locate(tensor)
            start = (byte_offset(buffers[buffer]) + offset) // tensor.element_size()
            empty = torch.empty(0, dtype=tensor.dtype, device=self._device)
            return empty.set_(buffers[buffer].untyped_storage(), start, tensor.shape, tensor.stride())

        return {
            name: triton_descriptor(value, view(value.tensor))
            if isinstance(value, Descriptor)
            else map_tensors(view, value)
            for name, value in arguments.items()
        }

    def _interpret(self, tensors: list[torch.Tensor]) -> None:
        counters = torch.zeros(MAX_COUNTERS, dtype=torch.int32, device=self._device)
        for step in self._launches:
            arguments = self._real([*tensors, counters], step.arguments)
            if isinstance(step, Hook):
                step.function(arguments)
                continue
            # By position, since Triton keeps the keywords `grid` and `warmup` for itself.
            bound = inspect.signature(step.function.fn).bind(**arguments)
            with _interpreter_lock:
                step.function[step.grid](*bound.args, **bound.kwargs)
            if counters.any():
                raise RuntimeError(f"{step.function.fn.__name__} did not reset its counters")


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
