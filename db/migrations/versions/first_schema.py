"""Devices, runs, races, searches with their trials, benchmarks and the queue."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    op.create_table(
        "devices",
        *_required(sa.Text, "id", "name"),
        *_required(sa.Integer, "arch", "sm_count"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "runs",
        *_required(sa.Text, "id", "kind", "device_id", "versions", "ceilings", "created"),
        sa.PrimaryKeyConstraint("id"),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"]),
    )
    op.create_table(
        "races",
        *_required(sa.Text, "id", "run_id", "kernel", "problem", "device_id", "triton", "evidence", "created"),
        sa.PrimaryKeyConstraint("id"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"]),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"]),
    )
    op.create_index("races_by_problem", "races", ["kernel", "device_id", "problem"])
    op.create_table(
        "searches",
        *_required(sa.Text, "id", "run_id", "kernel", "problem"),
        sa.PrimaryKeyConstraint("id"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"]),
    )
    op.create_table(
        "trials",
        *_required(sa.Text, "search_id"),
        *_required(sa.Integer, "position", "number"),
        *_required(sa.Text, "config", "status"),
        sa.Column("us", sa.Double),
        sa.Column("reason", sa.Text),
        sa.PrimaryKeyConstraint("search_id", "position"),
        sa.ForeignKeyConstraint(["search_id"], ["searches.id"]),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "benchmarks",
        *_required(sa.Text, "id", "run_id", "op", "kernel", "problem", "role", "name"),
        sa.Column("config", sa.Text),
        *_required(sa.Double, "us", "spread"),
        *_required(sa.BigInteger, "bytes", "flops"),
        *_required(sa.Text, "unit"),
        sa.PrimaryKeyConstraint("id"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"]),
    )
    op.create_table(
        "queue",
        *_required(sa.Text, "device_id", "kernel", "problem"),
        *_required(sa.Double, "calls"),
        *_required(sa.Text, "state"),
        *_required(sa.Integer, "attempts"),
        sa.Column("holder", sa.Text),
        sa.Column("expires", sa.Double),
        sa.Column("reason", sa.Text),
        sa.PrimaryKeyConstraint("device_id", "kernel", "problem"),
    )
