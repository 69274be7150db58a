"""A hash of what a kernel computes, which comments and formatting do not change."""

import ast
import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl

_OURS = "tilefit."
_CONSTANTS = int | float | str | tl.dtype


def fingerprint(jitted: Iterable[Any], *, decorators: bool = True) -> str:
    """Covers the given jitted functions, the jitted helpers they call and the constants they read."""
    pieces: set[str] = set()
    for function in helpers_first(jitted):
        tree = _parse(function.fn)
        pieces.add(_spell(tree if decorators else _undecorated(tree)))
        pieces.update(f"{name}={value}" for name, value in _constants(function.fn))
    return hashlib.sha256("\n".join(sorted(pieces)).encode()).hexdigest()[:16]


def plan_fingerprint(plan: Callable[..., None]) -> str:
    """Covers a built-in plan and all that it names, however deep: host code, its constants and jitted functions.

    Annotations of functions, their caches and the wording of errors are left out.
    """
    return hashlib.sha256("\n".join(sorted(set(_pieces(plan, set())))).encode()).hexdigest()[:16]


def _pieces(value: Any, seen: set[int]) -> Iterator[str]:
    value = value.value if isinstance(value, tl.constexpr) else value
    value = value.fget if isinstance(value, property) else value
    value = _unjitted(value) or getattr(value, "__wrapped__", value)
    if isinstance(value, functools.partial):
        yield _constant(value.args)
        yield from _pieces((value.func, *value.args), seen)
    elif dataclasses.is_dataclass(value) and hasattr(value, "variants"):  # A kernel that runs as a step of this plan.
        yield from _pieces(tuple(variant.plan for variant in value.variants), seen)
    elif isinstance(value, tuple):
        for each in (type(value), *value):
            yield from _pieces(each, seen)
    elif isinstance(value, FunctionType | type) and id(value) not in seen and value.__module__.startswith(_OURS):
        seen.add(id(value))
        if isinstance(value, type):
            defaults = getattr(value, "_field_defaults", {})
            marks = [
                (name, getattr(kind, "__metadata__", ()), _constant(defaults.get(name)))
                for name, kind in inspect.get_annotations(value).items()
            ]
            yield f"{value.__name__}{marks}"
            yield from _pieces((*vars(value).values(), *defaults.values()), seen)
        elif value.__name__ not in ("<lambda>", "__annotate__"):  # These have no source of their own.
            tree = _without_wording(value)
            yield _spell(tree)
            for name, read in names_read(value, tree):
                yield f"{name}={text}" if (text := _constant(read)) else ""
                yield from _pieces(read, seen)


def _constant(value: Any) -> str:
    """Our global booleans tell the interpreter from a GPU, and one source has one fingerprint on both."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tuple):
        return ",".join(map(_constant, value))
    return str(value) if isinstance(value, _CONSTANTS) and type(value) is not bool else ""


@functools.cache
def _without_wording(function: FunctionType) -> ast.AST:
    tree = _parse.__wrapped__(function)
    for node in ast.walk(tree):
        for field in {"annotation", "returns", "exc"}.intersection(node._fields):
            if "constexpr" not in _spell(getattr(node, field)):
                setattr(node, field, None)
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = [each for each in node.decorator_list if "cache" not in ast.unparse(each)]
    return tree


def helpers_first(jitted: Iterable[Any]) -> list[Any]:
    """The jitted functions among these values and all that they call outside Triton, each after its own helpers."""
    seen: set[FunctionType | type] = set()

    def visit(value: Any) -> Iterator[Any]:
        if isinstance(value, tl.constexpr):
            yield from visit(value.value)
        elif isinstance(value, tuple):
            for each in value:
                yield from visit(each)
        elif isinstance(value, type) and value not in seen and not _is_tritons(value.__module__):
            seen.add(value)
            yield from visit(tuple(vars(value).values()))  # The methods of an aggregate.
        elif (function := _unjitted(value)) and function not in seen and not _is_tritons(function.__module__):
            seen.add(function)
            yield from visit(tuple(read for _, read in names_read(function)))
            yield value

    return list(visit(tuple(jitted)))


def names_read(function: FunctionType, tree: ast.AST | None = None) -> Iterator[tuple[str, Any]]:
    """The globals, captured variables and modules' attributes that a function's source names, with their values."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            scope[name] = cell.cell_contents

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return scope.get(node.id)
        owner = resolve(node.value) if isinstance(node, ast.Attribute) else None
        if isinstance(owner, ModuleType) and not _is_tritons(owner.__name__):
            return getattr(owner, node.attr, None)  # type: ignore[attr-defined]
        return None

    for node in ast.walk(tree or _parse(function)):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr, resolve(node)


def _constants(function: FunctionType) -> Iterator[tuple[str, Any]]:
    is_ours = function.__module__.startswith(_OURS)
    code = function.__code__
    for name, value in names_read(function):
        if isinstance(value, tl.constexpr):
            # Our global booleans tell the interpreter from a GPU, and one source has one fingerprint on both.
            if not (is_ours and type(value.value) is bool) and not helpers_first([value]):
                yield name, value.value
        elif not is_ours and isinstance(value, _CONSTANTS) and name in (*code.co_names, *code.co_freevars):
            yield name, value


def _unjitted(value: Any) -> FunctionType | None:
    function = getattr(value, "fn", None) if _is_tritons(type(value).__module__) else None
    return function if isinstance(function, FunctionType) else None


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


@functools.cache
def _parse(function: FunctionType) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _undecorated(tree: Any) -> ast.AST:
    definition = copy.copy(tree.body[0])
    definition.decorator_list = []
    return definition


def _spell(node: Any) -> str:
    """Like `ast.dump`, but without docstrings and the same on every Python version."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        children = (f"{name}={text}" for name, child in ast.iter_fields(node) if (text := _spell(child)))
        return f"{type(node).__name__}({','.join(children)})"
    if isinstance(node, list):
        return ",".join(filter(None, map(_spell, node)))
    return "" if node is None else repr(node)
