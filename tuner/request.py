"""What the commands and the Python functions share: from selectors to an open session and its jobs."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilefit.db.location import Where, locate
from tilefit.tuner.processes.crew import Crew
from tilefit.tuner.settings import Settings

if TYPE_CHECKING:
    from tilefit.db.fallback import FallbackStore
    from tilefit.tuner.session import Session
    from tilefit.tuner.workloads import Job


class Selectors(NamedTuple):
    """The keywords of `select`."""

    model: Any
    tp: int
    ep: int
    dp: int
    batch_sizes: Sequence[int] | str | None
    quant: str | None
    workload: Any


@dataclass(kw_only=True)
class Request:
    op: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    words: Sequence[str] = ()
    """More fields, as `key=value`."""
    selectors: Selectors
    stale: bool = False
    suite: bool = False
    imports: Sequence[str] = ()
    db: Where = None
    timeout: float | None = None
    made: float = field(default_factory=time.monotonic)

    @contextlib.contextmanager
    def open(self) -> "Iterator[tuple[Session, FallbackStore, list[Job]]]":
        location = locate(self.db)
        with Crew() as crew:
            # Imported only now, while the workers' server imports much the same.
            from tilefit.db.fallback import FallbackStore
            from tilefit.kernels.custom import load_user_kernels
            from tilefit.tuner.session import Session
            from tilefit.tuner.stale import select_stale

            load_user_kernels(self.imports)
            op = getattr(self.op, "__name__", self.op)
            jobs = self._selected(op)
            store = FallbackStore(location)
            with Session(timeout=self.timeout, crew=crew) as session:
                if self.stale or jobs is None:
                    jobs = select_stale(location, session.device, op, jobs)
                try:
                    yield session, store, jobs
                except BaseException:
                    if store.advice:
                        warnings.warn(f"tilefit: {store.advice}", stacklevel=3)
                    raise

    def _selected(self, op: str | None) -> "list[Job] | None":
        """None stands for whatever is stale."""
        from tilefit.tuner.suite import suite_jobs
        from tilefit.tuner.workloads import parse_words, select

        fields = {**self.fields, **parse_words(list(self.words))}
        narrowed = fields or self.selectors.model or self.selectors.workload or self.selectors.batch_sizes
        if not self.suite:
            return select(op, fields, **self.selectors._asdict()) if narrowed or not self.stale else None
        if narrowed:
            raise ValueError("--suite has its own problems, and only an operator's name narrows it")
        return suite_jobs(op)

    def remaining(self, settings: Settings) -> Settings:
        """A budget counts from the moment of the request, so that starting up is part of it."""
        if settings.budget is None:
            return settings
        return replace(settings, budget=settings.budget - (time.monotonic() - self.made))
