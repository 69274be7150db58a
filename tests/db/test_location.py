import traceback
from pathlib import Path
from urllib.parse import quote

import postgres
import pytest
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


@pytest.mark.parametrize(
    "url",
    ["mysql://u:hunter2@h/d", "postgresql:/u:hunter2@h/d", "host=h password=hunter2", "sqlite://", ":memory:"],
)
def test_other_locations_are_refused(url):
    with pytest.raises(ValueError) as refusal:
        locate(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("password", ["hunter2", "hunter2@x", "x/hunter2?y", "x:hunter2#", "hunter2%zz"])
def test_a_password_is_kept_out_of_the_name(password):
    for url in (f"postgres://u:{password}@h:1/d", f"postgresql://u@h:1/d?password={password}"):
        location = locate(url)
        assert str(location) == "postgresql://u@h:1/d"
        assert "hunter2" not in repr(location)
        assert location.secrets == (("password", password),)


@pytest.mark.server
def test_errors_hold_no_password():
    server = postgres.server()
    for url in (server.url("postgres", password="hunter2"), server.url("absent"), server.url("postgres?bad=1")):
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
