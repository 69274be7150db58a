"""Stored problems under the names that people know them by."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilefit.db.records import Fields, KernelFacts, canonical, words

_USUAL_ORDER = ("m", "n", "k")


class KernelInfo(NamedTuple):
    """An installed kernel."""

    facts: KernelFacts
    operators: Mapping[str, Fields]
    """Each with the problem fields that it fixes."""
    uncalled: frozenset[str] = frozenset()
    """Operators that no engine calls, which stay out of an overall mean against peers."""


@dataclass(frozen=True, eq=False)
class Subject:
    """A problem of an operator."""

    op: str
    kernel: str
    fields: Fields
    key: tuple[str, str]
    """Equal for all that share a race."""
    names: frozenset[str]
    """What a filter finds it by."""
    batch: Fields
    """The field that is its batch size, if it has one."""
    shape: Fields
    """Its other sizes, but for those left at 1, and the options that neither a default nor the operator implies."""

    @property
    def label(self) -> str:
        return words({**self.batch, **self.shape})

    @property
    def order(self) -> tuple[object, ...]:
        """By operator, then shape, then batch size, with numbers as numbers."""
        values = (*self.shape.values(), *self.batch.values())
        return self.op, [(each, "") if isinstance(each, int) else (0, str(each)) for each in values]

    def tune_command(self, batches: Iterable[object] = ()) -> str | None:
        """For this problem, or for its shape at other batch sizes. None if it has a key that no kernel can have."""
        if not all(name.isidentifier() for name in self.fields):
            return None
        listed = ",".join(map(str, batches))
        fields = {**{name: listed or size for name, size in self.batch.items()}, **self.shape}
        return shlex.join(["tilefit", "tune", self.op, *(words({name: value}) for name, value in fields.items())])


class Subjects:
    """Makes each subject once. A race records no operator, so it goes under the first that could have run it."""

    def __init__(self, kernels: Mapping[str, KernelInfo], preferred_op: str | None = None) -> None:
        self._kernels = kernels
        self._preferred_op = preferred_op
        self._made: dict[tuple[str, str, str], Subject] = {}

    def of(self, kernel: str, problem: Fields, op: str | None = None) -> Subject:
        info = self._kernels.get(kernel)
        fields = {**info.facts.defaults, **problem} if info else problem
        operators = info.operators if info else {}
        fitting = [name for name, fixed in operators.items() if all(fields.get(k, v) == v for k, v in fixed.items())]
        if op is None:
            op = self._preferred_op if self._preferred_op in fitting else None
        op = op or next(iter(fitting), kernel)
        spelled = canonical(fields)
        if (op, kernel, spelled) not in self._made:
            batch = info.facts.batch if info else _USUAL_ORDER[0]
            sizes = (batch, *info.facts.sizes) if info else _USUAL_ORDER
            implied = {**info.facts.defaults, **operators.get(op, {})} if info else {}
            ordered = {name: fields[name] for name in (*sizes, *fields) if name is not None and name in fields}
            shown = {
                name: value
                for name, value in ordered.items()
                if implied.get(name) != value or name == batch or (name in sizes and value != 1)
            }
            self._made[op, kernel, spelled] = Subject(
                op=op,
                kernel=kernel,
                fields=ordered,
                key=(kernel, spelled),
                names=frozenset({op, kernel, *fitting}),
                batch={name: value for name, value in shown.items() if name == batch},
                shape={name: value for name, value in shown.items() if name != batch},
            )
        return self._made[op, kernel, spelled]
