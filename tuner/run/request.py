"""What the commands and the Python functions share: from selectors to an open session and its jobs."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilefit.db.autotuned import is_autotuned
from tilefit.db.location import Where, locate

from ..results import label
from ..settings import Settings
from ..workers.pool import Pool

if TYPE_CHECKING:
    from tilefit.db.fallback import FallbackStore
    from tilefit.kernels.core.device import Device

    from ..autotune.stored import StoredKey
    from ..service.actor_pool import ActorPool
    from ..workloads import Job
    from .session import Session


class Selectors(NamedTuple):
    """The keywords of `select`."""

    model: Any = None
    tp: int = 1
    ep: int = 1
    dp: int = 1
    batch_sizes: Sequence[int] | str | None = None
    quant: str | None = None
    workload: Any = None
    engine: str | None = None

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


@dataclass(kw_only=True)
class Request:
    op: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    words: Sequence[str] = ()
    """More fields, as `key=value`."""
    selectors: Selectors = field(default_factory=Selectors)
    stale: bool = False
    suite: bool = False
    imports: Sequence[str] = ()
    db: Where = None
    timeout: float | None = None
    made: float = field(default_factory=time.monotonic)

    def jobs(self) -> "list[Job]":
        """All that it selects, stale or not."""
        from tilefit.kernels.custom import load_user_kernels

        from ..workloads import parse_words, select
        from ..workloads.suite import suite_jobs

        load_user_kernels(self.imports)
        if not self.suite:
            return select(self._op_name, {**self.fields, **parse_words(self.words)}, **self.selectors._asdict())
        if self._is_narrowed:
            raise ValueError("--suite has its own problems, and only an operator's name narrows it")
        return suite_jobs(self._op_name)

    def job(self, taker: str) -> "Job":
        """The only one that it selects."""
        first, *others = self.jobs()
        if others:
            raise ValueError(
                f"{taker} takes one problem, and these words name {len(others) + 1}; "
                f"write one, as in `{first.op} {label(first)}`"
            )
        return first

    def autotuned_key(self) -> "StoredKey | None":
        """The key that it names, if its operator is a kernel that was tuned under `triton.autotune`."""
        if not is_autotuned(name := self._op_name or ""):
            return None
        from tilefit.kernels.custom import load_user_kernels

        from ..autotune.stored import imported_fingerprints, stored_key
        from ..workloads import parse_words

        load_user_kernels(self.imports)
        # A key's value may be a tuple's text, so commas separate nothing here.
        fields = {**self.fields, **{key: ", ".join(values) for key, values in parse_words(self.words).items()}}
        return stored_key(name, fields, self.db, imported_fingerprints() if self.imports else {})

    @contextlib.contextmanager
    def open(self) -> "Iterator[tuple[Session, FallbackStore, list[Job]]]":
        location = locate(self.db)
        with Pool.for_tuning() as pool:
            # Imported only now, while the workers' server imports much the same.
            from tilefit.db.fallback import FallbackStore

            from .session import Session

            jobs_for = self._selection()
            store = FallbackStore(location)
            with Session(timeout=self.timeout, pool=pool) as session, _advising(store):
                yield session, store, jobs_for(session.device)

    @contextlib.contextmanager
    def open_on_ray(
        self, address: str, note: Callable[[str], None]
    ) -> "Iterator[tuple[ActorPool, FallbackStore, dict[Device, list[Job]]]]":
        from ..service.actor_pool import open_actor_pool
        from ..service.queue_client import QueueClient
        from .session import distinct_races

        jobs_for = self._selection()
        client = QueueClient(self.db)
        with open_actor_pool(address, client, self.imports, self.timeout, note) as actors, _advising(client.store):
            yield actors, client.store, {device: distinct_races(jobs_for(device)) for device in actors.devices}

    def remaining(self, settings: Settings) -> Settings:
        """A budget counts from the moment of the request, so that starting up is part of it."""
        if settings.budget is None:
            return settings
        return replace(settings, budget=settings.budget - (time.monotonic() - self.made))

    @property
    def _op_name(self) -> str | None:
        return getattr(self.op, "__name__", self.op)

    @property
    def _is_narrowed(self) -> bool:
        return bool(self.fields or self.words or self.selectors.given())

    def _selection(self) -> "Callable[[Device], list[Job]]":
        """Checks the selectors now. Only what is stale depends on the device."""
        from tilefit.kernels.custom import load_user_kernels

        from .stale import select_stale

        if not self.stale:
            jobs = self.jobs()
            return lambda device: jobs
        among = None
        if self.suite or self._is_narrowed:
            among = self.jobs()
        else:
            load_user_kernels(self.imports)
        return lambda device: select_stale(locate(self.db), device, self._op_name, among)


@contextlib.contextmanager
def _advising(store: "FallbackStore") -> Iterator[None]:
    """A run that is cut short still says where its results are."""
    try:
        yield
    except BaseException:
        if store.advice:
            warnings.warn(f"tilefit: {store.advice}", stacklevel=5)
        raise
