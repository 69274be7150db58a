"""What launches know of the databases."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tilefit.db.records import DeviceId, Fields, KernelFacts, Race


class Match(NamedTuple):
    race: Race
    source: Literal["user", "shipped", "nearest"]
    stale: bool


class Catalog:
    """One reading of the user's database and the shipped one."""

    def __init__(self, location: str | None, *, shipped: bool = True) -> None:
        self.location = location
        self.shipped = shipped

    @classmethod
    def from_environment(cls) -> "Catalog":
        return cls(None)

    def matches(self, kernel: KernelFacts, problem: Fields, device: DeviceId) -> Iterator[Match]:
        """Races for this problem, preferred first, then those of the nearest problems."""
        return iter(())

    def has_raced(self, kernel: KernelFacts, variant: str, device: DeviceId) -> bool:
        """Whether the variant was a finalist under this Triton release on this architecture."""
        return False
