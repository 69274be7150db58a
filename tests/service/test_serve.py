import contextlib
import os
import subprocess
import sys

import postgres
import pytest
import served  # noqa: F401
import sqlalchemy as sa
from postgres import eventually

from tilefit.db import models
from tilefit.db.demand import Item, report
from tilefit.db.queue import Queue
from tilefit.db.records import canonical
from tilefit.db.store import Store
from tilefit.kernels.core.device import identify
from tilefit.tuner.run.session import Session
from tilefit.tuner.service.contention import contention
from tilefit.tuner.service.queue_client import QueueClient
from tilefit.tuner.service.serving import QueueTuner
from tilefit.tuner.settings import Settings

SERVE = [sys.executable, "-m", "tilefit.cli", "serve", "--import", "served"]

SERVING = """
import sys, time, torch
from served import double
from tilefit.kernels.core.operator import observers

sources = []
observers.append(lambda launched: sources.append(launched[0].source))
x = torch.randn(3, 8, device=sys.argv[1])
while "user" not in sources:
    assert torch.equal(double(x), x + x)
    time.sleep(0.1)
print(*dict.fromkeys(sources))
"""


@pytest.fixture
def start(tmp_path):
    """Starts a process, which ends with the test, and gives it a function `log` for its output so far."""
    with contextlib.ExitStack() as stack:

        def run(name, command, **variables):
            log = tmp_path / f"{name}.log"
            with log.open("w") as output:
                process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.log = log.read_text
            return process

        yield run


@pytest.fixture
def item(device):
    return lambda m, k=8: Item(identify(device).id, "double", canonical({"m": m, "k": k}))


def tuned(store):
    return sorted((race.problem["m"], race.problem["k"]) for race in store.races())


def test_a_miss_is_tuned_by_serve_and_then_used(start, device):
    """Nothing has made the database yet when the first miss is counted."""
    serving = start("serving", [sys.executable, "-c", SERVING, str(device)], TILEFIT_REPORT="1", TILEFIT_REFRESH="0.5s")
    eventually(lambda: "has not been made yet" in serving.log() or serving.poll())
    serve = start("serve", SERVE)
    assert serving.wait(200) == 0
    assert "heuristic user" in serving.log()
    serve.terminate()
    assert serve.wait() == 0
    assert "tuned double m=3 k=8" in serve.log()
    assert tuned(Store()) == [(3, 8)]


@pytest.mark.server
@pytest.mark.slow
def test_servers_share_the_work_through_an_outage_and_a_death(start, item, tmp_path):
    server = postgres.server()
    url = server.new_database()
    store, gates, serves = Store(url), {}, {}
    for name in ("first", "second"):
        gates[name] = tmp_path / f"{name}-1"
        gates[name].touch()
        serves[name] = start(name, [*SERVE, "--db", url], SERVED_GATE=str(tmp_path / name))
    report(store.location, {item(m, k): m for m in (1, 2) for k in (8, 16)})
    eventually(lambda: all(gate.read_text() for gate in gates.values()), 200)
    assert tuned(store) == [(2, 8), (2, 16)]

    serves["second"].kill()
    with server.stopped():
        gates["first"].unlink()
        eventually(lambda: "Waiting for the database" in serves["first"].log())
    with store.database.transaction(write=True) as connection:
        connection.execute(sa.update(models.queue).values(expires=0))  # As half a minute would.
    eventually(lambda: {entry.state for entry in Queue(store).entries(item(1).device)} == {"done"})

    assert tuned(store) == [(1, 8), (1, 16), (2, 8), (2, 16)]
    assert "tilefit db merge" in serves["first"].log()
    assert postgres.PASSWORD not in serves["first"].log()
    assert not list(tmp_path.glob("tilefit/*"))


def test_value_goes_first_and_rows_are_only_data(item, tmp_path):
    store, marker, notes = Store(), tmp_path / "evaluated", []
    code = f"open({str(marker)!r}, 'w')"
    nonsense = [item(1)._replace(problem=code), item(code), item("1,2"), item(-1), item(2**30, 2**30), item([1])]
    unknown = [item(1)._replace(kernel=name) for name in ("unloaded", "os.system")]
    strangers = [*unknown, item(1)._replace(device=item(1).device._replace(name="other"))]
    wanted = {item(1): 1, item(1, 16): 1000, item(100, 4): 20, item(96, 4): 10}
    report(store.location, wanted | dict.fromkeys(nonsense + strangers, 5))

    with Session() as session:
        results = list(QueueTuner(session, QueueClient(None), Settings(), notes.append).run(once=True))

    assert [(each.problem["m"], each.problem["k"]) for each in results] == [(1, 16), (100, 4), (1, 8)]
    states = {entry.item: entry.state for entry in Queue(store).entries(item(1).device)}
    assert states == dict.fromkeys(wanted, "done") | dict.fromkeys(nonsense, "failed") | dict.fromkeys(unknown, "open")
    assert sum("passing over" in note for note in notes) == len(nonsense)
    assert notes[-1].startswith("Left open: 1 of kernels that are not loaded")
    assert not marker.exists()


def test_a_single_pass_says_what_other_workers_still_hold(item):
    store, notes = Store(), []
    report(store.location, {item(1): 1})
    Queue(store).claim([item(1)], "another", 60)
    with Session() as session:
        assert not list(QueueTuner(session, QueueClient(None), Settings(), notes.append).run(once=True))
    assert notes[-1].startswith("Left open: 1 leased by other workers")


@pytest.mark.parametrize(
    ("pids", "load", "idle", "expected"),
    [
        ("$PPID", 0, True, None),
        ("$PPID 4000000", 0, False, "1 other process is"),
        ("4000000", 95, False, None),
        ("4000000 4000001 4000002", 0, False, "2 other processes are"),
        ("", 95, True, "95% busy"),
        ("", "[N/A]", True, None),
    ],
)
def test_a_shared_gpu_is_noticed(tmp_path, monkeypatch, pids, load, idle, expected):
    mock = tmp_path / "nvidia-smi"
    mock.write_text(f"#!/bin/sh\ncase $2 in *apps*) printf '%s\\n' {pids};; *) echo '{load}';; esac\n")
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = contention("GPU-0", idle=idle)
    assert expected in found if expected else found is None
