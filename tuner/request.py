"""What the commands and the Python functions share: from selectors to an open session and its jobs."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilefit.db.location import Where, locate
from tilefit.tuner.processes.crew import Crew
from tilefit.tuner.settings import Settings

if TYPE_CHECKING:
    from tilefit.db.fallback import FallbackStore
    from tilefit.kernels.core.device import Device
    from tilefit.tuner.service.fleet import Fleet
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
            from tilefit.tuner.session import Session

            jobs_for = self._selection()
            store = FallbackStore(location)
            with Session(timeout=self.timeout, crew=crew) as session, _advising(store):
                yield session, store, jobs_for(session.device)

    @contextlib.contextmanager
    def open_on_ray(
        self, address: str, note: Callable[[str], None]
    ) -> "Iterator[tuple[Fleet, FallbackStore, dict[Device, list[Job]]]]":
        from tilefit.tuner.service.desk import Desk
        from tilefit.tuner.service.fleet import open_fleet
        from tilefit.tuner.session import distinct_races

        jobs_for = self._selection()
        desk = Desk(self.db)
        with open_fleet(address, desk, self.imports, self.timeout, note) as fleet, _advising(desk.store):
            yield fleet, desk.store, {device: distinct_races(jobs_for(device)) for device in fleet.devices}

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

    def _selection(self) -> "Callable[[Device], list[Job]]":
        """Checks the selectors now. Only what is stale depends on the device."""
        from tilefit.kernels.custom import load_user_kernels
        from tilefit.tuner.stale import select_stale

        load_user_kernels(self.imports)
        op = getattr(self.op, "__name__", self.op)
        jobs = self._selected(op)
        return lambda device: select_stale(locate(self.db), device, op, jobs) if self.stale or jobs is None else jobs


@contextlib.contextmanager
def _advising(store: "FallbackStore") -> Iterator[None]:
    """A run that is cut short still says where its results are."""
    try:
        yield
    except BaseException:
        if store.advice:
            warnings.warn(f"tilefit: {store.advice}", stacklevel=5)
        raise
