"""`estimate`, and the totals that `bench` ends with."""

import json

import pytest

from tilefit.cli.bench_tables import print_totals
from tilefit.tuner.results import Benched
from tilefit.tuner.workloads import select

DEEPSEEK = "estimate --model deepseek-v3 --tp 8 --device h100"


@pytest.fixture
def with_shipped(tilefit, monkeypatch):
    monkeypatch.delenv("TILEFIT_SHIPPED")
    return tilefit


def test_the_json_has_an_object_for_each_batch_size(with_shipped):
    steps = json.loads(with_shipped(f"{DEEPSEEK} --batch-sizes 1,24 --phase Prefill --json").out)
    assert [(step["tokens"], step["phase"]) for step in steps] == [(1, "prefill"), (24, "prefill")]
    keys = {"layer", "op", "kernel", "problem", "count", "us", "limit_us", "peer", "peer_us", "source"}
    for step, source in zip(steps, ("measured", "borrowed"), strict=True):
        assert 0 < step["limit_us"] < step["us"] == pytest.approx(sum(part["us"] for part in step["parts"]))
        assert all(part.keys() >= keys and part["source"] == source for part in step["parts"])


def test_the_table_marks_what_was_not_measured_and_says_what_is_left_out(with_shipped):
    printed = with_shipped(f"{DEEPSEEK} --batch-sizes 16,24,40000").out
    totals = [line.split()[1][0] for line in printed.splitlines() if line.startswith("total")]
    assert totals[0].isdigit() and totals[1:] == ["~", "?"]
    assert all(words in printed for words in ("~ borrowed:", "? estimated:", "Left out: attention", "vLLM group"))
    assert max(map(len, printed.splitlines())) <= 120


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "name a --model"),
        ("--model deepseek-v3 --tp 3", "cannot be split 3 ways"),
        ("--model deepseek-v3 --batch-sizes 0", "must be at least 1"),
        ("--model deepseek-v3 --device z80", "no device matches 'z80'"),
        ("--model deepseek-v3", "there are no results for"),
    ],
)
def test_bad_input_is_one_line(tilefit, database, options, message):
    printed = tilefit(f"estimate {options}", code=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), database.exists()) == ("", 1, False)


def totals(capsys, jobs, fields_of):
    print_totals(jobs, [Benched.of(job, "h900", run_id="run", **fields_of(job)) for job in jobs])
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:]]


def test_a_models_total_is_of_its_steps_without_loading(capsys):
    jobs = select(model="llama-3.1-8b", quant="gptq", engine="sglang", batch_sizes=[1, 16])
    assert any(job.op == "gptq_shuffle" for job in jobs)
    found = totals(capsys, jobs, lambda job: {"us": job.batch, "heuristic_us": 2 * job.batch})
    assert found == ["1 token 128 128 256 2.00×", "16 tokens 128 2,048 4,096 2.00×", "total 256 2,176 4,352 2.00×"]


def test_experts_rows_count_for_the_step_of_their_tokens(capsys):
    jobs = select("npu_grouped_matmul", model="mixtral-8x7b", quant="int8", batch_sizes=[1, 2])
    found = totals(capsys, jobs, lambda job: {"us": job.batch, "heuristic_us": job.batch})
    assert found[:2] == ["1 token 64 128 128 1.00×", "2 tokens 64 256 256 1.00×"]


def test_a_workloads_total_has_the_engines_kernels_and_no_failed_problem(capsys, tmp_path):
    (tmp_path / "calls.csv").write_text("m,n,k,count\n1,64,128,100\n2,64,128,50\n3,64,128,7")
    fields = {
        1: {"us": 3, "heuristic_us": 3, "peers": {"torch": 1, "theirs": 6}, "engine_peers": ("theirs",)},
        2: {"us": 2, "heuristic_us": 4},
        3: {"error": "wrong"},
    }
    found = totals(capsys, select("fp8_scaled_mm", workload=tmp_path / "calls.csv"), lambda job: fields[job.batch])
    assert found == ["total 150 400 500 1.25× 700 1.75× 75%", "The total leaves out 1 problem that failed."]
