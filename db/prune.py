"""Drops old trials. Races, and so winners, are never dropped."""

import contextlib
from datetime import datetime

import sqlalchemy as sa

from . import models, rows
from .store import Store


def prune(store: Store, before: datetime, *, dry_run: bool = False) -> int:
    """Removes the trials of runs that began before a moment, and returns how many."""
    if not store.has_tables:
        return 0
    old_runs = sa.select(models.runs.c.id).where(models.runs.c.created < rows.timestamp(before))
    is_old = models.searches.c.run_id.in_(old_runs)
    belongs = models.trials.c.search_id.in_(sa.select(models.searches.c.id).where(is_old))
    with store.database.transaction(write=not dry_run) as connection:
        if dry_run:
            return connection.scalar(sa.select(sa.func.count()).where(belongs)) or 0
        count = connection.execute(sa.delete(models.trials).where(belongs)).rowcount
        connection.execute(sa.delete(models.searches).where(is_old))
    if count and store.location.path is not None:
        with store.location.reporting("compact"), contextlib.closing(store.location.connect(write=True)) as file:
            file.execute("VACUUM")
    return count
