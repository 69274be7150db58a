"""Where a run's results go."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from tilefit.db.lookup import Catalog
from tilefit.db.records import Benchmark, Race, Run, SearchLog


class ResultStore(Protocol):
    """`tilefit.db.fallback.FallbackStore` is one."""

    def catalog(self) -> Catalog: ...

    def add(self, records: Iterable[Run | Race | SearchLog | Benchmark]) -> None:
        """Commits them together. A record may come again."""


class RunLog(NamedTuple):
    store: ResultStore
    run: Run

    def add(self, records: Iterable[Race | SearchLog | Benchmark]) -> None:
        """The run goes in with its results, so one that has none leaves no trace."""
        self.store.add([self.run, *records])
