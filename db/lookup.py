"""What launches know of the databases."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tilefit.db import location as locations
from tilefit.db.errors import DatabaseError
from tilefit.db.location import Where, locate, uses_shipped
from tilefit.db.neighbours import Neighbourhood, Origin
from tilefit.db.preference import Match
from tilefit.db.records import DeviceId, Fields, KernelFacts, Race, canonical, minor_version
from tilefit.db.snapshot import Snapshot, race_on, read_snapshot, snapshot_of

_PATIENCE_S = 1.5
"""Leaves room for the rest of a first lookup within the 2 s that a serving process may be held up."""


class Catalog:
    """One reading of the user's database and the shipped one, made at the first question.

    A launch must go on, so a database that is unusable or slow costs one warning and counts as empty. A `strict`
    catalog reads at once, waits as long as it takes and raises DatabaseError; to it a missing database is empty.
    """

    def __init__(self, location: Where = None, *, shipped: bool | None = None, strict: bool = False) -> None:
        self.location = location
        self.shipped = uses_shipped() if shipped is None else shipped
        self._lock = threading.Lock()
        self._snapshots: dict[Origin, Snapshot] | None = None
        self._neighbourhoods: dict[tuple[Any, ...], Neighbourhood] = {}
        self._raced: dict[tuple[Any, ...], bool] = {}
        if strict:
            self._snapshots = {"user": read_snapshot(locate(location)) or {}, "shipped": self._read_shipped()}

    @classmethod
    def from_environment(cls) -> "Catalog":
        return cls()

    @classmethod
    def of(cls, races: Iterable[Race], *, shipped: bool | None = None) -> "Catalog":
        """With these races in the place of the user's database."""
        catalog = cls(shipped=shipped)
        catalog._snapshots = {"user": snapshot_of(races), "shipped": catalog._read_shipped()}
        return catalog

    def devices(self) -> list[DeviceId]:
        """Those that have a race."""
        return sorted({device for snapshot in self._read().values() for _, device in snapshot})

    def matches(self, kernel: KernelFacts, problem: Fields, device: DeviceId) -> Iterator[Match]:
        """Races for this problem, preferred first, then those of the nearest problems."""
        for each in self._relatives(kernel, device):
            neighbourhood = self._neighbourhood(kernel, each)
            exact = neighbourhood.exact(kernel, problem)
            if each == device:
                yield from exact
            elif exact:
                yield exact[0]._replace(source="nearest")
            for match in neighbourhood.nearest(kernel, problem):
                yield match._replace(source="nearest")

    def has_raced(self, kernel: KernelFacts, variant: str, device: DeviceId) -> bool:
        """Whether the variant was a finalist under this Triton release on this architecture."""
        release = minor_version(kernel.triton)
        key = kernel.name, variant, release, device.arch
        if key not in self._raced:
            quoted = canonical({"variant": variant})[1:-1]
            candidates = (
                race_on(line, kernel.name, each)
                for each in self._relatives(kernel, device)
                for text in self._texts(kernel, each).values()
                for line in text.split("\n")
                if quoted in line and f"\t{release}" in line  # Spares decoding the races that cannot qualify.
            )
            self._raced[key] = any(
                finalist.config.get("variant") == variant
                for race in candidates
                if race and minor_version(race.triton) == release
                for finalist in race.finalists
            )
        return self._raced[key]

    def _relatives(self, kernel: KernelFacts, device: DeviceId) -> list[DeviceId]:
        """The devices of this architecture that have races of the kernel: itself, then by SM count."""
        found = {
            each
            for snapshot in self._read().values()
            for name, each in snapshot
            if name == kernel.name and each.arch == device.arch
        }
        return sorted(found, key=lambda each: (each != device, abs(each.sm_count - device.sm_count), each))

    def _texts(self, kernel: KernelFacts, device: DeviceId) -> dict[Origin, str]:
        key = kernel.name, device
        return {origin: snapshot[key] for origin, snapshot in self._read().items() if key in snapshot}

    def _neighbourhood(self, kernel: KernelFacts, device: DeviceId) -> Neighbourhood:
        key = kernel.name, kernel.batch, kernel.sizes, tuple(kernel.defaults.items()), device
        if key not in self._neighbourhoods:
            self._neighbourhoods[key] = Neighbourhood(kernel, device, self._texts(kernel, device))
        return self._neighbourhoods[key]

    def _read(self) -> dict[Origin, Snapshot]:
        with self._lock:
            if self._snapshots is not None:
                return self._snapshots
            outcome: list[Snapshot | str] = []
            # No timeout bounds a frozen server or a hung mount, so the reader is a thread that can be left behind.
            reader = threading.Thread(
                target=lambda: outcome.append(self._read_user()), name="tilefit-read", daemon=True
            )
            reader.start()
            reader.join(_PATIENCE_S)
            user = outcome[0] if outcome else self._silence()
            self._snapshots = snapshots = {"user": {} if isinstance(user, str) else user, "shipped": {}}
            troubles = [user] if isinstance(user, str) else []
            try:
                snapshots["shipped"] = self._read_shipped()
            except DatabaseError as error:
                troubles.append(str(error))
        for trouble in troubles:
            warnings.warn(f"tilefit: {trouble}; launches go on without it until reload()", stacklevel=2)
        return snapshots

    def _read_user(self) -> Snapshot | str:
        """The races, or why there are none."""
        try:
            location = locate(self.location)
            snapshot = read_snapshot(location)
            if snapshot is None and not location.is_default:
                return f"the database {location} {'does not exist' if location.is_missing else 'is empty'}"
        except (DatabaseError, ValueError, MemoryError) as error:
            return str(error)
        return snapshot or {}

    def _silence(self) -> str:
        return f"the database {locate(self.location)} is locked or did not answer within {_PATIENCE_S} s"

    def _read_shipped(self) -> Snapshot:
        return (self.shipped and read_snapshot(locate(locations.SHIPPED))) or {}
