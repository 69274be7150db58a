"""A hash of what a kernel computes, which comments and formatting do not change."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl


def fingerprint(jitted: Iterable[Any]) -> str:
    """Covers the given jitted functions, the jitted helpers they call and the global constants they read."""
    pieces: set[str] = set()
    for function in helpers_first(jitted):
        tree = _parse(function.fn)
        pieces.add(_spell(tree))
        for name, value in _globals_read(tree, function.fn):
            # Global booleans tell the interpreter from a GPU, and one source has one fingerprint on both.
            if isinstance(value, tl.constexpr) and type(value.value) is not bool:
                pieces.add(f"{name}={value.value}")
    return hashlib.sha256("\n".join(sorted(pieces)).encode()).hexdigest()[:16]


def helpers_first(jitted: Iterable[Any]) -> list[Any]:
    """The given jitted functions and all that they call outside Triton, each after its own helpers."""
    seen: set[FunctionType] = set()

    def visit(value: Any) -> Iterator[Any]:
        function = getattr(value, "fn", None) if type(value).__module__.startswith("triton") else None
        if isinstance(function, FunctionType) and function not in seen and not _is_tritons(function.__module__):
            seen.add(function)
            for _, read in _globals_read(_parse(function), function):
                yield from visit(read)
            yield value

    return [each for value in jitted for each in visit(value)]


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


@functools.cache
def _parse(function: FunctionType) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _globals_read(tree: ast.AST, function: FunctionType) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node.id, function.__globals__.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = function.__globals__.get(node.value.id)
            if isinstance(module, ModuleType) and not _is_tritons(module.__name__):
                yield node.attr, getattr(module, node.attr, None)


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
