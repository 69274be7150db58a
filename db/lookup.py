"""What launches know of the databases."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from . import location as locations
from .errors import DatabaseError
from .forking import fork_safe_lock
from .location import Where, locate, uses_shipped
from .neighbours import Neighbourhood
from .preference import Match, is_stale, preference
from .records import DeviceId, Fields, KernelFacts, Race, minor_version
from .serving_snapshot import ServingSnapshot
from .snapshot import Snapshot, read_snapshot

_Snapshots = dict[Literal["shipped", "user"], Snapshot]

_first_reading = fork_safe_lock()


class Catalog:
    """One reading of the user's database and the shipped one, made at the first question.

    A launch must go on, so a database that is unusable or slow costs one warning and counts as empty. A `strict`
    catalog reads at once, waits as long as it takes and raises DatabaseError; to it a missing database is empty.
    """

    def __init__(self, location: Where = None, *, shipped: bool | None = None, strict: bool = False) -> None:
        self.location = location
        self.shipped = uses_shipped() if shipped is None else shipped
        self._snapshots: _Snapshots | None = None
        self._troubles: list[str] = []
        self._neighbourhoods: dict[tuple[Any, ...], Neighbourhood] = {}
        self._raced: dict[tuple[Any, ...], bool] = {}
        if strict:
            self._snapshots = {"shipped": self._read_shipped(), "user": read_snapshot(locate(location))}

    @classmethod
    def of(cls, races: Iterable[Race], *, shipped: bool | None = None) -> "Catalog":
        """With these races in the place of the user's database."""
        catalog = cls(shipped=shipped)
        catalog._snapshots = {"shipped": catalog._read_shipped(), "user": Snapshot(races)}
        return catalog

    def excerpt(self, kernel: str) -> "Catalog":
        """One kernel's races in a strict catalog, as one that can be pickled and sent to another host."""
        catalog = Catalog(shipped=self.shipped)
        catalog._snapshots = {origin: snapshot.excerpt(kernel) for origin, snapshot in self._read().items()}
        return catalog

    def devices(self) -> list[DeviceId]:
        """Those that have a race."""
        return sorted({device for snapshot in self._read().values() for _, device in snapshot.problems})

    def matches(self, kernel: KernelFacts, problem: Fields, device: DeviceId) -> Iterator[Match]:
        """Races for this problem, preferred first, then the preferred one of each of the nearest problems."""
        for each in self._relatives(kernel, device):
            for is_exact, spellings in self._neighbourhood(kernel, each).around(problem):
                ranked = self._ranked(kernel, each, spellings)
                if is_exact and each == device:
                    yield from ranked
                elif ranked:
                    yield ranked[0]._replace(source="nearest")

    def has_raced(self, kernel: KernelFacts, variant: str, device: DeviceId) -> bool:
        """Whether the variant's present source was a finalist under this Triton release on this architecture."""
        release, fingerprint = minor_version(kernel.triton), kernel.fingerprints[variant]
        key = kernel.name, variant, fingerprint, release, device.arch
        if key not in self._raced:
            self._raced[key] = any(
                (finalist.config.get("variant"), finalist.fingerprint) == (variant, fingerprint)
                for snapshot in self._read().values()
                for each in self._relatives(kernel, device)
                for race in snapshot.mentioning((kernel.name, each), release, fingerprint)
                if minor_version(race.triton) == release
                for finalist in race.finalists
            )
        return self._raced[key]

    def _ranked(self, kernel: KernelFacts, device: DeviceId, spellings: list[str]) -> list[Match]:
        matches = (
            Match(race, origin, is_stale(race, kernel, shipped=origin == "shipped"))
            for origin, snapshot in self._read().items()
            for problem in spellings
            for race in snapshot.races((kernel.name, device), problem)
        )
        # A race that is in both databases counts once, where it stands best.
        found = {match.race.id: match for match in sorted(matches, key=preference)}
        return sorted(found.values(), key=preference, reverse=True)

    def _relatives(self, kernel: KernelFacts, device: DeviceId) -> list[DeviceId]:
        """The devices of this architecture that have races of the kernel: itself, then by SM count."""
        found = {
            each
            for snapshot in self._read().values()
            for name, each in snapshot.problems
            if name == kernel.name and each.arch == device.arch
        }
        return sorted(found, key=lambda each: (each != device, abs(each.sm_count - device.sm_count), each))

    def _neighbourhood(self, kernel: KernelFacts, device: DeviceId) -> Neighbourhood:
        key = kernel.name, kernel.batch, kernel.sizes, tuple(kernel.defaults.items()), device
        if key not in self._neighbourhoods:
            problems = (snapshot.problems.get((kernel.name, device), ()) for snapshot in self._read().values())
            self._neighbourhoods[key] = Neighbourhood(kernel, itertools.chain(*problems))
        return self._neighbourhoods[key]

    def _read(self) -> _Snapshots:
        if self._snapshots is None:
            with _first_reading:
                self._snapshots = self._snapshots or {
                    "shipped": self._or_nothing(self._read_shipped),
                    "user": self._or_nothing(lambda: ServingSnapshot(locate(self.location), self._troubles.append)),
                }
        # Only now, since a process may have made warnings raise, and must not read again because of that.
        with contextlib.suppress(IndexError):
            while self._troubles:
                trouble = self._troubles.pop()
                warnings.warn(f"tilefit: {trouble}; launches go on without it until reload()", stacklevel=2)
        return self._snapshots

    def _or_nothing(self, read: Callable[[], Snapshot]) -> Snapshot:
        try:
            return read()
        except (DatabaseError, ValueError) as error:
            self._troubles.append(str(error))
            return Snapshot()

    def _read_shipped(self) -> Snapshot:
        return read_snapshot(locate(locations.SHIPPED)) if self.shipped else Snapshot()
