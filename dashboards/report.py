"""A report, in each of its formats."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from . import frames, page, text
from .gaps import Need, needs
from .results import Results
from .subjects import Subject


@dataclass(frozen=True)
class Report:
    results: Results
    wanted: Sequence[Subject] = ()
    """The problems that a device should have tuned."""
    selectors: str = ""
    """The command-line words that named them, if any did. Coverage is then of these problems alone."""

    def html(self) -> str:
        return page.as_html(self.results, self._needs(), self.selectors)

    def markdown(self, table: str | None = None) -> str:
        names = [table] if table else ["benchmarks", "winners", "coverage"]
        return text.as_markdown({name: self._frame(name) for name in names})

    def csv(self, table: str | None = None) -> str:
        return text.as_csv(self._frame(table or "winners"))

    def _needs(self) -> list[Need]:
        return needs(self.results, self.wanted, alone=bool(self.selectors))

    def _frame(self, name: str) -> pd.DataFrame:
        if name == "coverage":
            return frames.coverage(self.results, self._needs())
        return {"winners": frames.winners, "trials": frames.trials, "benchmarks": frames.benchmarks}[name](self.results)
