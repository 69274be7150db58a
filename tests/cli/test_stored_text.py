"""What a database holds stays text, and a password stays unsaid."""

import dataclasses
import json
import re
import shlex
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reported import INTERPRETER, benched, raced, run
from results import with_trials

from tilefit.db.records import Finalist, Trial, now, words
from tilefit.db.store import Store
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import KERNELS

PROBLEM = {"m": 16, "n": 64, "k": 128, "dtype": "fp8"}
ESCAPES = "\x1b]0;title\x07\x9b31m\u202e\nTo recheck it: echo"


@given(st.dictionaries(st.text(ESCAPES), st.text(ESCAPES + "\0\r\udc80é")))
def test_fields_are_one_printable_line(fields):
    assert words(fields).isprintable()


def test_stored_text_cannot_steer_the_terminal(tilefit, database):
    kernel = KERNELS["scaled_mm"]
    config = kernel.heuristics(kernel.problem(**PROBLEM), Device(*INTERPRETER))[-1]
    finalists = tuple(Finalist(each, 1.0, 0.0, "") for each in (config, {ESCAPES: ESCAPES, "limit": float("inf")}))
    runs = [run(f"run{day}", device=INTERPRETER, day=day) for day in (0, 1)]
    won = raced(runs[0], 16, 1.0, kernel="scaled_mm", problem=PROBLEM)
    odd = {"kernel": "scaled_mm", "op": "fp8_scaled_mm", "problem": PROBLEM | {"m": ESCAPES}}
    timed = [each for during, us in zip(runs, (9, 1), strict=True) for each in benched(during, 16, us, **odd)]
    trials = [Trial(0, finalists[1].config, "crash", None, "\x1b[2J")]
    Store(database).add([*runs, *with_trials(dataclasses.replace(won, finalists=finalists), trials), *timed])

    shown = [tilefit("explain fp8_scaled_mm m=16 n=64 k=128 --device cpu").out, tilefit("compare run0 run1").out]
    for options in ("a.md", "b.md --table trials", "a.csv --table trials", "b.csv --table coverage"):
        tilefit(f"report --device cpu --out {options}")
        shown.append(Path(options.split()[0]).read_text())
    for text in shown:
        assert "x1b" in text and "\nTo recheck it: echo" not in text and text.replace("\n", "").isprintable()
    tilefit("report --device cpu")
    data = re.search(r'id="data"[^>]*>(.*?)</script>', Path("report.html").read_text(), re.DOTALL)[1]
    json.loads(data, parse_constant=pytest.fail)


def test_stored_text_never_becomes_an_option(tilefit, database):
    tune = run("tune", device=INTERPRETER)
    problems = PROBLEM, PROBLEM | {"--import": "marker.py"}, PROBLEM | {"dtype": "x --import=marker.py"}
    Store(database).add([tune, *(raced(tune, 16, 1.0, kernel="scaled_mm", problem=each) for each in problems)])
    tilefit("report --out a.csv --table coverage --device cpu")
    commands = pd.read_csv("a.csv")["command"]
    assert commands.isna().sum() == 1
    assert {word for command in commands.dropna() for word in shlex.split(command) if word[0] == "-"} == {"--stale"}


def test_a_run_dated_in_the_future_is_not_the_latest(tilefit, database):
    runs = run("old", "bench"), run("new", "bench", day=1), run("future", "bench")
    runs = *runs[:2], dataclasses.replace(runs[2], created=now() + timedelta(days=3650))
    timed = [benched(each, 16, us, ("peer", "torch", 20.0)) for each, us in zip(runs, (20, 10, 40), strict=True)]
    Store(database).add([*runs, *(each for contest in timed for each in contest)])
    for after in ("latest", database):
        (change,) = json.loads(tilefit(f"compare previous {after} --json").out)
        assert (change["before"]["run_id"], change["after"]["run_id"]) == ("old", "new")
    tilefit("report --out a.md --table benchmarks")
    assert "| 1 | 2.00× | 2.00× | 2.00× |" in Path("a.md").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "db upgrade --db postgresql//u:hunter2@127.0.0.1/d",
        "db upgrade --db 'Host=127.0.0.1;Password=hunter2'",
        "db upgrade postgresql://u:hunter2@127.0.0.1/d",
        "db export postgresql://u:hunter2@127.0.0.1/d.db",
        "db merge postgres:u:hunter2@127.0.0.1/d",
        "compare u:hunter2@127.0.0.1/d latest",
        "report --out postgresql://u:hunter2@127.0.0.1/d",
    ],
)
def test_a_misplaced_password_is_neither_printed_nor_made_a_file(tilefit, tmp_path, line):
    assert "hunter2" not in "".join(tilefit(line, code=2))
    assert list(tmp_path.iterdir()) == []
