"""A work unit: some batch sizes of one weight shape, tuned together so that each can start from another's winner.

A work unit touches no database. Its results go to the holder of the lease, who may be on another host.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilefit.db.demand import Item
from tilefit.db.lookup import Catalog
from tilefit.db.records import DeviceId, Run, canonical
from tilefit.db.tables import Record

from ..results import Tuned
from ..run.session import Session, race_key
from ..settings import Settings
from ..workloads import Job


class Finished(NamedTuple):
    item: Item
    result: Tuned
    records: Sequence[Record]


def item_of(job: Job, device: DeviceId) -> Item:
    return Item(device, *race_key(job))


def run_work_unit(session: Session, jobs: Sequence[Job], settings: Settings, catalog: Catalog) -> Iterator[Finished]:
    items = {(job.op, *job.problem): item_of(job, session.device.id) for job in jobs}
    buffer = _ResultBuffer(session.device.id, catalog)
    for result in session.tune(jobs, buffer, settings):
        item = items[result.op, *result.problem.values()]
        yield Finished(item, result, buffer.take(item))


class _ResultBuffer:
    """Stands in for the session's store."""

    def __init__(self, device: DeviceId, catalog: Catalog) -> None:
        self._catalog = catalog
        self._device = device
        self._runs: dict[str, Run] = {}
        self._results: dict[Item, list[Record]] = {}

    def catalog(self) -> Catalog:
        return self._catalog

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Run):
                self._runs[record.id] = record
            else:
                item = Item(self._device, record.kernel, canonical(record.problem))
                self._results.setdefault(item, []).append(record)

    def take(self, item: Item) -> list[Record]:
        results = self._results.pop(item, [])
        return [*self._runs.values(), *results] if results else []
