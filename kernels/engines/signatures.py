"""Holds our replacements against the engine's signatures, so that a release which has moved on is noticed at once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class HookMoved(Exception):
    """The engine no longer has what an adapter was written for."""


def around(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A hook `(original, *args, **kwargs)` that offers the calls of `theirs` to `ours`.

    `ours` names only the parameters that it understands, and may return `NotImplemented`. A call that sets any other
    parameter goes to the original, so an option that a later release adds is never ignored.
    """
    parameters = inspect.signature(theirs).parameters
    names, understood = tuple(parameters), tuple(inspect.signature(ours).parameters)
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    others = tuple(name for name in names if name not in understood)
    if missing := [name for name in understood if name not in names]:
        raise HookMoved(f"{theirs.__qualname__} no longer takes {', '.join(missing)}")
    if required := [name for name in others if name not in defaults]:
        raise HookMoved(f"{theirs.__qualname__} now needs {', '.join(required)}")

    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if len(given) == len(names) >= len(args) and all(given[name] is defaults[name] for name in others):
            result = ours(*[given[name] for name in understood])
            if result is not NotImplemented:
                return result
        return original(*args, **kwargs)

    return hook


def check_init_sets(theirs: Any, attribute: str) -> None:
    if attribute not in theirs.__init__.__code__.co_names:
        raise HookMoved(f"{theirs.__name__} no longer has {attribute}")


def check_takes(operator: Any, parameters: str) -> None:
    """For a PyTorch operator whose calls a graph pass reads by position."""
    if (names := [each.name for each in operator._schema.arguments]) != parameters.split():
        raise HookMoved(f"{operator.name()} now takes {', '.join(names)}")


def after_init(theirs: Any, ours: Callable[[Any], None]) -> None:
    """Calls `ours` with each instance of the class `theirs`, once it is built."""
    build = theirs.__init__

    @functools.wraps(build)
    def build_with_ours(instance: Any, *args: Any, **kwargs: Any) -> None:
        build(instance, *args, **kwargs)
        ours(instance)

    theirs.__init__ = build_with_ours


def check_overrides(ours: type, optional: str = "") -> None:
    """Each method of `ours` must override one with the same parameters, and no abstract method may remain.

    `optional` names one that the engine looks for without declaring it.
    """
    (theirs,) = ours.__bases__
    if abstract := getattr(ours, "__abstractmethods__", None):
        raise HookMoved(f"{theirs.__name__} now needs {', '.join(sorted(abstract))}")
    for name, member in vars(ours).items():
        if name != optional and (
            inspect.isfunction(member) or isinstance(member, (classmethod, staticmethod, property))
        ):
            if not hasattr(theirs, name):
                raise HookMoved(f"{theirs.__name__} no longer has {name}")
            if not isinstance(member, property) and _names(ours, name) != _names(theirs, name):
                raise HookMoved(f"{theirs.__name__}.{name} now takes {', '.join(_names(theirs, name))}")


def _names(owner: type, method: str) -> list[str]:
    return list(inspect.signature(getattr(owner, method)).parameters)
