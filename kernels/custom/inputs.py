"""A user's input maker, whose parameters are the keys of their kernel's problem."""

import contextlib
import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tilefit.db.records import words

from ..core.draw import Draw
from ..core.dtypes import DTYPES, NAMES
from ..core.plan import stand_in
from ..core.spec import Problem
from .loading import describe

_KINDS = {"int": int, "bool": bool, "str": str, "dtype": torch.dtype}


class InputMaker:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = dict(inspect.signature(function).parameters)
        self._takes_device = parameters.pop("device", None) is not None
        self.kinds = {key: _kind(parameter) for key, parameter in parameters.items()}
        self._defaults = {
            key: self._stored(key, parameter.default)
            for key, parameter in parameters.items()
            if parameter.default is not parameter.empty
        }
        keys = sorted(parameters, key=self._defaults.__contains__)
        self.problem_type: Any = namedtuple("Problem", keys, defaults=self._defaults.values())  # type: ignore[misc]
        self.problem_type.__annotations__ = {
            key: str if kind is torch.dtype else kind for key, kind in self.kinds.items()
        }
        self.choices = {key: tuple(DTYPES) for key, kind in self.kinds.items() if kind is torch.dtype}

    def problem(self, fields: Any) -> Problem:
        """The problem for what the user's `problem` function returned."""
        if not isinstance(fields, Mapping) or {*fields, *self._defaults} != self.kinds.keys():
            raise ValueError(
                f"`problem` must return a dict of {', '.join(self.kinds)}, the parameters of `inputs`; got {fields!r}"
            )
        return self.problem_type(**{key: self._stored(key, value) for key, value in fields.items()})

    def fields(self, problem: Problem) -> dict[str, Any]:
        """A problem in the user's terms, with dtypes in place of their names."""
        return {key: DTYPES[value] if key in self.choices else value for key, value in problem._asdict().items()}

    def __call__(self, problem: Problem, draw: Draw) -> tuple[Any, ...]:
        if draw.device.type == "meta":
            # A maker that reads values, as `item` does, has to run for real even when only layouts are wanted.
            with contextlib.suppress(ValueError):
                return self._make(problem, draw)
            real = self._make(problem, Draw("cpu"))
            return tuple(stand_in(each) if isinstance(each, torch.Tensor) else each for each in real)
        return self._make(problem, draw)

    def _make(self, problem: Problem, draw: Draw) -> tuple[Any, ...]:
        device = {"device": draw.device} if self._takes_device else {}
        try:
            with _drawing(draw), torch.no_grad(), contextlib.nullcontext() if device else draw.device:
                made = self._function(**self.fields(problem), **device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(f"`inputs` failed for {words(problem._asdict())}: {describe(error)}") from error
        values = made if isinstance(made, tuple | list) else [made]
        for value in values:
            if isinstance(value, torch.Tensor) and value.device.type != draw.device.type:
                raise ValueError(f"`inputs` must make its tensors on `device`, but made one on {value.device}")
        return tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in values)

    def _stored(self, key: str, value: Any) -> Any:
        kind = self.kinds[key]
        if not isinstance(value, kind):
            raise TypeError(
                f"the problem key {key} must be of type {kind.__name__}, got {value!r}; "
                "its type comes from its annotation or default in `inputs`"
            )
        if not isinstance(value, torch.dtype):
            return value
        if value not in NAMES:
            raise TypeError(f"{key} must be one of {', '.join(map(str, NAMES))}; got {value}")
        return NAMES[value]


def _kind(parameter: inspect.Parameter) -> type:
    if parameter.annotation is not parameter.empty:
        name = getattr(parameter.annotation, "__name__", str(parameter.annotation)).removeprefix("torch.")
    elif parameter.default is not parameter.empty:
        name = type(parameter.default).__name__
    else:
        name = "dtype" if parameter.name.endswith("dtype") else "int"
    if name not in _KINDS or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(
            f"the parameters of `inputs` are problem keys: named ints, bools, strings or dtypes; got {parameter}"
        )
    return _KINDS[name]


@contextlib.contextmanager
def _drawing(draw: Draw) -> Iterator[None]:
    """Makes plain calls such as `torch.randn` draw from our generator, and leaves the global one as it was."""
    if draw.generator is None:
        yield
        return
    default = torch.default_generator
    if draw.device.type == "cuda":
        torch.cuda.init()
        index = draw.device.index
        default = torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]
    state = default.get_state()
    default.set_state(draw.generator.get_state())
    try:
        yield
    finally:
        draw.generator.set_state(default.get_state())
        default.set_state(state)
