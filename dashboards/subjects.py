"""Stored problems under the names that people know them by."""

import collections
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from tilefit.db.records import Fields, KernelFacts, canonical, words

_USUAL_ORDER = ("m", "n", "k")
# The shipped benchmarks are of checkpoints, whose shapes are shipped as those of a preset in a format.
_PRESET_OF_CHECKPOINT = {
    "qwen3-8b-fp8": "qwen3-8b:fp8-block",
    "qwen3-8b-fp8-dynamic": "qwen3-8b:fp8",
    "qwen3-8b-awq": "qwen3-8b:awq",
    "qwen3-30b-a3b-fp8": "qwen3-30b-a3b:fp8-block",
}


def model_key(stored_name: object) -> str:
    """Equal for a model's hub id, its folder and its preset."""
    name = str(stored_name).rpartition("/")[2].lower()
    return _PRESET_OF_CHECKPOINT.get(name, name)


class KernelInfo(NamedTuple):
    """An installed kernel."""

    facts: KernelFacts
    operators: Mapping[str, Fields]
    """Each with the problem fields that it fixes."""
    uncalled: frozenset[str] = frozenset()
    """Operators that no engine calls, which stay out of an overall mean against peers."""
    incidental: Fields = MappingProxyType({})
    """The defaults of the fields that are not stored."""
    is_autotuned: bool = False
    """Under `triton.autotune`, so that only its own program can tune it."""


class Call(NamedTuple):
    """A problem as a model, a workload or a benchmark ran it."""

    op: str
    kernel: str
    problem: Fields
    incidental: Fields = MappingProxyType({})
    """The fields that are not stored, such as the output's dtype."""


@dataclass(frozen=True, eq=False)
class Subject:
    """A problem of an operator."""

    op: str
    kernel: str
    fields: Fields
    key: tuple[str, str]
    """Equal for all that share a race."""
    operators: tuple[str, ...]
    """Those that can run it, and so share its race."""
    batch: Fields
    """The field that is its batch size, if it has one."""
    shape: Fields
    """Its other sizes, but for those left at 1, and the options that neither a default nor the operator implies."""
    incidental: Fields
    """What its callers are known to pass, beyond the stored fields and the defaults."""
    is_autotuned: bool

    @property
    def label(self) -> str:
        return words({**self.batch, **self.shape})

    @property
    def order(self) -> tuple[object, ...]:
        """By operator, then shape, then batch size, with numbers as numbers."""
        values = (*self.shape.values(), *self.batch.values())
        return self.op, [(each, "") if isinstance(each, int) else (0, str(each)) for each in values]

    def tune_command(self, batches: Iterable[object] = ()) -> str | None:
        """For this problem, or for its shape at other batch sizes. None if `tilefit tune` cannot take it."""
        if self.is_autotuned or not all(name.isidentifier() for name in self.fields):
            return None
        listed = ",".join(map(str, batches))
        fields = {**{name: listed or size for name, size in self.batch.items()}, **self.shape, **self.incidental}
        problem = (words({name: value}) for name, value in fields.items())
        return shlex.join(["tilefit", "tune", self.op, *problem])


class Subjects:
    """Makes each subject once.

    A race records no operator. It goes under `preferred_op` if that could have run it, else under the first that
    `calls` show to run its shape, else under the first that could.
    """

    def __init__(
        self, kernels: Mapping[str, KernelInfo], preferred_op: str | None = None, calls: Iterable[Call] = ()
    ) -> None:
        self._kernels = kernels
        self._preferred_op = preferred_op
        self._made: dict[tuple[str, str, str | None], Subject] = {}
        self._callers: dict[tuple[str, str], dict[str, Fields]] = collections.defaultdict(dict)
        for call in calls:
            self._callers[self._shape_key(call.kernel, call.problem)].setdefault(call.op, call.incidental)

    def of(self, kernel: str, problem: Fields, op: str | None = None) -> Subject:
        info = self._kernels.get(kernel)
        fields = {**info.facts.defaults, **problem} if info else problem
        spelled = canonical(fields)
        if (kernel, spelled, op) not in self._made:
            made = self._make(kernel, fields, spelled, op)
            self._made[kernel, spelled, op] = self._made.setdefault((kernel, spelled, made.op), made)
        return self._made[kernel, spelled, op]

    def fitting(self, kernel: str, fields: Fields) -> tuple[str, ...]:
        """The operators that fix no field at another value."""
        operators = self._kernels[kernel].operators if kernel in self._kernels else {}
        return tuple(op for op, fixed in operators.items() if all(fields.get(k, v) == v for k, v in fixed.items()))

    def _make(self, kernel: str, fields: Fields, spelled: str, op: str | None) -> Subject:
        info = self._kernels.get(kernel)
        fitting = self.fitting(kernel, fields)
        callers = self._callers.get(self._shape_key(kernel, fields), {})
        op = op or min(fitting, key=lambda each: (each != self._preferred_op, each not in callers), default=kernel)
        batch = info.facts.batch if info else _USUAL_ORDER[0]
        sizes = (batch, *info.facts.sizes) if info else _USUAL_ORDER
        implied = {**info.facts.defaults, **info.incidental, **info.operators.get(op, {})} if info else {}
        ordered = {name: fields[name] for name in (*sizes, *fields) if name is not None and name in fields}
        shown = {
            name: value
            for name, value in ordered.items()
            if implied.get(name) != value or name == batch or (name in sizes and value != 1)
        }
        return Subject(
            op=op,
            kernel=kernel,
            fields=ordered,
            key=(kernel, spelled),
            operators=fitting,
            batch={name: value for name, value in shown.items() if name == batch},
            shape={name: value for name, value in shown.items() if name != batch},
            incidental={name: value for name, value in callers.get(op, {}).items() if implied.get(name) != value},
            is_autotuned=info is not None and info.is_autotuned,
        )

    def _shape_key(self, kernel: str, problem: Fields) -> tuple[str, str]:
        info = self._kernels.get(kernel)
        return kernel, canonical({**info.facts.defaults, **problem, info.facts.batch or "": None} if info else problem)
