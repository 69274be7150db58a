"""`tilefit db`: listing, moving, trimming and migrating results."""

import re
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefit.db.location import locate
from tilefit.db.records import now, recency

from ..options import AsJson, Database
from ..output import note, print_json, print_table

if TYPE_CHECKING:
    from tilefit.db.store import Store

_DAYS = {"h": 1 / 24, "d": 1, "w": 7}

app = typer.Typer(
    name="db", no_args_is_help=True, help="List runs, or upgrade, export, import, merge or prune a database."
)


@app.command("list")
def list_(db: Database = None, as_json: AsJson = False) -> None:
    """List your runs, the latest last, with the ids that `tilefit compare` takes."""
    from tilefit.db.store import Store

    location = locate(db)
    runs = _runs_of(Store(location, read_only=True)) if db or not location.is_missing else []
    if as_json:
        print_json(runs)
    elif runs:
        _print_runs(runs)
    else:
        note(f"There are no runs in {location}; `tilefit tune` and `tilefit bench` store theirs there.")


def _runs_of(store: "Store") -> list[dict[str, Any]]:
    problems = Counter(race.run_id for race in store.races())
    problems.update(each.run_id for each in store.benchmarks() if each.role == "tuned")
    return [
        {"id": run.id, "created": run.created.isoformat(), "kind": run.kind, "device": run.device.name}
        | {"versions": dict(run.versions), "problems": problems[run.id]}
        for run in sorted(store.runs(), key=lambda run: recency(run.created))
    ]


def _print_runs(runs: list[dict[str, Any]]) -> None:
    timed = [run["id"] for run in reversed(runs) if run["problems"]]
    aliases = dict(zip(timed, ("latest", "previous"), strict=False))
    rows = (
        (
            *(run["id"], run["created"][:16].replace("T", " "), run["kind"], run["device"]),
            *(run["versions"].get("triton"), run["problems"], aliases.get(run["id"], "")),
        )
        for run in runs
    )
    print_table(("id", "started, UTC", "kind", "device", "Triton", "problems", "alias"), rows, numeric=["problems"])


@app.command()
def upgrade(db: Database = None, as_json: AsJson = False) -> None:
    """Create the database or bring it to this release's schema. An SQLite file is backed up first."""
    from tilefit.db.database import Database as Opened

    location = locate(db)
    done = Opened(location).upgrade()
    if done.before is None:
        summary = f"Created {location} with schema {done.after}."
    elif done.before == done.after:
        summary = f"{location} is up to date, with schema {done.after}."
    else:
        summary = f"Upgraded {location} from schema {done.before} to {done.after}."
        summary += f" The old file is at {done.backup}." if done.backup else ""
    _report(as_json, summary, database=location, **done._asdict())


@app.command()
def export(
    file: Annotated[
        Path | None,
        typer.Argument(help="A .jsonl file gets every result, sorted. A .sqlite file gets the winners only."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The same as FILE.")] = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Write the database as diffable JSON Lines, or its winners as a small SQLite file for a container image."""
    from tilefit.db.export import export as write
    from tilefit.db.store import Store

    named = file or out
    if named is None or (file and out):
        raise ValueError("name one file to write, as in `tilefit db export results.jsonl`")
    target = named.expanduser()
    unit, count, backup = write(Store(db, read_only=True), target)
    summary = f"Wrote {count:,} {unit} to {target}."
    summary += f" The old file held what this database lacks, and is at {backup}." if backup else ""
    _report(as_json, summary, file=target, **{unit: count}, **({"backup": backup} if backup else {}))


@app.command("import")
def import_(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="What `tilefit db export` wrote.")],
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Add exported results to the database: all of them, or none."""
    merge(files, db, as_json)


@app.command()
def merge(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Paths or URLs. They are only read.")],
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Add other databases' results to the database. Neither their order nor a repeat changes the outcome."""
    from tilefit.db import transfer

    if not all(source.strip() for source in sources):
        raise ValueError("a source's name is empty")
    location = locate(db)
    gained = transfer.merge(sources, location)
    counts = ", ".join(f"{gained[table]:,} {table}" for table in ("races", "trials", "benchmarks"))
    _report(as_json, f"Added {counts} to {location}.", database=location, added=gained)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="In hours, days or weeks: 12h, 30d, 2w.")] = "30d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the trials, and remove nothing.")] = False,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Remove old trials. Races, and so winners, stay, and so do benchmarks."""
    from tilefit.db import prune as pruning
    from tilefit.db.store import Store

    before = now() - _age(older_than)
    store = Store(db, create=False)
    count = pruning.prune(store, before, dry_run=dry_run)
    summary = f"{'Would remove' if dry_run else 'Removed'} {count:,} trials from {store.location}."
    _report(as_json, summary, database=store.location, trials=count)


def _age(text: str) -> timedelta:
    age = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) *(h|d|w|hours?|days?|weeks?)?", text.strip().lower())
    if age is None:
        raise ValueError(f"--older-than must be an age such as 12h, 30d or 2w, got {text!r}")
    return timedelta(days=float(age[1]) * _DAYS[(age[2] or "d")[0]])


def _report(as_json: bool, summary: str, **facts: object) -> None:
    if as_json:
        print_json(facts)
    else:
        print(summary)
