from concurrent.futures import ThreadPoolExecutor

import pytest
from results import H100, benchmark, filled, race

from tilefit.db.demand import Item, report
from tilefit.db.errors import DatabaseError
from tilefit.db.queue import MAX_ATTEMPTS, Queue

ITEMS = [Item(H100, "product", f'{{"m":{m}}}') for m in range(1, 9)]
LONG, EXPIRED = 600, -1


@pytest.fixture
def store(where):
    store = filled(where)
    report(store.location, dict.fromkeys(ITEMS, 1))
    return store


@pytest.fixture
def queue(store):
    return Queue(store)


def test_counts_add_up_by_device(store, queue):
    report(store.location, {ITEMS[3]: 5, ITEMS[3]._replace(device=H100._replace(name="h200")): 50})
    assert [(entry.item, entry.calls) for entry in queue.entries(H100, limit=1)] == [(ITEMS[3], 6)]


def test_each_problem_goes_to_one_claimant(queue):
    with ThreadPoolExecutor(4) as pool:
        claims = pool.map(lambda number: queue.claim(ITEMS[number:] + ITEMS[:number], f"w{number}", LONG), range(4))
    assert sorted(item for claim in claims for item in claim) == ITEMS
    assert queue.entries(H100, open_among=["product"]) == []


def test_a_lost_workers_problem_is_run_again_and_stored_once(store, queue):
    late, timely = race(), race()
    assert queue.claim(ITEMS[:1], "lost", EXPIRED) == queue.claim(ITEMS[:1], "next", LONG) == ITEMS[:1]
    assert not queue.finish(ITEMS[0], "lost", [late])
    assert queue.finish(ITEMS[0], "next", [timely])
    assert queue.claim(ITEMS[:1], "third", LONG) == []
    assert store.races() == [timely]


def test_a_renewed_lease_holds(queue):
    queue.claim(ITEMS, "first", EXPIRED)
    queue.renew("first", LONG)
    assert queue.claim(ITEMS, "second", LONG) == []


def test_a_problem_stays_open_if_its_results_are_not_stored(queue):
    queue.claim(ITEMS, "worker", LONG)
    with pytest.raises(DatabaseError):
        queue.finish(ITEMS[0], "worker", [benchmark(run_id="unknown")])
    assert {entry.state for entry in queue.entries(H100)} == {"open"}


def test_a_problem_that_keeps_losing_workers_fails_until_reopened(queue):
    for _ in range(MAX_ATTEMPTS):
        assert queue.claim(ITEMS[:1], "stopped", LONG)
        queue.release("stopped")
        assert queue.claim(ITEMS[:1], "lost", EXPIRED)
    assert queue.claim(ITEMS[:1], "worker", LONG) == []
    assert [entry.item for entry in queue.entries(H100) if entry.state == "failed"] == ITEMS[:1]
    queue.reopen(ITEMS[:1])
    assert queue.claim(ITEMS[:1], "worker", LONG)
