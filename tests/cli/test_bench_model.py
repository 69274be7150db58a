"""`bench --engine vllm --model`, with a stand-in for the engine."""

import json
import sys
from pathlib import Path

import pytest
from toy_vllm import is_running

from tilefit.db.store import Store
from tilefit.tuner.engines.model_bench import engines

BENCH = "bench --engine vllm --model qwen3-8b --quant awq --layers 2"


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """Gives what each arm has noted. Afterwards no arm, and nothing that one has started, may still run."""
    (tmp_path / "vllm.py").touch()
    (folder := tmp_path / "notes").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(engines, "WORKER", "toy_vllm:Worker")
    monkeypatch.setenv("TOY_VLLM_FOLDER", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def notes():
        return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}

    yield notes
    assert [pid for note in notes().values() for pid in note["pids"] if is_running(pid)] == []


def test_each_step_is_set_against_the_engines_fastest_arm(tilefit, toy, monkeypatch, database):
    monkeypatch.setenv("TILEFIT_ENABLE", "packed")
    results = json.loads(tilefit(f"{BENCH} --batch-sizes 16,1 --backend linear=Humming --db {database} --json").out)
    assert [(each["phase"], each["tokens"], each["stock_us"], each["us"]) for each in results] == [
        ("decode", 1, 11, 10),
        ("decode", 16, 176, 160),
        ("prefill", 1024, 11264, 10240),
        ("prefill", 8192, 90112, 81920),
    ]
    first = results[0]
    assert (first["stock_arm"], first["stock_wall_us"], first["wall_us"]) == ("linear=humming", 1011, 1010)
    assert (first["ratio"], first["logprob_correlation"]) == pytest.approx((1.1, 1))
    assert results[-1]["arms"]["tilefit"]["parts"]["products"] == 61440

    notes = toy()
    enabled = {arm: note["env"]["TILEFIT_ENABLE"] for arm, note in notes.items()}
    assert enabled == {"stock": "0", "humming": "0", "tilefit": "packed"}
    assert notes["tilefit"]["env"]["TILEFIT_DB"] == str(database)
    assert {note["config"]["num_hidden_layers"] for note in notes.values()} == {2}
    store = Store(database)
    (run,) = store.runs()
    assert (run.id, run.versions["vllm"], len(store.benchmarks())) == (first["run_id"], "1.2.3", 12)


@pytest.mark.slow
def test_runs_are_printed_and_then_reported_and_compared_like_any_benchmark(tilefit, toy, monkeypatch):
    monkeypatch.setenv("TOY_VLLM", "warns only_heads")
    printed = tilefit(BENCH)
    assert "1.20× as fast" in printed.out
    assert all(words in printed.out for words in ("decode 256", "prefill 4 × 2,048", "attention", "products"))
    assert "warning: the kernels are locked" in printed.err and "left every product to vLLM" in printed.err
    tilefit(BENCH)
    assert len(json.loads(tilefit("compare previous latest --json").out)) == 6
    for name in ("report.html", "report.md"):
        tilefit(f"report --out {name}")
        assert "qwen3-8b:awq" in Path(name).read_text()


@pytest.mark.slow
def test_arms_that_do_not_fit_together_run_in_turn(tilefit, toy, monkeypatch):
    monkeypatch.setenv("TOY_VLLM", "large")
    printed = tilefit(f"{BENCH} --json")
    assert "each runs alone" in printed.err and "warning" not in printed.err
    assert [each["ratio"] for each in json.loads(printed.out)] == pytest.approx([1.2] * 6)


@pytest.mark.parametrize(
    ("quirks", "options", "message"),
    [
        ("huge", "", "qwen3-8b:awq with 2 layers does not fit on the GPU; use fewer --layers"),
        ("stock:dies", "", "vLLM (stock) failed while running a decode of 1 tokens: the process died: Aborted"),
        ("tilefit:hangs", "--timeout 2s", "vLLM (tilefit) failed while starting: it had not finished after 2 s"),
        ("idle", "", "the plugin left every layer to vLLM"),
        ("tilefit:wrong", "", "error: the log-probabilities of tilefit"),
        ("tilefit:nan", "--json", "error: the log-probabilities of tilefit"),
    ],
)
def test_a_failure_is_one_message_and_stores_nothing(tilefit, toy, monkeypatch, database, quirks, options, message):
    monkeypatch.setenv("TOY_VLLM", quirks)
    printed = tilefit(f"{BENCH} {options}", code=1)
    assert message in printed.err.splitlines()[-1]
    assert "NaN" not in printed.out
    assert Store(database).benchmarks() == []


def test_a_backend_that_computes_something_else_sets_no_time_to_beat(tilefit, toy, monkeypatch):
    monkeypatch.setenv("TOY_VLLM", "humming:wrong")
    printed = tilefit(f"{BENCH} --backend linear=humming --json")
    assert {each["stock_arm"] for each in json.loads(printed.out)} == {"stock"}
    assert "warning: the log-probabilities of linear=humming" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model qwen3-8b --quant qserve", "launches nothing for --quant qserve"),
        ("--model qwen3-30b-a3b-fp8 --layers 49", "the model has 48"),
        ("--model qwen3-30b-a3b-fp8 --tp 2", "--tp does not go with"),
        ("--model qwen3-30b-a3b-fp8 --backend humming", "as in linear=humming"),
        ("--model qwen3-30b-a3b-fp8 --batch-sizes 4096", "at most 1024"),
        ("--model qwen3-30b-a3b-fp8", "vllm is not installed"),
        ("--suite --layers 2", "--layers and --backend need"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tilefit, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert message in tilefit(f"bench --engine vllm {arguments}", code=2).err


def test_a_missing_gpu_is_one_message(tilefit, toy, monkeypatch):
    monkeypatch.setattr(engines, "WORKER", "tilefit.tuner.engines.model_bench.in_vllm:VllmWorker")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs an NVIDIA GPU" in tilefit(BENCH, code=2).err
