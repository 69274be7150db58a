import dataclasses

import pytest
from reported import H200, INTERPRETER, KERNELS, benched, raced, read, run

from tilefit.dashboards.comparison import compare, timings_named
from tilefit.db.records import SEPARATED, Cost
from tilefit.db.store import Store
from tilefit.db.transfer import export_lines


@pytest.fixture
def side(tmp_path):
    """The timings of a new database with one benchmark run, whose times are given by batch size."""

    def made(times, changes=None, **run_fields):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite"
        bench = run("bench", "bench", **run_fields)
        Store(path).add([bench, *(row for m, us in times.items() for row in benched(bench, m, us, **changes or {}))])
        return read(path).timings

    return made


def test_verdicts(side):
    found = compare(side({1: 100, 2: 100, 3: 100, 4: 100, 5: 1}), side({1: 120, 2: 104, 3: 102, 4: 80, 6: 1, 7: 1}))
    assert [change.verdict for change in found.changes] == ["slower", "slower", "same", "faster"]
    assert [change.share for change in found.changes] == pytest.approx([0.2, 0.04, 0.02, -0.2])
    assert [change.regresses(0.05) for change in found.changes] == [True, False, False, False]
    assert (found.only_before, found.only_after) == (1, 2)


def test_a_new_timing_method_is_no_regression(database):
    old, new, newer = (run(name, "bench", day=day) for day, name in enumerate(("first", "second", "third")))
    new, newer = (dataclasses.replace(each, versions={**each.versions, "timing": SEPARATED}) for each in (new, newer))
    times = {"first": (old, 10), "second": (new, 13), "third": (newer, 26)}
    Store(database).add([old, new, newer, *(benched(each, 16, us)[0] for each, us in times.values())])
    first, second, third = (timings_named(name, database, KERNELS, None) for name in times)
    assert (compare(first, second).changes, compare(first, second).by_other_method) == ([], 1)
    assert [change.share for change in compare(second + first, third).changes] == [1]


def test_a_wide_spread_is_noise_whatever_the_threshold(side):
    (change,) = compare(side({1: 100}, {"spread": 15}), side({1: 125}, {"spread": 15})).changes
    assert change.verdict == "same" and not change.regresses(0)


def test_a_new_count_of_bytes_leaves_the_problem_the_same(side):
    assert compare(side({1: 100}), side({1: 200}, {"cost": Cost(5)})).changes[0].regresses(0.05)


def test_problems_that_are_stored_alike_are_compared_apart(database):
    first, second = run("first", "bench"), run("second", "bench", day=1)
    times = [(first, 10, 1), (first, 20, 2), (second, 20, 2), (second, 15, 1)]
    Store(database).add([first, second, *(benched(each, 16, us, cost=Cost(size))[0] for each, us, size in times)])
    found = compare(*(timings_named(name, database, KERNELS, None) for name in ("previous", "latest")))
    assert [change.share for change in found.changes] == [0.5, 0]


def test_two_gpus_are_compared_but_never_with_the_interpreter(side):
    assert compare(side({1: 100}), side({1: 50}, device=H200)).changes[0].verdict == "faster"
    with pytest.raises(ValueError, match="A ran on h100 and B on cpu-interpreter"):
        compare(side({1: 100}), side({1: 100}, device=INTERPRETER))


def test_nothing_in_common_is_an_error(side):
    with pytest.raises(ValueError, match="no problem in common"):
        compare(side({1: 100}), side({2: 100}))
    with pytest.raises(ValueError, match="B has no timings"):
        compare(side({1: 100}), [])


def test_a_database_stands_for_each_devices_latest_timings(sample, database):
    later = run("later", day=5)
    Store(database).add([later, raced(later, 16, 30.0)])
    (change,) = compare(read(sample).timings, read(database).timings).changes
    assert (change.before.run_id, change.share) == ("bench-h100", 2)


def test_an_export_is_its_database(sample, tmp_path):
    export_lines(Store(sample, read_only=True), tmp_path / "results.jsonl")
    found = compare(*(timings_named(str(name), None, KERNELS, None) for name in (sample, tmp_path / "results.jsonl")))
    assert [change.share for change in found.changes] == [0] * 5


@pytest.mark.parametrize(
    ("name", "message"),
    [("tune-h", "2 runs start with"), ("other", r"(?s)neither a file nor a run.*bench-h1"), ("a.db", "no database at")],
)
def test_unknown_sides(sample, name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        timings_named(name, sample, KERNELS, None)
