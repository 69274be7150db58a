import json

from reported import benched, raced, run

from tilefit.db.store import Store


def test_listed_ids_and_aliases_are_those_that_compare_takes(tilefit, database):
    tune, bench, empty = run("tune"), run("bench", "bench", day=1), run("empty", day=2)
    timed = [raced(tune, 16, 10.0), raced(tune, 32, 12.0), *benched(bench, 16, 10.0, ("peer", "torch", 30.0))]
    Store(database).add([empty, bench, tune, *timed])
    listed = json.loads(tilefit("db list --json").out)
    assert [(each["id"], each["kind"], each["problems"]) for each in listed] == [
        ("tune", "tune", 2),
        ("bench", "bench", 1),
        ("empty", "tune", 0),
    ]
    assert [" ".join(line.split()) for line in tilefit("db list").out.splitlines()[2:]] == [
        "tune 2026-01-01 00:00 tune h100 3.6.0 2 previous",
        "bench 2026-01-02 00:00 bench h100 3.6.0 1 latest",
        "empty 2026-01-03 00:00 tune h100 3.6.0 0",
    ]


def test_listing_creates_nothing(tilefit, database):
    assert json.loads(tilefit("db list --json").out) == []
    assert "There are no runs" in tilefit("db list").err
    assert "there is no database at" in tilefit("db list --db typo.sqlite", code=2).err
    assert not list(database.parent.iterdir())
