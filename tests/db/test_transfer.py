import contextlib
import dataclasses
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from results import FACTS, H100, RUN, benchmark, contents, filled, problem, race, with_trials

from tilefit.cli import main
from tilefit.db.distill import distill
from tilefit.db.lookup import Catalog
from tilefit.db.records import Run, Trial, now
from tilefit.db.store import Store
from tilefit.db.transfer import export_lines, merge


@pytest.fixture
def db(capsys):
    """Runs `tilefit db`, and returns its exit code and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["db", *map(str, arguments)])
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def exported(tmp_path):
    source = filled(tmp_path / "source.sqlite", race(1), race(2, fields={"dtype": "Ünï"}), race(3, kernel="Zed"))
    source.add([benchmark(), benchmark(config={"BLOCK": 8})])
    export_lines(source, tmp_path / "source.jsonl")
    return tmp_path / "source.jsonl"


def test_an_export_survives_either_database_byte_for_byte(where, exported, tmp_path, db):
    code, output = db("import", exported, "--db", where, "--json")
    assert (code, json.loads(output)["added"]["trials"]) == (0, 6)
    assert contents(where) == contents(exported.with_suffix(".sqlite"))
    assert "Added 0 races, 0 trials" in db("import", exported, "--db", where)[1]
    assert db("export", tmp_path / "again.jsonl", "--db", where)[0] == 0
    assert (tmp_path / "again.jsonl").read_bytes() == exported.read_bytes()


def test_an_export_may_pass_through_an_editor(exported, database):
    exported.write_bytes(b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n\r\n") + exported.read_bytes())
    merge([exported], database)
    assert contents(database) == contents(exported.with_suffix(".sqlite"))


def test_merging_is_idempotent_and_independent_of_order(where, tmp_path):
    shared = race(1)
    sources = [where, tmp_path / "b.sqlite", tmp_path / "c.sqlite"]
    for source in sources:
        filled(source, shared, race(2))
    outcomes = []
    for number, order in enumerate(itertools.permutations(sources)):
        target = tmp_path / f"{number}.sqlite"
        merge(order, target)
        assert not any(merge([*order, target], target).values())
        outcomes.append((contents(target), list(Catalog(target, strict=True).matches(FACTS, problem(2), H100))))
    assert len(outcomes[0][0][2]) == 4
    assert all(outcome == outcomes[0] for outcome in outcomes)


DAMAGE = {
    "cut off": lambda text: text[: text.rindex('{"table"')],
    "above this line is cut off": lambda text: text[: text.rindex('{"table"')] + text,
    "line 17: it is not JSON": lambda text: text[:-60],
    "finite number": lambda text: text.replace('"us": 2.5', '"us": NaN'),
    "lacks 'role'": lambda text: text.replace('"role"', '"part"'),
    "does not hold": lambda text: text.replace('"run_id": "run", "op"', '"run_id": "gone", "id": "new", "op"'),
    "at least one SM": lambda text: text.replace("h100:90:132", "h100:90:0"),
    "not those of its id": lambda text: text.replace('"sm_count": 132', '"sm_count": 4'),
    "could be measured": lambda text: text.replace('"us": 2.5', '"us": 1e-320'),
    "64-bit integer": lambda text: text.replace('"n": 4096', '"n": NaN'),
    "name of an operator": lambda text: text.replace('"Zed"', '"--import=marker.py"'),
    "version 2": lambda text: text.replace('"version": 1', '"version": 2'),
    "neither": lambda text: "m,n,k\n1,2,3\n",
}


def test_a_failed_import_changes_nothing(where, exported, tmp_path, db):
    filled(where, race(9))
    before, damaged = contents(where), tmp_path / "damaged.jsonl"
    for message, damage in DAMAGE.items():
        damaged.write_text(damage(exported.read_text()))
        code, output = db("import", exported, damaged, "--db", where)
        assert code == 2 and message in output
        assert contents(where) == before


def test_a_failed_merge_changes_nothing(where, exported, tmp_path, db):
    filled(where, race(9))
    before, source = contents(where), exported.with_suffix(".sqlite")
    with contextlib.closing(sqlite3.connect(source, isolation_level=None)) as connection:
        connection.execute("UPDATE benchmarks SET us = 'fast'")
    assert db("merge", tmp_path / "absent.sqlite", "--db", where)[0] == 2
    code, output = db("merge", source, "--db", where)
    assert code == 1 and "benchmarks row" in output
    assert contents(where) == before


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_import_changes_nothing(where, tmp_path, ending):
    filled(where, race(9))
    before, source, pipe = contents(where), filled(tmp_path / "large.sqlite", race(1)), tmp_path / "pipe"
    source.add(with_trials(race(2), [Trial(number, {}, "ok", 1.0) for number in range(2000)]))
    export_lines(source, tmp_path / "large.jsonl")
    os.mkfifo(pipe)
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from tilefit.db.transfer import merge; merge(sys.argv[1:2], sys.argv[2])"
    )
    command = [sys.executable, "-c", code, pipe, where]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as importer, pipe.open("wb") as feed:
        # This is more than a pipe holds, so once it is taken the races are in the open transaction.
        feed.write((tmp_path / "large.jsonl").read_bytes())
        feed.flush()
        importer.send_signal(ending)
        assert importer.wait() == -ending
    assert contents(where) == before


def test_a_winners_file_keeps_what_any_lookup_could_prefer(where, tmp_path, db):
    kept = [race(day=1), race(day=2, triton="3.9.0"), race(day=3, fingerprint="next"), race(32, day=4)]
    filled(where, race(day=0), *kept).add([benchmark()])
    target = tmp_path / "image/winners.sqlite"
    assert db("export", "--out", target, "--db", where)[0] == 0
    assert contents(target) == ([H100], [RUN], kept, [], [])
    assert list(target.parent.iterdir()) == [target]


def test_the_shipped_file_keeps_the_current_winners_and_the_latest_benchmarks(database):
    kept, later = [race(day=1), race(32, day=2)], Run(kind="bench", device=H100, versions={})
    latest = benchmark(run_id=later.id)
    filled(database, race(day=5, fingerprint="old"), race(kernel="gone"), *kept).add([later, benchmark(), latest])
    target = database.with_name("shipped.sqlite")
    options = {"keep": lambda record: record.kernel == FACTS.name, "trials_of": lambda each: each == kept[1]}
    distill([database], target, kernels={FACTS.name: FACTS}, benchmarks=True, **options)
    _, _, races, searches, benchmarks = contents(target)
    assert (races, [search.id for search in searches], benchmarks) == (kept, [kept[1].id], [latest])


def test_an_export_never_replaces_a_working_database(database, exported, db):
    filled(database, race())
    before = contents(database)
    assert db("export", database, "--db", exported.with_suffix(".sqlite"))[0] == 2
    assert db("export", database)[0] == db("export", database.with_suffix(".csv"))[0] == db("export")[0] == 2
    assert contents(database) == before


def test_an_export_that_was_tuned_into_is_replaced_only_once_merged(database, tmp_path, db):
    filled(database, race(1))
    target = tmp_path / "winners.sqlite"
    assert db("export", target)[0] == 0
    filled(target, race(2), race(3))
    before = contents(target)
    code, output = db("export", target)
    assert (code, contents(target)) == (2, before) and "2 of its results would be lost" in output
    assert db("merge", target)[0] == db("export", target)[0] == 0
    assert contents(target)[2] == before[2]


@pytest.mark.parametrize("name", ["winners.sqlite", "results.jsonl"])
def test_an_export_keeps_an_old_file_that_holds_more(database, tmp_path, db, name):
    target = tmp_path / name
    for day in (0, 1):
        filled(database, race(day=day))
        assert "backup" not in json.loads(db("export", target, "--json")[1])
    for old in (target.read_bytes(), b'{"format": "tilefit-traffic", "version": 1}'):
        target.write_bytes(old)
        code, output = db("export", target, "--json", "--db", filled(tmp_path / "other.sqlite", race(2)).location)
        assert code == 0 and Path(json.loads(output)["backup"]).read_bytes() == old != target.read_bytes()


def test_an_export_leaves_another_programs_database_alone(database, tmp_path, db):
    filled(database, race())
    sqlite3.connect(tmp_path / "notes.db").execute("CREATE TABLE notes (text)").connection.close()
    code, output = db("export", tmp_path / "notes.db")
    assert code == 2 and "not a tilefit database" in output


def test_moving_results_needs_no_recent_sqlite(exported, database, tmp_path, db, monkeypatch):
    connect, statements = sqlite3.connect, []

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    assert "Added 3 races, 6 trials, 2 benchmarks" in db("import", exported)[1]
    assert "Wrote 3 races" in db("export", tmp_path / "winners.sqlite")[1]
    assert "Added 3 races" in db("merge", tmp_path / "winners.sqlite", "--db", tmp_path / "merged.sqlite")[1]
    ours = "\n".join(each for each in statements if "alembic_version" not in each)  # Alembic asks for the version.
    assert "INSERT INTO races" in ours and "RETURNING" not in ours and "VACUUM INTO" not in ours
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    assert "needs SQLite 3.24" in db("import", exported)[1]


def test_pruning_drops_only_old_trials(where, db):
    recent = dataclasses.replace(RUN, id="recent", created=now())
    old, new = race(1), race(2, run_id=recent.id, day=1)
    store = filled(where, old)
    store.add([recent, benchmark()])
    store.add(with_trials(new))
    assert "Would remove 2 trials" in db("prune", "--older-than", "1h", "--dry-run", "--db", where)[1]
    assert db("prune", "--older-than", "soon", "--db", where)[0] == 2
    assert "Removed 2 trials" in db("prune", "--older-than", "1h", "--db", where)[1]
    assert ([search.id for search in store.searches()], store.races()) == ([new.id], [old, new])
    assert len(store.benchmarks()) == 1


def test_upgrade_creates_the_database(where, db):
    assert "Created" in db("upgrade", "--db", where)[1]
    assert "up to date" in db("upgrade", "--db", where)[1]
    assert Store(where, read_only=True).has_tables
