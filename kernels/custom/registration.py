"""`register`: from a Triton kernel and its wrapper to a tunable operator."""

import functools
import inspect
import itertools
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor

from ..core.arguments import tensors_in
from ..core.operator import Binding, Operator
from ..core.registry import KERNELS, OPERATORS, declare
from .knobs import Knobs
from .launches import Launcher
from .tunable import Tunable
from .user_kernel import UserKernel

_homes: dict[str, set[str]] = {}
"""The module and the file that registered each kernel."""

# The first release's names. Users may have taken any other since, so this list never grows.
_RESERVED = """
    awq_dequantize awq_gemm batched_mm bf16_mm blockwise_mm bmm_fp8 concat_and_cache_mla cutlass_scaled_mm
    cutlass_scaled_mm_vacc dsv3_fused_a_gemm dsv3_router_gemm fp8_blockwise_scaled_mm fp8_scaled_mm fused_experts
    gptq_gemm gptq_shuffle group_quant grouped_fp8_blockwise_mm grouped_mm int8_scaled_mm mla_cache npu_grouped_matmul
    per_token_quant_fp8_ue8m0 per_token_quant_fp8_ue8m0_scatter qserve_gemm qserve_w4a8_per_chn_gemm
    qserve_w4a8_per_group_gemm quant_scatter scaled_mm sgl_per_token_group_quant_8bit sgl_per_token_group_quant_fp8
    sgl_per_token_group_quant_int8 sgl_per_token_quant_fp8 shuffle_rows swiglu_quant token_quant
"""


def register(
    kernel: Any,
    *,
    knobs: Knobs | None = None,
    inputs: Callable[..., Any],
    problem: Callable[..., Mapping[str, Any]],
    reference: Callable[..., Any],
    valid: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] | None = None,
    flops: Callable[[Mapping[str, Any]], int] | None = None,
    mutates: Sequence[str] = (),
    tolerance: float | None = None,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates the wrapper of a `@triton.jit` kernel, making it an operator that launches its tuned config.

    The wrapper is `def op(kernel, *args)`. It allocates outputs, calls `kernel[grid](...)` without the knobs, and
    returns the outputs; it sees layouts, never values. Callers write `op(*args)`.

    Args:
        kernel: The jitted function, bare or under `triton.autotune` and `triton.heuristics`.
        knobs: Values by constexpr or launch option, or a list of `triton.Config`. By default, the autotuner's.
        inputs: Makes random `args` on `device`. Its other parameters are the problem's keys, the batch size first.
        problem: Takes `args` and returns those keys as a dict.
        reference: Takes `args` and does the same in plain PyTorch.
        valid: Takes a problem and a config, as dicts, and says whether the config suits the problem.
        flops: Takes a problem and counts its operations, for reports.
        mutates: The names of the arguments that the kernel writes.
        tolerance: The relative error allowed, if not the usual one for each output's dtype.
        name: What its results are stored under. By default, the wrapper's.
    """
    tunable = Tunable(kernel, knobs)
    for role, function in {"inputs": inputs, "problem": problem, "reference": reference}.items():
        if not callable(function):
            raise TypeError(f"{role} must be a function, got {type(function).__name__}")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance is a relative error, from 0 up to 1; got {tolerance}")

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        user = UserKernel(
            name=name or wrapper.__name__,
            wrapper=wrapper,
            tunable=tunable,
            inputs=inputs,
            problem=problem,
            reference=reference,
            valid=valid,
            flops=flops,
            mutates=(mutates,) if isinstance(mutates, str) else tuple(mutates),
            tolerance=tolerance,
        )
        operator = _operator(user)
        _enter(user)
        return _public_function(user, operator)

    return decorate


def _enter(user: UserKernel) -> None:
    """Makes a kernel known by name.

    It replaces one from the same place, as when a notebook cell runs again, and one of ours whose name is not reserved.
    """
    name = user.name
    home = {user.wrapper.__module__, inspect.getfile(user.wrapper)}
    replaces = home & _homes[name] if name in _homes else name not in _RESERVED.split()
    if replaces:
        KERNELS.pop(name, None)
        OPERATORS.pop(name, None)
    declare(user.spec)
    _homes[name] = home


def _operator(user: UserKernel) -> Callable[..., Any]:
    if not (user.name.isidentifier() and user.name.isascii()):
        raise ValueError(f"a kernel's name must be an ASCII identifier, got {user.name!r}")

    def bind(binding: Binding, *inputs: Any) -> Any:
        if any(isinstance(each, FakeTensor) for each in inputs):
            # Sizes may be symbolic under `torch.compile`, which wants only the outputs' layouts.
            config = next(iter(user.tunable.configs.values()))
            return user.wrapper(Launcher(user.tunable, config, 1), *inputs)
        if not any(isinstance(each, torch.Tensor) and each.is_cpu for each in inputs):  # The reference takes anything.
            for name, value in zip(user.parameters, inputs, strict=True):
                _check_argument(name, value)
        if not any(isinstance(each, torch.Tensor) for each in inputs):
            raise TypeError(f"{user.name} was given no tensor")
        problem = user.problem_of(inputs)
        args, result = user.allocate(problem, inputs, binding.empty)
        binding.run(user.spec, problem, args)
        return result

    bind.__signature__ = inspect.signature(user.wrapper)  # type: ignore[attr-defined]
    # PyTorch cannot redefine an operator, so a kernel that is registered again gets a number.
    names = (f"user_{user.name}{number or ''}" for number in itertools.count())
    name = next(name for name in names if not hasattr(torch.ops.tilefit, name))
    try:
        schema, compiles = _schema(user, typing.get_type_hints(user.wrapper)), True
    except (NameError, ValueError):
        # PyTorch has no type for some of what Triton takes, such as a jitted function. A graph breaks at such a call.
        schema, compiles = _schema(user, dict.fromkeys(user.parameters, torch.Tensor)), False
    operator = Operator(name, schema, bind, in_place=None)
    operator.name = user.name
    return operator if compiles else torch.compiler.disable(operator.op.undispatched)


def _check_argument(name: str, value: Any) -> None:
    """Calls are told apart by the layouts of their tensors and the values of their other arguments."""
    if isinstance(value, torch.Tensor):
        return
    if tensors_in(value):
        raise TypeError(
            f"{name} holds tensors; pass each as an argument, and make the {type(value).__name__} in the wrapper"
        )
    if not isinstance(value, Hashable):
        raise TypeError(f"{name} must be hashable, as a tuple is, but is a {type(value).__name__}")


def _schema(user: UserKernel, hints: Mapping[str, Any]) -> str:
    """For `torch.compile`. Where the wrapper has no annotation, a default's type serves, or else Tensor."""

    def guessed(default: Any) -> Any:
        if default is None:
            return torch.Tensor | None
        return torch.Tensor if default is inspect.Parameter.empty else type(default)

    def prototype() -> None: ...

    returned = hints.get("return", None if user.mutates else torch.Tensor)
    prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            parameter.replace(
                kind=parameter.POSITIONAL_OR_KEYWORD,
                default=parameter.empty,
                annotation=hints.get(name, guessed(parameter.default)),
            )
            for name, parameter in user.parameters.items()
        ],
        return_annotation=None if returned is type(None) else returned,
    )
    return torch.library.infer_schema(prototype, mutates_args=user.mutates)


def _public_function(user: UserKernel, operator: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(user.wrapper).replace(parameters=list(user.parameters.values()))
    names = tuple(user.parameters)
    defaults = {name: each.default for name, each in user.parameters.items() if each.default is not each.empty}

    @functools.wraps(user.wrapper)
    def call(*args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != len(names):
            rest = names[len(args) :]
            given = defaults | keywords
            if (
                len(args) > len(names)
                or any(key not in rest for key in keywords)
                or any(key not in given for key in rest)
            ):
                signature.bind(*args, **keywords)  # Too slow for every call, but it words the error.
            args += tuple(given[key] for key in rest)
        return operator(*args)

    del call.__wrapped__
    call.__name__ = user.spec.name
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
