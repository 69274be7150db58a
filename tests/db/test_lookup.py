import dataclasses
import sqlite3
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from postgres import eventually
from results import FACTS, H100, filled, problem, race

from tilefit.db import location, serving_snapshot
from tilefit.db.lookup import Catalog
from tilefit.db.preference import preferred
from tilefit.db.records import INTERPRETER_NAME, DeviceId
from tilefit.db.snapshot import digest_of_races

H200, H20, A100 = DeviceId("h200", 90, 132), DeviceId("h20", 90, 78), DeviceId("a100", 80, 108)


def found(races, wanted, device=H100, facts=FACTS):
    return [match.race for match in Catalog.of(races).matches(facts, wanted, device)]


def test_a_stored_race_is_found(where):
    won = race()
    filled(where, won)
    catalog = Catalog(where, strict=True)
    assert list(catalog.matches(FACTS, problem(), H100)) == [(won, "user", False)]
    assert list(catalog.matches(FACTS, problem(12), H100)) == [(won, "nearest", False)]
    assert catalog.devices() == [H100]


def test_fresh_then_the_users_then_the_newest(database, tmp_path, monkeypatch):
    user = [race(day=2, triton="3.6.1"), race(day=1), race(day=5, triton="3.7.0"), race(day=4, fingerprint="old")]
    shipped = [race(day=3), race(day=6, fingerprint="old"), user[1]]
    filled(database, *user)
    monkeypatch.setattr(location, "SHIPPED", filled(tmp_path / "shipped.sqlite", *shipped).location.path)

    matches = list(Catalog(shipped=True, strict=True).matches(FACTS, problem(), H100))
    assert matches == [
        (user[0], "user", False),
        (user[1], "user", False),
        (shipped[0], "shipped", False),
        (user[2], "user", True),
        (user[3], "user", True),
        (shipped[1], "shipped", True),
    ]
    assert preferred(user, shipped, {FACTS.name: FACTS}) == matches[:1]
    assert {match.source for match in Catalog(strict=True).matches(FACTS, problem(), H100)} == {"user"}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(24, [32, 16]), (17, [32, 16]), (32, [32, 64, 16]), (8, [16]), (7, []), (200, []), (9000, [512]), (0, [])],
)
def test_batch_sizes_within_reach(wanted, expected):
    races = [race(m) for m in (16, 32, 64, 512)]
    assert [each.problem["m"] for each in found(races, problem(wanted))] == expected


def test_batch_then_sizes_by_ratio_then_devices():
    races = [
        race(32),
        race(fields={"n": 7168}),
        race(fields={"n": 2048}),
        race(fields={"n": 1024, "k": 1024}),
        race(device=H200),
        race(8, device=H200),
        race(device=H20),
    ]
    strangers = [
        race(device=A100),
        race(device=DeviceId(INTERPRETER_NAME, 0, 4)),
        race(fields={"dtype": "int8"}),
        race(fields={"bias": True}),
        race(fields={"from_a_later_release": 1}),
        race(kernel="other"),
    ]
    assert found(strangers + races[::-1], problem()) == races
    assert found(races, problem(), DeviceId(INTERPRETER_NAME, 0, 4)) == []


def test_another_shapes_decode_winner_does_not_serve_a_prefill():
    decode, prefill = race(1, fields={"n": 4000}), race(1024, fields={"n": 512})
    assert found([decode, prefill], problem(8192)) == [prefill]


@pytest.mark.parametrize("fields", [{}, {"n": 4000}])
def test_a_decode_race_serves_larger_decodes_but_no_prefill(fields):
    decode = race(16, fields=fields)
    assert [found([decode], problem(m)) for m in (256, 512, 65536)] == [[decode], [], []]
    assert found([race(8192, fields=fields)], problem(16)) == []


def test_an_absent_field_means_its_default():
    old = race(problem={"n": 4096, "k": 4096, "dtype": "fp8"})
    facts = dataclasses.replace(FACTS, defaults={"bias": False, "m": 16})
    assert list(Catalog.of([old]).matches(facts, problem(), H100)) == [(old, "user", False)]


def test_a_kernel_without_a_batch_size():
    facts = dataclasses.replace(FACTS, batch=None)
    same, other = race(), race(fields={"n": 8})
    assert found([other, race(32), same], problem(), facts=facts) == [same, other]


def test_a_variant_is_proven_for_a_release_and_an_architecture():
    catalog = Catalog.of([race(variants=("portable", "gluon")), race(triton="3.9.0")])
    assert catalog.has_raced(FACTS, "gluon", H200)
    assert not catalog.has_raced(FACTS, "gluon", A100)
    assert not catalog.has_raced(dataclasses.replace(FACTS, triton="3.9.1"), "gluon", H100)


@given(st.sets(st.tuples(st.integers(1, 300), st.sampled_from([64, 128, 512])), max_size=12), st.integers(1, 600))
def test_the_first_match_is_what_a_plain_scan_finds(tuned, m):
    races = found([race(each, fields={"n": n}) for each, n in tuned], problem(m, n=128))
    same = sorted(each for each, n in tuned if n == 128)
    reachable = [each for each in same if m <= each <= 2 * m] + [each for each in same[::-1] if m / 2 <= each < m]
    reachable += [each for each in same[-1:] if each < m < 512]
    assert [each.problem["m"] for each in races if each.problem["n"] == 128][:1] == reachable[:1]
    assert len({each.id for each in races}) == len(races)


@pytest.mark.parametrize("column", ["problem", "evidence", "created", "device_id"])
def test_a_damaged_row_costs_only_itself(database, column):
    good, bad = race(16), race(32)
    filled(database, good, bad)
    shape = '{"dtype":"fp8","k":4096,"m":%s,"n":%s}'
    texts = ["", "null", "[" * 5000, "a\tb\nc", "__import__('os')", shape % ('"32"', 1), shape % (32, "NaN"), b"\xff"]
    for value in [*texts, shape % ("9" * 5000, 1), '{"finalists":[[{"variant":[]},1,1,""]]}', 1.5]:
        with sqlite3.connect(database) as connection:
            connection.execute(f"UPDATE races SET {column} = ? WHERE id = ?", (value, bad.id))
        connection.close()
        assert [match.race for match in Catalog(strict=True).matches(FACTS, problem(24), H100)] == [good]


def test_only_a_named_database_is_missed(monkeypatch, tmp_path):
    with pytest.warns(UserWarning, match="does not exist"):
        assert Catalog().devices() == []
    monkeypatch.delenv("TILEFIT_DB")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        assert Catalog().devices() == []
    assert list(tmp_path.iterdir()) == []


def test_a_lookup_needs_no_sqlalchemy(where, python):
    filled(where, race())
    code = (
        "import sys; from tilefit.db import demand, lookup; print(lookup.Catalog(strict=True).devices(), *sys.modules)"
    )
    output = python("-c", code, TILEFIT_DB=where)
    assert "h100" in output
    assert "sqlalchemy" not in output


@pytest.mark.parametrize("delay", [0, 3600])
def test_a_large_database_answers_alike_while_it_loads_and_after(where, monkeypatch, delay):
    monkeypatch.setattr(serving_snapshot, "_MAX_READ_AT_ONCE", 2)
    monkeypatch.setattr(serving_snapshot, "TIMEOUT_S", 60)
    monkeypatch.setattr(serving_snapshot, "_LOAD_DELAY_S", delay)
    races = [race(day=1), race(variants=("portable", "gluon")), race(32), race(fields={"n": 8})]
    filled(where, *races)
    catalog = Catalog(where)
    assert catalog.devices() == [H100]
    if not delay:
        eventually(lambda: not catalog._read()["user"]._is_loading)
        monkeypatch.delattr(location.Location, "connect")
    assert [match.race for match in catalog.matches(FACTS, problem(), H100)] == races
    assert catalog.has_raced(FACTS, "gluon", H100)
    assert not catalog.has_raced(dataclasses.replace(FACTS, triton="3.9.0"), "gluon", H100)


def test_prompt_answers_do_not_use_up_the_timeout(database, monkeypatch):
    monkeypatch.setattr(serving_snapshot, "_MAX_READ_AT_ONCE", 2)
    monkeypatch.setattr(serving_snapshot, "_LOAD_DELAY_S", 3600)
    monkeypatch.setattr(serving_snapshot, "_SLOW_ANSWER_S", 30)
    monkeypatch.setattr(serving_snapshot, "TIMEOUT_S", 60)
    filled(database, *map(race, range(1, 20)))
    catalog = Catalog()
    assert {next(catalog.matches(FACTS, problem(m), H100)).source for m in range(1, 20)} == {"user"}
    assert catalog._read()["user"]._seconds_left == 60


def test_the_digest_tells_as_many_other_races_apart(where, tmp_path):
    old, new, shared = race(1, day=2), race(1, day=1), race(2, day=3)
    digest = digest_of_races(filled(where, old).location)
    assert digest == digest_of_races(filled(where).location) != digest_of_races(filled(where, new).location)
    files = [filled(tmp_path / name, *races) for name, races in {"a": (old, shared), "b": (new, shared)}.items()]
    assert len({digest_of_races(each.location) for each in files}) == 2
