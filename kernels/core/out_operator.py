"""Registering an operator twice: with a result of its own, and filling the caller's."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .operator import Operator


def with_out_operator(
    name: str, inputs: str, bind: Callable[..., torch.Tensor], in_place: Sequence[str] = ()
) -> Callable[..., torch.Tensor]:
    """Registers `name` and `name_out`, from the schema of the inputs and a `bind` whose last parameter is an output.

    The result takes the inputs and the keyword `out`, and calls the one or the other.
    """

    @functools.wraps(bind)
    def fill(*arguments: object) -> None:
        bind(*arguments)

    *_, out_name = inspect.signature(bind).parameters
    new = Operator(name, f"({inputs}) -> Tensor", bind)
    into = Operator(f"{name}_out", f"({inputs}, Tensor(a!) {out_name}) -> ()", fill, in_place)

    def call(*arguments: Any, out: torch.Tensor | None = None) -> torch.Tensor:
        if out is None:
            return new(*arguments)
        into(*arguments, out)
        return out

    return call
