"""Which schema a database has."""

from typing import Any

from .errors import SetupError
from .location import Location

REVISIONS = ("0001",)
"""Every released Alembic revision, oldest first."""

# Alone, to_regclass finds a table made after a reader's snapshot, whose rows that reader cannot see, and misses one
# made while a writer waited for a lock. Reading pg_class obeys the snapshot, and first refreshes the cache of names.
_HAS_VERSION_TABLE = "SELECT 1 FROM pg_catalog.pg_class WHERE oid = to_regclass('alembic_version')"


def revision_of(connection: Any, location: Location) -> str | None:
    """None for a database that is still empty. Refuses a newer schema and another program's file."""
    if location.path is None:
        if not connection.execute(_HAS_VERSION_TABLE).fetchall():
            return None
    else:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not tables:
            return None
        if "alembic_version" not in tables:
            raise location.error("use", "it is not a tilefit database", SetupError)
    (found,) = connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    if found not in REVISIONS:
        raise location.error(
            "use",
            f"its schema is {found!r} and this tilefit knows up to {REVISIONS[-1]!r}, so a newer release or another "
            "program wrote it; upgrade tilefit",
            SetupError,
        )
    return str(found)


def has_tables(connection: Any, location: Location) -> bool:
    """For those who never migrate, and so refuse an older schema too."""
    found = revision_of(connection, location)
    if found not in (None, REVISIONS[-1]):
        reason = f"its schema {found!r} is older than {REVISIONS[-1]!r}; run `tilefit db upgrade`"
        raise location.error("use", reason, SetupError)
    return found is not None
