"""What the other commands make of the races of kernels under `triton.autotune`."""

import json
import shlex
import sys

import pytest
from autotuned import FOUR, add, config, tuned_add

from tilefit import dashboards
from tilefit.cli import main
from tilefit.db.location import locate
from tilefit.db.records import Finalist
from tilefit.kernels.core.device import identify
from tilefit.tuner import study
from tilefit.tuner.autotune import key
from tilefit.tuner.run.stale import select_stale

NAME = "autotuned.add_kernel"
LIBRARY = """
import triton, triton.language as tl
@triton.heuristics({"EVEN": lambda named: True})
@triton.autotune([triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def kernel(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x, 1)
"""
EDITED = (Finalist(key.stored(config(32)), 5.0, 0.0, "another source"),)


@pytest.fixture
def explain(capsys):
    def run(line, code=0):
        with pytest.raises(SystemExit, match=str(code)):
            main(["explain", *shlex.split(line)])
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out) if "--json" in line else printed.out

    return run


def test_explain_follows_the_lookup(store, explain):
    store(100, 64, 32)
    store(1000, 128)
    found = [explain(f"{NAME} {words} --json") for words in ("n=100", "n = 400", "n=100 dtypes=fp16/fp16")]
    assert [each["source"] for each in found] == ["user", "nearest", "triton"]
    assert [each["config"] and each["config"]["BLOCK"] for each in found] == [64, 128, None]
    assert found[0]["problem"] == {"n": 100, "dtypes": "fp32/fp32"} and not found[0]["stale"]
    assert "BLOCK=32" in (text := explain(f"{NAME} n=100")) and "--tune" not in text
    assert "`tilefit run --tune`" in explain(f"{NAME} n=100 dtypes=fp16/fp16")


def test_explain_reads_every_kind_of_key(store, explain):
    problem = {"n": 100, "CAUSAL": True, "SHAPE": "(1, 2)", "scale": "0.5", "dtypes": "fp32"}
    store(100, 64, problem=problem)
    found = explain(f"{NAME} n=100 CAUSAL=true SHAPE=(1,2) scale=0.5 --json")
    assert (found["source"], found["problem"]) == ("user", problem)
    assert explain(f"{NAME} CAUSAL=False --json")["problem"] == problem | {"CAUSAL": False}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (NAME, "give one, as in n=100 or n=1000"),
        (f"{NAME} m=1", "its keys are"),
        (f"{NAME} n=1,16", "one value such as n=100"),
        ("autotuned.other n=1", "tilefit run --tune"),
    ],
)
def test_a_key_that_is_unclear_is_refused(store, explain, line, message):
    store(100, 64)
    store(1000, 64)
    assert message in explain(line, code=2)


def test_a_newer_race_of_another_source_or_another_triton_makes_a_race_stale(store, explain, database, device):
    store(100, 64)
    store(200, 64, triton="2.0.0", finalists=EDITED)
    store(300, 32, finalists=EDITED)
    assert "the kernel has changed" in explain(f"{NAME} n=100") and "not 2.0" in explain(f"{NAME} n=200")
    coverage = dashboards.coverage(database)
    assert list(coverage["status"]) == ["stale", "stale", "tuned"] and coverage["command"].isna().all()
    with pytest.warns(UserWarning, match=f"{NAME} has stale races .* `tilefit run --tune`"):
        assert select_stale(locate(database), identify(device), None, None) == []


def test_only_the_user_has_a_module_imported(store, explain, tmp_path, monkeypatch):
    (tmp_path / "edited_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    store(100, 64, kernel="edited_library.kernel")

    def status(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["report", "--out", str(tmp_path / "a.md"), "--op", "edited_library.kernel", *options])
        return "stale" if "source has changed" in (tmp_path / "a.md").read_text() else "fresh"

    assert not explain("edited_library.kernel --json")["stale"] and status() == "fresh"
    assert "edited_library" not in sys.modules
    assert status("--import", "edited_library") == "stale"
    assert "the kernel has changed" in explain("edited_library.kernel --import edited_library")


def test_a_search_is_a_study(restart):
    add(tuned_add(FOUR, restore_value=["total_ptr"]))
    assert sorted(trial.params["BLOCK"] for trial in study(NAME, n=100).trials) == [16, 32, 64, 128]
