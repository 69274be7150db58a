"""Running a sample call through the kernels, and through the references, on arguments in odd layouts."""

from unittest import mock

import torch

import tilefit.kernels
from tilefit.kernels.core.operator import Operator
from tilefit.kernels.core.tolerance import bits


def map_tensors(function, value):
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) and not value.is_meta else value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def relaid(tensor, strides=None, offset=0, device=None):
    """A copy with these strides, in the middle of a buffer of all ones, which is NaN in every float type."""
    strides = tensor.stride() if strides is None else strides
    span = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True)) + 1
    buffer = torch.full(
        ((span + offset + 64) * tensor.element_size(),), 255, dtype=torch.uint8, device=device or tensor.device
    )
    copy = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    bits(copy)[distinct] = bits(tensor)[distinct].to(copy.device)
    return copy


def padded(tensor, padding, step=1, offset=0):
    """The same values and axis order, with `step` between neighbours and `padding` after each row."""
    strides, reach = [0] * tensor.dim(), step
    for axis in sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis)):
        strides[axis] = reach
        reach = reach * max(tensor.shape[axis], 1) + padding
    return relaid(tensor, strides, offset)


def transposed_in_memory(tensor):
    if tensor.dim() < 2:
        return tensor
    row_major = tensor.stride(-1) == 1
    like = torch.empty(tensor.mT.shape if row_major else tensor.shape, device="meta")
    return relaid(tensor, like.mT.stride() if row_major else like.stride())


def gaps_are_untouched(tensor):
    """Whether all of a `relaid` tensor's buffer that lies outside it still holds ones."""
    buffer = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).clone()
    inside = bits(buffer.view(tensor.dtype)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    inside.fill_(255 if inside.dtype == torch.uint8 else -1)
    return bool((buffer == 255).all())


def function_of(call):
    return getattr(tilefit.kernels, call.op)


def results(call, arguments, function=None):
    returned = tensors_in((function or function_of(call))(**arguments))
    written = tensors_in([arguments[name] for name in call.writes])
    return returned[: len(call.tolerances) - len(written)] + written


def reference_results(call, arguments):
    on_cpu = map_tensors(lambda tensor: relaid(tensor, device="cpu"), arguments)
    with mock.patch.object(Operator, "_run", lambda self, args: self._run_directly(args, torch.device("cpu"))):
        return results(call, on_cpu)


def assert_match(call, got, want):
    assert call.tolerances
    for position, (tolerance, mine, reference) in enumerate(zip(call.tolerances, got, want, strict=True)):
        assert (mine.shape, mine.dtype) == (reference.shape, reference.dtype)
        fault = tolerance(mine.cpu(), reference)
        assert fault is None, f"result {position}: {fault}"


def check(call, arguments, function=None):
    want = reference_results(call, arguments)
    assert_match(call, results(call, arguments, function), want)
