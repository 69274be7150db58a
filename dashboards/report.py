"""A report, in each of its formats."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from . import frames, page, text
from .gaps import Need, needs
from .page.data import PageData
from .page.inputs import PageInputs
from .results import Results
from .subjects import Subject


@dataclass(frozen=True)
class Report:
    results: Results
    wanted: Sequence[Subject] = ()
    """The problems that a device should have tuned."""
    flags: str = ""
    """The `--db` and `--import` that every command in the report must repeat."""

    def html(self, inputs: PageInputs | None = None) -> str:
        data = PageData(self.results, inputs or PageInputs()).build(self._needs())
        return page.as_html(data | {"flags": self.flags})

    def markdown(self, table: str | None = None) -> str:
        names = [table] if table else ["benchmarks", "winners", "coverage"]
        return text.as_markdown({name: self._frame(name) for name in names})

    def csv(self, table: str | None = None) -> str:
        return text.as_csv(self._frame(table or "winners"))

    def _needs(self) -> list[Need]:
        return needs(self.results, self.wanted, alone=self.results.selection is not None)

    def _frame(self, name: str) -> pd.DataFrame:
        if name == "coverage":
            found = frames.coverage(self.results, self._needs())
            return found.assign(command=found["command"] + f" {self.flags}".rstrip())
        return {"winners": frames.winners, "trials": frames.trials, "benchmarks": frames.benchmarks}[name](self.results)
