"""The database's side of a work unit: what is tuned already, leases, and where results go."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence

from tilefit.db.demand import Item
from tilefit.db.errors import DatabaseError
from tilefit.db.fallback import FallbackStore
from tilefit.db.location import Where
from tilefit.db.lookup import Catalog
from tilefit.db.queue import Queue
from tilefit.db.records import new_id
from tilefit.db.snapshot import digest_of_races

from .work_units import Finished

LEASE_S = 30
_RENEWALS_PER_LEASE = 6


class QueueClient:
    """Threads may share it."""

    def __init__(self, where: Where) -> None:
        self.store = FallbackStore(where)
        self._lock = threading.Lock()
        self._catalog: tuple[str | None, Catalog] | None = None

    def queue(self) -> Queue:
        """Raises DatabaseError while the database is away."""
        with self._lock:
            return Queue(self.store.catch_up())

    def catalog(self) -> Catalog:
        """Read anew if there are new races. Raises DatabaseError while the database is away."""
        with self._lock:
            digest = digest_of_races(self.store.location)
            if self._catalog is None or self._catalog[0] != digest:
                self._catalog = digest, Catalog(self.store.location, strict=True)
            return self._catalog[1]

    def catalog_if_any(self) -> Catalog:
        try:
            return self.catalog()
        except DatabaseError:
            return Catalog.of([])

    def keep(self, finished: Finished) -> None:
        """For results that have no lease to go with, since the database is away."""
        with self._lock:
            self.store.add(finished.records)

    @contextlib.contextmanager
    def lease(self, items: Iterable[Item]) -> Iterator["Lease"]:
        """Holds those of the items that are free, and gives back the ones that the block does not finish."""
        queue, holder = self.queue(), f"{socket.gethostname()}:{os.getpid()}:{new_id()[:8]}"
        lease = Lease(self, queue, holder, queue.claim(items, holder, LEASE_S))
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(LEASE_S / _RENEWALS_PER_LEASE):
                with contextlib.suppress(DatabaseError):
                    queue.renew(holder, LEASE_S)

        threading.Thread(target=renew, name="tilefit-lease", daemon=True).start()
        try:
            yield lease
        finally:
            ended.set()
            if lease.held:
                with contextlib.suppress(DatabaseError):  # It runs out by itself.
                    queue.release(holder)

    @contextlib.contextmanager
    def lease_if_any(self, items: Sequence[Item]) -> Iterator["Lease"]:
        """For problems that a user named: they are taken whatever their state, and unleased if the database is away."""
        with contextlib.ExitStack() as stack:
            try:
                self.queue().reopen(items)
                lease = stack.enter_context(self.lease(items))
            except DatabaseError:
                lease = Lease(self, None, "", items)
            yield lease


class Lease:
    def __init__(self, client: QueueClient, queue: Queue | None, holder: str, items: Iterable[Item]) -> None:
        self.held = set(items)
        self._client = client
        self._queue = queue
        self._holder = holder

    def finish(self, finished: Finished) -> bool:
        """Stores a problem's results. False if the lease ran out and another worker has the problem now."""
        if self._queue is not None:
            try:
                is_ours = self._queue.finish(finished.item, self._holder, finished.records, finished.result.error)
                self.held.discard(finished.item)
                return is_ours
            except DatabaseError:
                self._queue = None  # Each further attempt could take a whole timeout.
        self._client.keep(finished)
        return True
