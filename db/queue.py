"""The problems that are wanted on each kind of device, and who holds a lease on which.

A problem is `open` until it is `done` or has `failed`. A worker claims open problems and renews its lease while it
works; when a lease runs out, another may claim them. Leases go by the database's clock, so hosts need not agree.
Workers pass over rows that another transaction holds, since its client may be stuck.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from . import rows
from .demand import Item
from .models import queue
from .records import DeviceId
from .store import Store
from .tables import Record

MAX_ATTEMPTS = 3
"""A problem that has lost this many workers is probably what kills them."""

_UNIX_EPOCH_JULIAN_DAY = 2440587.5
# What SKIP LOCKED would leave, without taking locks that would make other workers skip these rows.
_IS_UNLOCKED = sa.text("NOT EXISTS (SELECT FROM pg_locks WHERE transactionid = queue.xmax)")


class Entry(NamedTuple):
    item: Item
    calls: float
    state: str


class Queue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._now: sa.ColumnElement[Any]
        if store.location.path is None:
            self._now = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)
        else:
            self._now = (sa.func.julianday("now", type_=sa.Double) - _UNIX_EPOCH_JULIAN_DAY) * 86400
        self._is_free = sa.or_(queue.c.holder.is_(None), queue.c.expires < self._now)

    def reopen(self, items: Iterable[Item]) -> None:
        """Asks for these problems, even those that were done or had failed. Leases that are held stay."""
        fresh = {"state": "open", "attempts": 0, "reason": None}
        upsert = self._database.insert(queue).on_conflict_do_update(index_elements=list(queue.primary_key), set_=fresh)
        if values := [{**_key(item), "calls": 0, **fresh} for item in sorted(items)]:
            with self._database.transaction(write=True, brief=True) as connection:
                connection.execute(upsert, values)

    def entries(
        self, device: DeviceId, *, open_among: Iterable[str] | None = None, limit: int | None = None
    ) -> list[Entry]:
        """Most called first. With `open_among`, only what is open, free and of one of these kernels."""
        query = sa.select(queue).where(queue.c.device_id == rows.device_key(device))
        if open_among is not None:
            query = query.where(queue.c.state == "open", self._is_free, queue.c.kernel.in_(list(open_among)))
            if self._store.location.path is None:
                query = query.where(_IS_UNLOCKED)
        found = []
        with self._database.transaction(write=False) as connection:
            for row in connection.execute(query.order_by(queue.c.calls.desc()).limit(limit)):
                with contextlib.suppress(*rows.MALFORMED):
                    item = Item(device, rows.label(row.kernel), rows.text(row.problem))
                    found.append(Entry(item, rows.amount(row.calls), row.state))
        return found

    def claim(self, items: Iterable[Item], holder: str, seconds: float) -> list[Item]:
        """Takes a lease on those of the items that are open and free, and returns them."""
        claimed = []
        with self._database.transaction(write=True, brief=True) as connection:
            for item in sorted(items):
                available = _update_unlocked(_is(item), queue.c.state == "open", self._is_free)
                lease = available.where(queue.c.attempts < MAX_ATTEMPTS).values(
                    holder=holder, expires=self._now + seconds, attempts=queue.c.attempts + 1
                )
                if connection.execute(lease).rowcount:
                    claimed.append(item)
                else:
                    reason = f"{MAX_ATTEMPTS} workers were lost while tuning it"
                    exhausted = available.where(queue.c.attempts >= MAX_ATTEMPTS)
                    connection.execute(exhausted.values(_closed(reason)))
        return claimed

    def renew(self, holder: str, seconds: float) -> None:
        self._update_held(holder, expires=self._now + seconds)

    def release(self, holder: str) -> None:
        """Frees what the holder has not finished. Only a lease that runs out counts as an attempt."""
        self._update_held(holder, holder=None, attempts=queue.c.attempts - 1)

    def finish(self, item: Item, holder: str, records: Sequence[Record] = (), failure: str | None = None) -> bool:
        """Stores a problem's results and closes it, both or neither. False if the lease has passed to another."""
        close = sa.update(queue).where(_is(item), queue.c.holder == holder)
        with self._database.transaction(write=True, brief=True) as connection:
            if not connection.execute(close.values(_closed(failure))).rowcount:
                return False
            self._store.add_within(connection, records)
        return True

    def close(self, failures: Mapping[Item, str | None]) -> None:
        """Ends free problems without tuning them: as failed, with the reason, or as done, with None."""
        with self._database.transaction(write=True, brief=True) as connection:
            for item in sorted(failures):
                connection.execute(_update_unlocked(_is(item), self._is_free).values(_closed(failures[item])))

    def _update_held(self, name: str, /, **values: Any) -> None:
        with self._database.transaction(write=True, brief=True) as connection:
            connection.execute(_update_unlocked(queue.c.holder == name).values(values))


def _update_unlocked(*conditions: sa.ColumnElement[bool]) -> sa.Update:
    unlocked = sa.select(*queue.primary_key).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    return sa.update(queue).where(sa.tuple_(*queue.primary_key).in_(unlocked))


def _key(item: Item) -> dict[str, str]:
    return {"device_id": rows.device_key(item.device), "kernel": item.kernel, "problem": item.problem}


def _closed(failure: str | None) -> dict[str, str | None]:
    return {"state": "done" if failure is None else "failed", "holder": None, "reason": rows.storable(failure)}


def _is(item: Item) -> sa.ColumnElement[bool]:
    return sa.and_(*(queue.c[name] == value for name, value in _key(item).items()))
