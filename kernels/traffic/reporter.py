"""Tells the database which problems this process launches without a race of their own, and how often."""

import threading
from collections import Counter
from collections.abc import Sequence

from tilefit.db.demand import Item, report
from tilefit.db.forking import delaying_forks
from tilefit.db.location import locate
from tilefit.db.records import canonical

from ..core.device import identify
from ..core.layouts import Launched
from .periodic import PeriodicTask

MAX_PENDING = 4096
"""Distinct problems that may wait to be reported. Further ones go uncounted until there is room."""

_MISSES = ("nearest", "heuristic")


class Reporter(PeriodicTask):
    meanwhile = "misses are counted, and reported once it can be written"
    runs_at_exit = True

    def __init__(self, interval: float = 2) -> None:
        super().__init__(interval)

    def __call__(self, launched: Sequence[Launched]) -> None:
        for each in launched:
            if each.source in _MISSES:
                with self._counting:
                    calls = self._pending.get(each, 0)
                    if calls or len(self._pending) < MAX_PENDING:
                        self._pending[each] = calls + 1
                super().__call__(launched)

    def step(self) -> None:
        with self._counting:
            taken = self._pending.copy()
        if not taken:
            return
        calls: Counter[Item] = Counter()
        for each, count in taken.items():
            problem = canonical(each.kernel.stored(each.problem))
            calls[Item(identify(each.device).id, each.kernel.name, problem)] += count
        with delaying_forks():
            report(locate(), calls)
        for each, count in taken.items():
            with self._counting:
                if left := self._pending.pop(each) - count:
                    self._pending[each] = left

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._counting = threading.Lock()
        self._pending: dict[Launched, int] = {}
