import traceback
from pathlib import Path
from urllib.parse import quote

import postgres
import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict
from results import FACTS, H100, filled, problem, race

from tilefit.db.demand import Item, report
from tilefit.db.errors import DatabaseError
from tilefit.db.location import locate
from tilefit.db.lookup import Catalog
from tilefit.db.store import Store


@pytest.mark.parametrize("name", ["a b/ü.db", "100%?#.sqlite", "x:y@z"])
def test_any_path_will_do(tmp_path, name):
    filled(tmp_path / name, race())
    assert Catalog(tmp_path / name, strict=True).devices() == [H100]
    assert (tmp_path / name).is_file()


def test_sqlite_urls_and_the_home_folder():
    assert locate("sqlite:////data/a.db").path == Path("/data/a.db")
    assert locate("sqlite+pysqlite:///a.db").path == Path.cwd() / "a.db"
    assert locate("~/a.db").path == Path.home() / "a.db"


MISTYPED = """
    mysql://u:hunter2@h/d
    postgresql:/u:hunter2@h/d
    postgresql//u:hunter2@127.0.0.1/d
    postgresql//h/d
    postgresql;//h/d.db
    postgre sql://u:hunter2@h/d
    "postgresql://u:hunter2@h/d"
    jdbc:postgresql://h/d?password=hunter2
    //u:hunter2@h/d
    u:hunter2@db.internal/tilefit.db
    u@db.internal/tilefit
    db.internal:5432/tilefit
    host=h password=hunter2
    host=db.internal dbname=a.db
    Host=h;Password=hunter2
    Driver={PostgreSQL};Uid=u;Pwd=hunter2.x
    Data Source=a.db
    postgresql://u:hunter2/d
    postgresql://u@h/d&password=hunter2
    postgresql://h?password=x@hunter2
    postgresql://u@h/d?password=x&hunter2
    postgresql://u@h/d?password=hunter2%zz
    postgresql://u@h/d?passwrod=hunter2
    postgresql://u:hunter2@[::1/d
    sqlite://
    sqlite://a.db
    sqlite:/a.db
    sqlite//a.db
    sqlite://u:hunter2@h:x/a.db
    sqlite:///file:a.db?uri=true
    :memory:
"""


@pytest.mark.parametrize("name", [line.strip() for line in MISTYPED.strip().splitlines()])
def test_a_mistyped_location_is_refused_without_being_quoted(name):
    with pytest.raises(ValueError) as refusal:
        locate(name)
    assert "hunter2" not in str(refusal.value)


def test_an_odd_name_is_a_file_if_it_looks_like_one_or_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("u:x@h").touch()
    for name in ("results", "tp=8.sqlite", "lr=3/12:30.db", "postgres/a.db", "out//a.db", "./h:5432", "u:x@h"):
        assert locate(name).path == tmp_path / name


@given(st.text("hunter2@/?:#%+ é", min_size=1).filter(lambda text: "%2" not in text and "%e" not in text))
def test_a_password_is_kept_out_of_the_name(password):
    escaped = quote(password, safe="")
    for url in (f"u:{password}@h:1/d", f"u:{escaped}@h:1/d", f"u@h:1/d?password={escaped}"):
        location = locate(f"postgres://{url}")
        assert repr(location) == repr(locate("postgresql://u@h:1/d"))
        assert location.secrets == (("password", password),)


@pytest.mark.parametrize(
    "rest",
    [
        "u:x@h:1/d?application_name=tuner@node7",
        "u@h:1/d?application_name=tuner@node7",
        "u@h/d?password=a+b&sslpassword=c@d&options=-c%20work_mem%3D1MB",
        "u%40corp:x@[::1]:5433/a%20b",
        "h1:1,h2:2/d?target_session_attrs=any",
        "/d?host=/var/run/postgresql",
        "",
    ],
)
def test_a_url_means_what_it_does_to_libpq(rest):
    location = locate(f"postgresql://{rest}")
    assert conninfo_to_dict(location.name) | dict(location.secrets) == conninfo_to_dict(f"postgresql://{rest}")
    assert "password" not in location.name and locate(location.name).name == location.name


@pytest.mark.server
def test_errors_hold_no_password():
    server = postgres.server()
    for url in (server.url("postgres", password="hunter2"), server.url("absent"), server.url("postgres?sslmode=bad")):
        for attempt in (Store, lambda url: Catalog(url, strict=True)):
            with pytest.raises(DatabaseError, match=r"owner@127\.0\.0\.1") as failure:
                attempt(url)
            shown = "".join(traceback.format_exception(failure.value, limit=0))
            assert "hunter2" not in shown and postgres.PASSWORD not in shown


@pytest.mark.server
def test_serving_needs_only_to_read_and_reporting_only_the_queue():
    server, won = postgres.server(), race()
    name = filled(server.new_database(), won).location.name.rpartition("/")[2]
    url = server.url(name, "fleet", quote("p@ss/word", safe=""))
    calls = {Item(H100, "product", "{}"): 1}
    with server.connect(name) as owner:
        owner.execute("CREATE ROLE fleet LOGIN PASSWORD 'p@ss/word'")
        owner.execute("GRANT SELECT ON alembic_version, races TO fleet")
        assert next(Catalog(url, strict=True).matches(FACTS, problem(), H100)).race == won
        with pytest.raises(DatabaseError, match="permission denied"):
            report(locate(url), calls)
        owner.execute("GRANT SELECT, INSERT, UPDATE (calls) ON queue TO fleet")
        report(locate(url), calls)
        report(locate(url), calls)
        assert owner.execute("SELECT calls FROM queue").fetchall() == [(2,)]
