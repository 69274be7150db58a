"""Ray is only ever started, or even imported, inside `isolated`."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from cluster import is_alive
from postgres import eventually, unavailable

from tilefit.db.queue import Queue
from tilefit.db.store import Store
from tilefit.tuner.service import actors, cluster
from tilefit.tuner.service.actors import Placement, placements


def isolated(scenario, folder):
    """Runs a scenario with only loopback, and with process ids of its own, so that all it starts ends with it."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if not (importlib.util.find_spec("ray") and shutil.which("ip") and shutil.which("unshare")):
        unavailable("needs ray, ip and unshare")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        unavailable("cannot make a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's socket paths must stay under 108 bytes.
        settings = {"RAY_TMPDIR": short, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        command = [*unshare, sys.executable, "-m", "cluster", scenario, folder]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.server
@pytest.mark.slow
def test_two_nodes_finish_although_one_is_killed(database, tmp_path):
    outcome, log = isolated("two_nodes", tmp_path)
    assert outcome["code"] == 0, log
    assert "2 × cpu-interpreter" in log and "a worker was lost" in log
    wanted = [(m, k) for m in (1, 2, 3) for k in (8, 16)]
    assert [(each["problem"]["m"], each["problem"]["k"]) for each in outcome["results"]] == wanted
    assert {each["status"] for each in outcome["results"]} == {"tuned"}

    store = Store(database)
    races = store.races()
    assert sorted((race.problem["m"], race.problem["k"]) for race in races) == wanted
    assert [entry.state for entry in Queue(store).entries(races[0].device)] == ["done"] * 6
    # A shape stays in one round, but for the problem that was lost.
    assert len({race.run_id for race in races}) == 3


@pytest.mark.server
@pytest.mark.slow
def test_a_local_cluster_keeps_to_itself_and_outlasts_the_database(database, tmp_path):
    database.write_text("no database" * 100)
    outcome, log = isolated("local", tmp_path)
    assert set(outcome["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert outcome["is_quiet"] and outcome["worker_home"] == str(Path.home())
    assert outcome["left"] == []
    assert outcome["code"] == 1 and "tilefit db merge" in log
    (kept,) = tmp_path.glob("tilefit/*.sqlite")
    assert sorted(race.problem["m"] for race in Store(kept).races()) == [1, 2]


def test_what_a_killed_raylet_had_started_ends_with_the_cluster():
    raylet = psutil.Popen(["sh", "-c", "sleep 300 & echo $!; wait"], stdout=subprocess.PIPE)
    agent = psutil.Process(int(raylet.stdout.readline()))
    cluster._shut_down(SimpleNamespace(shutdown=raylet.kill), [raylet])
    raylet.wait()
    assert eventually(lambda: not is_alive(agent))


@pytest.mark.parametrize("address", ["auto", "", "head", ":6379", "head:port"])
def test_a_cluster_must_be_named(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        cluster._require_listener(address)


def test_one_actor_for_each_gpu():
    def node(name, gpus, alive=True):
        return {"NodeID": name, "Alive": alive, "Resources": {"GPU": float(gpus)} if gpus else {}}

    nodes = [node("head", 0), node("a", 2), node("dead", 8, alive=False)]
    assert placements(nodes) == [Placement("a", 1, 0, 2), Placement("a", 1, 1, 2)]
    assert placements(nodes[:1]) == [Placement("head", 0, 0, 1)]


def test_an_actor_measures_on_the_gpu_that_ray_gave_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_gpu_ids=lambda: [3]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr(actors, "Session", lambda timeout: SimpleNamespace(device=os.environ["CUDA_VISIBLE_DEVICES"]))
    assert actors.Actor().open(Placement("a", 1, 0, 1), (), None, None) == "3"


def test_ray_is_told_to_upload_nothing_under_uv(monkeypatch):
    seen = {}
    stand_in = SimpleNamespace(init=lambda *args, **options: seen.update(os.environ), shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", stand_in)
    with cluster.connected("local"):
        assert seen["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
