"""The suite's summary, and which of its problems have a peer in vLLM."""

import sys

import pytest

from tilefit.cli.bench_tables import print_scores, print_tables
from tilefit.kernels.core.registry import find
from tilefit.tuner.engines.peers.vllm import ENGINE
from tilefit.tuner.results import Benched
from tilefit.tuner.workloads import suite


def timed(op, *, live=None, recorded=None):
    """One of the operator's problems in the suite, on which ours took 10 µs and PyTorch 1."""
    entry = next(entry for entry in suite.entries() if entry.job.op == op)
    times = {"peers": {"torch": 1, **(live or {})}, "recorded": {entry.peer: recorded} if recorded else {}}
    return entry, Benched.of(entry.job, "h100", run_id="run", us=10, engine_peers=tuple(live or ()), **times)


def scores(*rows):
    return suite.scores(*zip(*rows, strict=True))


def test_live_and_recorded_ratios_never_share_a_mean():
    found = scores(
        timed("gptq_gemm", live={"slow": 90, "fast": 20}),
        timed("awq_gemm", live={"fast": 80}),
        timed("gptq_gemm", recorded=30),
        timed("fused_experts"),
    )
    assert [score[:5] for score in found] == [
        ("GPTQ", "live", 1, 1, 2),
        ("AWQ", "live", 1, 1, 8),
        ("Overall", "live", 2, 2, 2),
        ("GPTQ", "recorded", 1, 1, 3),
        ("Overall", "recorded", 1, 1, 3),
    ]
    assert found[2].mean == pytest.approx(4)


def test_the_overall_mean_leaves_out_what_no_engine_calls_and_borrowed_times(capsys):
    found = scores(
        timed("concat_and_cache_mla", live={"theirs": 50}),
        timed("int8_scaled_mm", recorded=11),
        timed("qserve_w4a8_per_chn_gemm", recorded=30),
        timed("awq_gemm", recorded=20),
    )
    print_scores(found)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:8]] == [
        "Quantization and movement live 1 0 5.00× 5.00×",
        "8-bit products, m ≤ 16 recorded 1 1 1.10× 1.10×",
        "QServe recorded 1 0 3.00× 3.00×",
        "AWQ recorded 1 0 2.00× 2.00×",
        "Overall recorded 1 1 1.10× 1.10×",
    ]


def test_the_table_shows_the_engines_best_kernel_apart_from_pytorch(capsys):
    print_tables([timed("gptq_gemm", live={"slow": 90, "fast": 20})[1]])
    _, header, _, row, *legend = capsys.readouterr().out.splitlines()
    assert "peer vs peer engine vs engine TB/s" in " ".join(header.split())
    assert "1.00[1] 0.10× 20.00[2] 2.00×" in " ".join(row.split())
    assert legend == ["[1] torch, in this run", "[2] fast, in this run, checked"]


def test_vllm_has_a_peer_for_every_problem_that_counts_and_is_not_imported_to_say_so():
    imported = "vllm" in sys.modules
    jobs = [entry.job for entry in suite.entries() if entry.job.op in suite.CALLED_BY_ENGINES]
    assert {job.kernel for job in jobs} == {find(op).kernel for op in suite.CALLED_BY_ENGINES}
    assert all(ENGINE.peers_of(job.kernel, job.problem) for job in jobs)
    assert ("vllm" in sys.modules) == imported
