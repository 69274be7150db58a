"""Switches a running process to new winners, once they are compiled."""

from tilefit.db.location import locate
from tilefit.db.lookup import Catalog
from tilefit.db.snapshot import digest_of_races

from ..core.choice import Chooser, current_chooser
from ..core.operator import switch_to
from .periodic import PeriodicTask


class Refresher(PeriodicTask):
    meanwhile = "launches keep their configs until a refresh succeeds"
    _installed: tuple[str, Chooser] | None = None

    def step(self) -> None:
        location = locate()
        digest = digest_of_races(location)
        # Another chooser is that of a first launch or a reload, which may have given up on the database.
        if digest and self._installed != (digest, current_chooser()):
            chooser = Chooser(Catalog(location, strict=True))
            switch_to(chooser)
            self._installed = digest, chooser
