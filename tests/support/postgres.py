"""A PostgreSQL server of the tests' own, on loopback, started at its first use."""

import atexit
import contextlib
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

PASSWORD = "s3cret-Pw"

_POOL = """
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = transaction
default_pool_size = 1
"""


def unavailable(reason):
    """CI must run every test; a developer need not install servers."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self):
        programs = [shutil.which("initdb"), *glob.glob("/usr/lib/postgresql/*/bin/initdb")]
        try:
            import psycopg
        except ImportError:
            unavailable("psycopg is not installed")
        if not any(programs):
            unavailable("PostgreSQL is not installed")
        self._driver = psycopg
        self._programs = Path(next(filter(None, programs))).parent
        self._folder = Path(tempfile.mkdtemp(prefix="tilefit-postgres-", dir="/tmp"))
        self._as = {"cwd": self._folder, "user": "nobody" if os.geteuid() == 0 else None}  # It refuses to be root.
        (self._folder / "password").write_text(PASSWORD)
        if self._as["user"]:
            shutil.chown(self._folder, self._as["user"])
        options = ["-D", "data", "-U", "owner", "--pwfile", "password", "-A", "password", "-E", "UTF8", "--no-sync"]
        subprocess.run(
            [self._programs / "initdb", *options, "--no-locale"], check=True, capture_output=True, **self._as
        )
        self.port = free_port()
        self.start()
        atexit.register(self._remove)

    def url(self, database, user="owner", password=PASSWORD):
        return f"postgresql+psycopg://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return self._driver.connect(self.url(database).replace("+psycopg", ""), autocommit=True)

    def new_database(self, options=""):
        name = f"test_{uuid.uuid4().hex}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)
        eventually(lambda: self._answers(self._process, self.url("postgres")))

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        server = psutil.Process(self._process.pid)
        server.suspend()
        try:
            yield
        finally:
            server.resume()

    @contextlib.contextmanager
    def pooled(self, url):
        """The URL through a PgBouncer that gives every transaction the same one connection to the server."""
        program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer") or unavailable("no PgBouncer")
        port = free_port()
        (self._folder / "users").write_text(f'"owner" "{PASSWORD}"')
        (self._folder / "pool.ini").write_text(_POOL.format(server=self.port, port=port))
        with subprocess.Popen([program, "pool.ini"], stderr=subprocess.DEVNULL, **self._as) as process:
            try:
                pooled = url.replace(f":{self.port}/", f":{port}/")
                eventually(lambda: self._answers(process, pooled))
                yield pooled
            finally:
                process.kill()

    def _answers(self, process, url):
        assert process.poll() is None, f"{process.args[0]} did not start"
        with contextlib.suppress(self._driver.OperationalError), self._driver.connect(url.replace("+psycopg", "")):
            return True

    def _remove(self):
        self.stop()
        shutil.rmtree(self._folder)


server = functools.cache(Server)
