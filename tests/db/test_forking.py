import threading
import warnings

import pytest
from forks import in_forked_child
from postgres import eventually
from results import FACTS, H100, filled, problem, race

from tilefit.db import forking, serving_snapshot
from tilefit.db.forking import delaying_forks
from tilefit.db.location import Location
from tilefit.db.lookup import Catalog


@pytest.fixture(autouse=True)
def long_timeout(monkeypatch):
    monkeypatch.setattr(serving_snapshot, "TIMEOUT_S", 60)


def sources(catalog, sizes):
    with warnings.catch_warnings(action="error"):
        return [next(catalog.matches(FACTS, problem(m), H100)).source for m in sizes]


def test_a_fork_waits_for_a_block_and_for_the_threads_that_it_needs(monkeypatch):
    monkeypatch.setattr(forking, "_MAX_WAIT_S", 60)
    entered, finished = threading.Event(), []

    @delaying_forks()
    def work():
        entered.set()
        eventually(lambda: delaying_forks._forking)
        helper = threading.Thread(target=delaying_forks()(lambda: finished.append("helper")))
        helper.start()
        helper.join()
        finished.append("block")

    threading.Thread(target=work).start()
    entered.wait()
    with delaying_forks():  # It does not wait for its own thread.
        assert in_forked_child(lambda: finished) == ["helper", "block"]


def test_a_child_reads_for_itself_if_the_first_lookup_is_stuck(database, monkeypatch):
    filled(database, race())
    monkeypatch.setattr(forking, "_MAX_WAIT_S", 0.01)
    catalog, connect, stuck, released = Catalog(), Location.connect, threading.Event(), threading.Event()

    def hangs_once(location, write):
        if not stuck.is_set():
            stuck.set()
            released.wait()
        return connect(location, write=write)

    monkeypatch.setattr(Location, "connect", hangs_once)
    first = threading.Thread(target=catalog.devices)
    first.start()
    stuck.wait()
    try:
        assert in_forked_child(lambda: sources(catalog, [16])) == ["user"]
    finally:
        released.set()
        first.join()


def test_a_child_finishes_reading_a_large_database(database, monkeypatch):
    filled(database, *map(race, range(1, 20)))
    monkeypatch.setattr(serving_snapshot, "_MAX_READ_AT_ONCE", 2)
    monkeypatch.setattr(serving_snapshot, "_LOAD_DELAY_S", 3600)
    catalog = Catalog()
    assert sources(catalog, [1]) == ["user"]

    def look_up():
        serving_snapshot._LOAD_DELAY_S = 0
        found = sources(catalog, [2])
        eventually(lambda: not catalog._read()["user"]._is_loading)
        database.unlink()
        return found + sources(catalog, range(3, 20))

    assert in_forked_child(look_up) == ["user"] * 18


FORK_IN_A_FIRST_LAUNCH = """
import os, signal, threading, time, torch
from tilefit.db.location import Location
from tilefit.kernels import shuffle_rows

def launch():
    return shuffle_rows(torch.eye(2).half(), torch.tensor([1, 0], dtype=torch.int32), (2, 2)).tolist()

def slowly(location, write):
    reading.set()
    time.sleep(0.2)
    return connect(location, write=write)

connect, Location.connect, reading = Location.connect, slowly, threading.Event()
threading.Thread(target=launch).start()
reading.wait()
if not os.fork():
    signal.alarm(60)
    print(launch(), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_child_can_launch_after_a_fork_in_another_threads_first_launch(python, database):
    filled(database, race())
    assert python("-c", FORK_IN_A_FIRST_LAUNCH, TRITON_INTERPRET="1") == "[[0.0, 1.0], [1.0, 0.0]]\n"
