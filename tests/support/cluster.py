"""Scenarios with a real Ray cluster. They refuse to run unless the network has nothing but loopback.

Ray may contact cloud metadata addresses, so `tests/service/test_ray.py` starts this in a namespace of its own.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from postgres import eventually

TUNE = [sys.executable, "-m", "tilefit.cli", "tune", "double", "--import", "served", "--json"]
ADDRESS = "127.0.0.1:6379"
# The second node has its own address and Ray folder, as another machine would. If it shared the head's, older Ray
# could attach the driver to it, and a driver ends with its node.
OWN_FOLDER = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$RAY_TMPDIR" && exec "$@"', "sh"]
NODES = {
    "head": ([], ["--head", "--include-dashboard=false"]),
    "second": (OWN_FOLDER, [f"--address={ADDRESS}", "--node-ip-address=127.0.0.2"]),
}


def start_node(folder, name):
    prefix, options = NODES[name]
    small = ["--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats", "--block"]
    command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", *small, *options]
    log = folder / f"{name}.log"
    with log.open("w") as output:
        node = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 200)
    assert node.poll() is None, log.read_text()
    return psutil.Process(node.pid)


def two_nodes(folder):
    """Each node takes one shape and stops at its last batch size. Then the second node is killed."""
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.update(HOME=str(folder), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_health_check_period_ms="500", RAY_health_check_initial_delay_ms="0")
    gates = []
    for name in NODES:
        os.environ["SERVED_GATE"] = str(folder / name)
        gates.append(folder / f"{name}-1")
        gates[-1].touch()
        node = start_node(folder, name)
    tuner = subprocess.Popen([*TUNE, "m=1,2,3", "k=8,16", "--ray", ADDRESS], stdout=subprocess.PIPE)
    eventually(lambda: all(gate.read_text() for gate in gates) or tuner.poll() is not None, 250)
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    gates[0].unlink()
    return {"results": json.loads(tuner.communicate()[0]), "code": tuner.returncode}


def local(folder):
    """Notes what the cluster listens on and was started with, while a problem waits."""
    gate = folder / "local-1"
    gate.touch()
    settings = {"SERVED_GATE": str(folder / "local"), "RAY_ADDRESS": "127.0.0.1:1", "XDG_DATA_HOME": str(folder)}
    tuner = psutil.Popen([*TUNE, "m=1,2", "k=8", "--ray", "local"], stdout=subprocess.PIPE, env=os.environ | settings)
    worker = psutil.Process(int(eventually(lambda: gate.read_text() or tuner.poll(), 250)))
    started = tuner.children(recursive=True)
    head = next(each for each in started if each.name() == "gcs_server").environ()
    facts = {
        "listening": sorted({each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}),
        "is_quiet": head["RAY_USAGE_STATS_ENABLED"] == "0" and Path(head["HOME"], "ray_bootstrap_config.yaml").exists(),
        "worker_home": worker.environ()["HOME"],
    }
    gate.unlink()
    results = json.loads(tuner.communicate()[0])
    with contextlib.suppress(AssertionError):  # The test names those that stay.
        eventually(lambda: not any(map(is_alive, started)), 30)
    left = [" ".join(each.cmdline())[:200] for each in started if is_alive(each)]
    return {**facts, "left": left, "results": results, "code": tuner.returncode}


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this must run in a network namespace that has only loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(json.dumps({"two_nodes": two_nodes, "local": local}[sys.argv[1]](Path(sys.argv[2]))))
