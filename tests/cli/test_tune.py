"""`tune` and `bench`, in processes of their own."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tilefit.cli.bench_tables import print_tables
from tilefit.db.store import Store
from tilefit.tuner.results import Benched

TILEFIT = [sys.executable, "-m", "tilefit.cli"]
TOYS = ["--import", "toy_operators"]


def in_a_process(*arguments, code=0, **variables):
    # With no GPU the commands turn to the interpreter by themselves.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run([*TILEFIT, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_tune_then_recheck_then_bench(tilefit, database, device):
    problem = "fp8_scaled_mm", "m=2", "n=32", "k=128"
    done = in_a_process("tune", *problem, "--trials", 2, "--json")
    (tuned,) = json.loads(done.stdout)
    assert (tuned["op"], tuned["problem"]["n"], tuned["status"]) == ("fp8_scaled_mm", 32, "tuned")
    assert tuned["us"] == Store(database).races()[0].finalists[0].us
    assert "Estimated saving" in done.stderr
    assert ("times are the interpreter's" in done.stderr) == (device.type == "cpu")

    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE races SET triton = '3.0.0'")
    table = tilefit("tune --stale --trials 2").out
    assert "fp8_scaled_mm m=2 n=32 k=128" in " ".join(table.split())
    _, rechecked = Store(database).races()

    (benched,) = json.loads(in_a_process("bench", *problem, "--json").stdout)
    assert (benched["source"], benched["config"]) == ("user", rechecked.finalists[0].config)
    assert benched["us"] in [row.us for row in Store(database).benchmarks()]

    Path("calls.json").write_text(json.dumps([benched | {"count": 1000}]))
    name, calls, us, *_ = tilefit("bench --workload calls.json").out.splitlines()[-1].split()
    (ours,) = (row for row in Store(database).benchmarks() if row.role == "tuned" and row.run_id != benched["run_id"])
    assert (name, calls, float(us.replace(",", ""))) == ("total", "1,000", pytest.approx(1000 * ours.us, abs=0.5))
    assert max(map(len, table.splitlines())) <= 120


def test_the_bench_table_tells_peers_of_this_run_from_recorded_ones(capsys):
    result = Benched(
        op="product",
        problem={},
        label="m=1",
        device="h100",
        run_id="run",
        source="user",
        us=4,
        heuristic_us=5,
        tb_per_s=2.5,
        tflop_per_s=1234.4,
        share_of_limit=0.83,
        peers={"slow": 9, "fast": 6},
        recorded={"elsewhere": 3},
    )
    print_tables([result])
    title, _, _, row, *legend = capsys.readouterr().out.splitlines()
    assert (title, " ".join(row.split())) == (
        "product",
        "m=1 user 4.00 5.00 1.25× 6.00[1] 1.50× 3.00[2] 0.75× 2.5 1,234 83%",
    )
    assert legend == ["[1] fast, in this run", "[2] elsewhere, recorded earlier, back to back"]


def test_results_that_the_database_cannot_take_are_kept_for_a_merge(tilefit, tmp_path, database):
    database.write_bytes(b"not a database" * 100)
    done = in_a_process("tune", "doubler", "m=3", *TOYS, code=1, XDG_DATA_HOME=str(tmp_path))
    assert "tuned" in done.stdout
    database.unlink()
    tilefit(done.stderr.splitlines()[-1].strip().removeprefix("tilefit "))
    assert [race.problem["m"] for race in Store(database).races()] == [3]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_being_stopped_loses_no_finished_problem_and_leaves_no_process(tmp_path, database, stop):
    stalled = tmp_path / "stalled"
    tuner = subprocess.Popen(
        [*TILEFIT, "tune", "staller", "m=1,13", *TOYS],
        env=os.environ | {"STALLED": str(stalled)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not stalled.exists():
            assert tuner.poll() is None, tuner.stderr.read()
            time.sleep(0.05)
        family = psutil.Process(tuner.pid).children(recursive=True)
        os.killpg(tuner.pid, stop)
        _, printed = tuner.communicate()
    finally:
        tuner.kill()
    assert len(family) >= 2
    psutil.wait_procs(family, timeout=10)
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert [race.problem["m"] for race in Store(database).races()] == [1]
    assert "Traceback" not in printed
    assert ("Interrupted after 1 of 2" in printed) == (stop == signal.SIGINT)
    assert tuner.returncode != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune", "name an operator"),
        ("tune fp8_scaled_m m=1", "did you mean fp8_scaled_mm?"),
        ("tune fp8_scaled_mm m=1 n=32", "needs k"),
        ("tune fp8_scaled_mm --trials 0", "trials must be at least 1"),
        ("tune fp8_scaled_mm --budget soon", "--budget must be a positive time"),
        ("tune fp8_scaled_mm --sampler best", "choose from tilefit, tpe"),
        ("bench fp8_scaled_mm m=1 --suite", "only an operator's name narrows it"),
        ("tune --suite --quant int8", "only an operator's name narrows it"),
        ("tune --stale --tp 8", "need a --model"),
        ("bench fp8_scaled_mm --import absent.py", "no such file"),
        ("bench fp8_scaled_mm --db mysql://db/x", "must be a path"),
    ],
)
def test_bad_input_exits_2_with_one_message(tilefit, database, arguments, message):
    printed = tilefit(arguments, code=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), database.exists()) == ("", 1, False)
