"""`tilefit run`, on programs that know nothing of tilefit."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tilefit.db.store import Store

RUN = [sys.executable, "-m", "tilefit.cli", "run"]

RANKS = """
import multiprocessing, os, sys

def rank(barrier):
    import autotuned
    kernel = autotuned.tuned_add([autotuned.config(64, num_warps=warps) for warps in (1, 2, 4, 8)])
    os.chdir("/")
    barrier.wait()
    os.write(1, f"{autotuned.add(kernel)} {kernel.do_bench.calls} {kernel.best_config}\\n".encode())

if __name__ == "__main__":
    assert "torch" not in sys.modules and "triton" not in sys.modules
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(2)
    ranks = [spawn.Process(target=rank, args=[barrier]) for _ in range(2)]
    [each.start() for each in ranks], [each.join() for each in ranks]
    sys.exit(7)
"""


def test_one_of_two_ranks_tunes_and_both_use_its_winner(tmp_path):
    (tmp_path / "app.py").write_text(RANKS)
    command = [*RUN, "--tune", "--db", "here.sqlite", "--", sys.executable, "app.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    first, second = done.stdout.splitlines()
    (race,) = Store(tmp_path / "here.sqlite").races()
    assert done.returncode == 7 and done.stderr.count("tilefit: tuned") == 1, done.stderr
    assert first == second and first.startswith("{1.0} 0 ")
    assert f"num_warps: {race.finalists[0].config['num_warps']}," in first


def test_arguments_input_and_signals_are_the_programs_own():
    script = "import json, sys; print(json.dumps([input(), *sys.argv[1:]]), flush=True); input()"
    arguments = ["--db", "postgresql://me:secret@127.0.0.1/x", "-h", "--", "--tune"]
    with subprocess.Popen(
        [*RUN, "--", sys.executable, "-c", script, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as program:
        print("typed", file=program.stdin, flush=True)
        assert json.loads(program.stdout.readline()) == ["typed", *arguments]
        program.terminate()
        assert program.wait() == -signal.SIGTERM
    # Python ignores this signal, and a program that it starts would inherit that.
    assert subprocess.run([*RUN, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


def test_a_mistyped_variable_warns_and_the_program_runs():
    settings = os.environ | {"TILEFIT_AUTOTUNE": "tuen"}
    done = subprocess.run([sys.executable, "-c", "print(1)"], env=settings, capture_output=True, text=True)
    assert done.stdout == "1\n" and "must be lookup, tune or 0" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"), [("run -- app.py", "try `python app.py`"), ("run --db mysql://x -- true", "must be a path")]
)
def test_bad_usage(tilefit, line, message):
    assert message in tilefit(line, code=2).err
