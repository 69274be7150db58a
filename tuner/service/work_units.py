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
    buffer = _ResultBuffer(catalog)
    for result in session.tune(jobs, buffer, settings):
        item = items[result.op, *result.problem.values()]
        yield Finished(item, result, buffer.records.pop((item.kernel, item.problem), []))


class _ResultBuffer:
    """Stands in for the session's store, which is given one problem's results at a time, after their run."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.records: dict[tuple[str, str], list[Record]] = {}

    def catalog(self) -> Catalog:
        return self._catalog

    def add(self, records: Iterable[Record]) -> None:
        records = list(records)
        result = next(each for each in records if not isinstance(each, Run))
        self.records.setdefault((result.kernel, canonical(result.problem)), []).extend(records)
