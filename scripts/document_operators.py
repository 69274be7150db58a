"""Writes the reference part of docs/operators.md from the specs and the public functions' docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilefit.kernels
from tilefit.db.records import words
from tilefit.kernels.core.registry import KERNELS, OPERATORS
from tilefit.kernels.core.spec import Kernel

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARKER = "<!-- `make docs` writes everything below this line. -->"


def function_entry(name: str) -> Iterator[str]:
    function = getattr(tilefit.kernels, name)
    if function.__name__ != name:
        yield f"`{name}` is another name for `{function.__name__}`."
        return
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    yield f"```python\n{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}\n```"
    yield inspect.getdoc(function) or ""


def values_of(values: Any) -> str:
    return " ".join(words({"": value})[1:] for value in values)


def kernel_section(kernel: Kernel) -> Iterator[str]:
    yield f"### {kernel.summary}"
    for op in kernel.operators:
        yield from function_entry(op)
    defaults = kernel.problem._field_defaults
    keys = [words({key: defaults[key]}) if key in defaults else key for key in kernel.problem._fields]
    yield f"Tuned as `{kernel.name}`, with the keys `{' '.join(keys)}`."
    rows = ["| Variant | Runs on | Knobs |", "| --- | --- | --- |"]
    for variant in kernel.variants:
        cards = ", ".join(f"sm_{arch}" for arch in variant.architectures or ()) or "any card"
        knobs = "; ".join(f"`{knob}` {values_of(values)}" for knob, values in variant.knobs.items())
        rows.append(f"| `{variant.name}` | {cards} | {knobs} |")
    yield "\n".join(rows)


def reference() -> str:
    built_in = [each for each in KERNELS.values() if set(each.operators) & set(tilefit.kernels.__all__)]
    blocks = [block for kernel in sorted(built_in, key=lambda each: each.name) for block in kernel_section(kernel)]
    blocks.append("### Packers")
    for name in tilefit.kernels.__all__:
        if name not in OPERATORS and re.search("pack", name):
            blocks += function_entry(name)
    return "\n\n".join(blocks)


def page() -> str:
    return f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{reference()}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
