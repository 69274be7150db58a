"""The current tables. Results are immutable and have the same keys in every database, so a merge is a set union."""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, MetaData, Table, Text

metadata = MetaData()


def _required(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _json(name: str, nullable: bool = False) -> Column[Any]:
    """Canonical JSON. It is text so that both databases compare and keep it byte for byte."""
    return Column(name, Text, nullable=nullable, info={"json": True})


def _reference(name: str, table: str, primary_key: bool = False) -> Column[Any]:
    return Column(name, Text, ForeignKey(f"{table}.id"), nullable=False, primary_key=primary_key)


devices = Table(
    "devices",
    metadata,
    Column("id", Text, primary_key=True),
    _required("name"),
    _required("arch", Integer),
    _required("sm_count", Integer),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    _required("kind"),
    _reference("device_id", "devices"),
    _json("versions"),
    _json("ceilings"),
    _required("created"),
)

races = Table(
    "races",
    metadata,
    Column("id", Text, primary_key=True),
    _reference("run_id", "runs"),
    _required("kernel"),
    _json("problem"),
    _reference("device_id", "devices"),
    _required("triton"),
    _json("evidence"),
    _required("created"),
    Index("races_by_problem", "kernel", "device_id", "problem"),
)

# A search that ended in a race has that race's id.
searches = Table(
    "searches",
    metadata,
    Column("id", Text, primary_key=True),
    _reference("run_id", "runs"),
    _required("kernel"),
    _json("problem"),
)

trials = Table(
    "trials",
    metadata,
    _reference("search_id", "searches", primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("number", Integer),
    _json("config"),
    _required("status"),
    Column("us", Double),
    Column("reason", Text),
    sqlite_with_rowid=False,
)

benchmarks = Table(
    "benchmarks",
    metadata,
    Column("id", Text, primary_key=True),
    _reference("run_id", "runs"),
    _required("op"),
    _required("kernel"),
    _json("problem"),
    _required("role"),
    _required("name"),
    _json("config", nullable=True),
    _required("us", Double),
    _required("spread", Double),
    _required("bytes", BigInteger),
    _required("flops", BigInteger),
    _required("unit"),
)

RESULTS = (devices, runs, races, searches, trials, benchmarks)
"""What is exported and merged. Each table refers only to those before it."""

# Problems that are wanted, and who is tuning them. It refers to no other table, so reporters need rights on it alone.
queue = Table(
    "queue",
    metadata,
    Column("device_id", Text, primary_key=True),
    Column("kernel", Text, primary_key=True),
    Column("problem", Text, primary_key=True),
    _required("calls", Double),
    _required("state"),
    _required("attempts", Integer),
    Column("holder", Text),
    Column("expires", Double),
    Column("reason", Text),
)
