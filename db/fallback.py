"""Keeps a tuner's results when its database will not take them."""

import contextlib
import shlex
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from .errors import DatabaseError, SetupError
from .location import Where, locate
from .lookup import Catalog
from .records import Run, new_id, now
from .store import Store
from .tables import Record
from .transfer import merge

_RETRY_AFTER_S = 60


class FallbackStore:
    """Writes to the database if it can, else to a local file, which it merges in if the database comes back."""

    def __init__(self, where: Where = None) -> None:
        self.location = locate(where)
        self._store: Store | None = None
        self._spare: Store | None = None
        self._runs: dict[str, Run] = {}
        self._cause: DatabaseError | None = None
        self._retry_at = 0.0
        try:
            self._store = Store(self.location)
        except SetupError:
            raise
        except DatabaseError as error:
            self._rest(error)

    @property
    def advice(self) -> str | None:
        """What to tell the user, if results are waiting in the local file."""
        if self._spare is None:
            return None
        command = shlex.join(["tilefit", "db", "merge", str(self._spare.location), "--db", str(self.location)])
        return f"{self._cause}\nThe results are safe in {self._spare.location}. Add them later with:\n  {command}"

    def catalog(self) -> Catalog:
        """What is tuned already, as far as the database can be read."""
        if self._store is not None:
            with contextlib.suppress(DatabaseError):
                return Catalog(self.location, strict=True)
        return Catalog.of([])

    def add(self, records: Iterable[Record]) -> None:
        records = list(records)
        self._runs |= {record.id: record for record in records if isinstance(record, Run)}
        used = {record.run_id for record in records if not isinstance(record, Run)}
        whole = [*(self._runs[run_id] for run_id in used if run_id in self._runs), *records]
        if time.monotonic() >= self._retry_at:
            try:
                return self.catch_up().add(whole)
            except DatabaseError as error:
                self._rest(error)
        if any(not isinstance(record, Run) for record in records):
            self._spare = self._spare or _new_spare()
            self._spare.add(whole)

    def catch_up(self) -> Store:
        """The database, once it holds what was waiting. Raises DatabaseError while it is still away."""
        self._store = self._store or Store(self.location)
        if self._spare is not None:
            merge([self._spare.location], self.location)
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._spare.location}{suffix}").unlink(missing_ok=True)
            self._spare = None
        self._retry_at = 0.0
        return self._store

    def _rest(self, cause: DatabaseError) -> None:
        """Each attempt may take a whole timeout, during which the GPU idles."""
        self._cause = cause
        self._retry_at = time.monotonic() + _RETRY_AFTER_S


def _new_spare() -> Store:
    name = f"unsaved-{now():%Y%m%d-%H%M%S}-{new_id()[:8]}.sqlite"
    try:
        return Store(platformdirs.user_data_path("tilefit") / name)
    except DatabaseError:
        return Store(Path(tempfile.gettempdir(), name))
