"""PostgreSQL as people set it up."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import postgres
import pytest
from results import FACTS, H100, contents, filled, problem, race, with_trials

from tilefit.db import location
from tilefit.db.demand import Item, report
from tilefit.db.lookup import Catalog
from tilefit.db.queue import Queue
from tilefit.db.records import Trial
from tilefit.db.revision import has_tables
from tilefit.db.transfer import merge

pytestmark = pytest.mark.server

ITEMS = [Item(H100, "product", f'{{"m":{m}}}') for m in (1, 10, 100, 2, 20, 200, 3, 30)]
CREATED_WITH = {
    "english": "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'",
    "sql_ascii": "TEMPLATE template0 ENCODING SQL_ASCII",
    "latin1": "TEMPLATE template0 ENCODING LATIN1",
}


@pytest.fixture(params=[*CREATED_WITH, "repeatable read", "pgbouncer"])
def url(request):
    server = postgres.server()
    url = server.new_database(CREATED_WITH.get(request.param, ""))
    if request.param == "repeatable read":
        with server.connect() as connection:
            name = url.rpartition("/")[2]
            connection.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    with server.pooled(url) if request.param == "pgbouncer" else contextlib.nullcontext(url) as url:
        yield url


def test_results_and_the_queue_work_on_any_server(url, database):
    won = race(fields={"dtype": "Ünï"})
    source = filled(database, won)
    assert merge([database], url)["trials"] == 2
    assert contents(url) == contents(source.location)
    assert next(Catalog(url, strict=True).matches(FACTS, problem(dtype="Ünï"), H100)).race == won

    store, failed = filled(url), race(2)
    store.add(with_trials(failed, [Trial(0, {}, "compile_error", None, "é ‘x’")]))
    assert store.searches(race_id=failed.id)[0].trials[0].reason in ("é ‘x’", r"é \u2018x\u2019")

    queue, rounds = Queue(store), 8
    queue.reopen(ITEMS)
    assert sorted(queue.claim(ITEMS, "worker", 600)) == sorted(ITEMS)
    work = [lambda: report(store.location, dict.fromkeys(ITEMS, 1))] * 2 + [lambda: queue.renew("worker", 600)]
    with ThreadPoolExecutor(len(work)) as pool:
        list(pool.map(lambda step: step(), work * rounds))
    assert [entry.calls for entry in queue.entries(H100)] == [2 * rounds] * len(ITEMS)


def test_a_reader_that_began_before_the_database_was_made_finds_it_empty():
    where = location.locate(postgres.server().new_database())
    with contextlib.closing(where.connect(write=False)) as reader:
        reader.execute("SELECT")  # Fixes the moment that it sees.
        filled(where, race())
        assert not has_tables(reader, where)
    with contextlib.closing(where.connect(write=False)) as reader:
        assert has_tables(reader, where)


@pytest.fixture
def store():
    store = filled(postgres.server().new_database())
    report(store.location, dict.fromkeys(ITEMS, 1))
    return store


def test_workers_pass_over_the_rows_of_a_stuck_client(store):
    queue, (held, free, *others) = Queue(store), sorted(ITEMS)
    queue.claim([held], "worker", 600)
    with store.location.connect(write=True) as stuck:
        stuck.execute("UPDATE queue SET calls = 9 WHERE problem IN (%s, %s)", (held.problem, free.problem))
        assert sorted(entry.item for entry in queue.entries(H100, open_among=["product"])) == others
        assert queue.claim(ITEMS, "worker", 600) == others
        queue.renew("worker", 600)
        queue.close({free: None})
        queue.release("worker")
    assert queue.claim(ITEMS, "next", 600) == [free, *others]


def test_the_server_ends_a_reporter_that_stalls_before_its_commit(store, monkeypatch):
    import psycopg

    monkeypatch.setattr(location, "_STUCK_AFTER_S", 0.2)

    def stall(connection):
        monkeypatch.undo()
        report(store.location, dict.fromkeys(ITEMS, 10))

    monkeypatch.setattr(psycopg.Connection, "commit", stall)
    report(store.location, dict.fromkeys(ITEMS, 1))
    assert {entry.calls for entry in Queue(store).entries(H100)} == {11}
