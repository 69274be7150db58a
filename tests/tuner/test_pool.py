"""The compile pool and the schedule, as they work with a GPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernel


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"HELD": str(folder / "held"), "TRITON_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "pretend_gpu", folder / "results.sqlite"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    held = [json.loads(line) for line in (folder / "held").read_text().splitlines()]
    return json.loads(done.stdout) | {"held": held}


def test_five_problems_share_four_binaries_and_find_the_best(report):
    assert report["binaries"] == 4
    assert [config["BLOCK"] for op, config in report["winners"] if op == "doubler"] == [256] * 5


def test_far_batch_sizes_fly_together_and_near_ones_wait_to_start_from_the_winner(report):
    assert [1, 64, 1024] in report["held"]
    assert not any({1, 16} <= set(held) or {64, 128} <= set(held) for held in report["held"])
    for waited in ("doubler 16", "doubler 128"):
        assert 256 in [config["BLOCK"] for _, config, *_ in report["trials"][waited][:2]]


@pytest.mark.parametrize("problem", ["faulty 1", "faulty 2"])
def test_a_compile_that_fails_dies_or_hangs_costs_one_trial(report, problem):
    outcomes = {config["FAULT"]: (status, reason) for _, config, status, _, reason in report["trials"][problem]}
    assert outcomes["none"] == ("ok", None)
    assert outcomes["uncompilable"][0] == "compile_error"
    assert "no such instruction" in outcomes["uncompilable"][1]
    assert outcomes["kills_compiler"] == ("compile_error", "compiling: the process died: Aborted")
    assert outcomes["stalls_compiler"][0] == "timeout"
    assert [config["FAULT"] for op, config in report["winners"] if op == "faulty"] == ["none"] * 2
