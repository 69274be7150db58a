"""Starting or joining a Ray cluster."""

import contextlib
import logging
import os
import site
import socket
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

_CONNECT_WAIT_S = 5
_LOCAL_STORE_BYTES = 256 << 20  # Ray would reserve 30% of the memory for objects, and ours are small.
_NO_UPLOAD = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # Under `uv run`, Ray would send the current folder to the cluster.


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected to the named cluster or, for `local`, to a new one on this machine."""
    if address != "local":
        _require_listener(address)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # What Ray prints would spoil --json.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tilefit-", ignore_cleanup_errors=True))
        with _environment(_NO_UPLOAD | (_private_settings(Path(folder)) if address == "local" else {})):
            try:
                import ray
            except ImportError:
                raise RuntimeError("--ray needs Ray; run `pip install ray`") from None
            earlier = set(psutil.Process().children())
            started: set[psutil.Process] = set()
            stack.callback(_shut_down, ray, started)
            own = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES} if address == "local" else {}
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
            except Exception as error:  # Ray has no one type for a refused token, another version or a failed start.
                raise RuntimeError(f"cannot use the Ray cluster {address}: {error}") from None
            if address == "local":
                started |= set(psutil.Process().children()) - earlier
        yield ray


def _shut_down(ray: Any, started: Collection[psutil.Process]) -> None:
    """Ray kills each process that it `started` after a second. On a busy machine, that orphans the raylet's agents."""
    descendants = []
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _require_listener(address: str) -> None:
    """Ray would take `auto` for whichever cluster it finds, and retry a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ValueError(f"--ray must be `local` or a cluster's HOST:PORT, got {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_WAIT_S).close()
    except OSError as error:
        raise RuntimeError(f"no Ray cluster answers at {address}: {error}") from None


def _private_settings(home: Path) -> dict[str, str]:
    """For a cluster that listens on loopback and contacts nothing."""
    # Without this file the head asks cloud metadata addresses where it runs, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for loopback only, on any system.
    }


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
