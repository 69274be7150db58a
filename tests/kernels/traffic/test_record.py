import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from postgres import eventually

from tilefit import kernels
from tilefit.db.records import Finalist, Race, Run
from tilefit.db.store import Store
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.operator import observers
from tilefit.kernels.traffic import log
from tilefit.tuner.workloads import select

pytestmark = pytest.mark.kernel

# Ranks report launches as operators do, which keeps kernels and CUDA out of forked processes.
RANKS = """
import multiprocessing, os, signal, time
import torch
from tilefit.kernels.core.operator import Launched, observers
from tilefit.kernels.core.registry import find
from tilefit.tuner.workloads import select

def launch(m, times):
    kernel = find("dsv3_router_gemm").kernel
    for _ in range(times):
        for observer in observers:
            observer([Launched(kernel, kernel.problem(m, 8, 32), "heuristic", torch.device("cpu"), "dsv3_router_gemm")])

def killed_at_once():
    launch(3, 1)
    os.kill(os.getpid(), signal.SIGKILL)

def killed_later():
    launch(4, 50)
    while not any(job.problem.m == 4 and job.count == 50 for job in select(workload=os.environ["TILEFIT_RECORD"])):
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGTERM)

launch(1, 7)
works = [lambda: launch(2, 100)] * 4 + [killed_at_once, killed_later]
ranks = [multiprocessing.get_context("fork").Process(target=work) for work in works]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
launch(1, 2)
"""


def route(device, m):
    tokens, weights = (torch.ones(rows, 32, dtype=torch.bfloat16, device=device) for rows in (m, 8))
    kernels.dsv3_router_gemm(tokens, weights)


def counts(path):
    return {job.problem.m: (job.count, job.missed) for job in select(workload=path)}


def test_counts_the_calls_within_the_block(device):
    route(device, 1)
    with kernels.record() as recording:
        route(device, 1)
        route(device, 1)
        thread = threading.Thread(target=route, args=(device, 2))
        thread.start()
        thread.join()
    route(device, 3)

    problem = {"m": 1, "n": 8, "k": 32, "out": "bf16", "bias": False}
    assert recording.problems == [
        {"op": "dsv3_router_gemm", "problem": problem, "count": 2, "missed": 2},
        {"op": "dsv3_router_gemm", "problem": problem | {"m": 2}, "count": 1, "missed": 1},
    ]


def test_only_a_race_for_the_exact_problem_is_no_miss(device, database, tmp_path):
    (job,) = select("dsv3_router_gemm", {"m": 2, "n": 8, "k": 32})
    kernel, card = job.kernel, identify(device)
    config = kernel.heuristics(job.problem, card)[-1]
    run = Run(kind="tune", device=card.id, versions={})
    race = Race(
        run_id=run.id,
        kernel=kernel.name,
        problem=kernel.stored(job.problem),
        device=card.id,
        triton=kernel.facts.triton,
        finalists=(Finalist(config, 1.0, 0.0, kernel.facts.fingerprints[config["variant"]]),),
        heuristic_us=1.0,
        cost=kernel.cost(job.problem),
    )
    Store(database).add([run, race])
    kernels.reload()

    with kernels.record(tmp_path / "traffic.jsonl"):
        for m in (2, 2, 3):
            route(device, m)
    assert counts(tmp_path / "traffic.jsonl") == {2: (2, 0), 3: (1, 1)}


def test_recordings_add_up_and_survive_an_error(device, tmp_path):
    path = tmp_path / "new folder" / "traffic.json"
    before = list(observers)
    for _ in range(2):
        with pytest.raises(KeyError), kernels.record(path):
            route(device, 1)
            route(device, 1)
            raise KeyError
    assert counts(path) == {1: (4, 4)}
    assert observers == before


def test_another_kind_of_file_is_left_alone(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("op,m\n")
    with pytest.raises(ValueError, match="is not a version 1 recording"), kernels.record(path):
        pass
    assert path.read_text() == "op,m\n"


def test_a_file_that_cannot_be_written_costs_one_warning(device, tmp_path):
    path = tmp_path / "traffic.jsonl"
    with pytest.warns(UserWarning, match="cannot record") as warned, kernels.record(path):
        path.unlink()
        path.mkdir()
        route(device, 1)
        route(device, 2)
        path.rmdir()
    assert sum("cannot record" in str(each.message) for each in warned) == 1
    assert counts(path) == {1: (1, 1), 2: (1, 1)}


def test_forked_and_killed_ranks_share_a_file(python, tmp_path):
    path = tmp_path / "traffic.jsonl"
    python("-c", RANKS, TILEFIT_RECORD=str(path))
    assert counts(path) == {1: (9, 9), 2: (400, 400), 3: (1, 1), 4: (50, 50)}


def entry(m, calls=1):
    return log.Entry("dsv3_router_gemm", {"m": m, "n": 8, "k": 32}, calls, 0)


def test_an_unfinished_line_spoils_no_other(tmp_path, caplog):
    path = tmp_path / "traffic.jsonl"
    log.append(path, [entry(1), entry(2)])
    path.write_bytes(path.read_bytes()[:-20])
    log.append(path, [entry(3)])
    assert counts(path) == {1: (1, 0), 3: (1, 0)}
    assert "1 damaged or unfinished" in caplog.text


def test_a_problem_that_cannot_be_tuned_spoils_no_other(tmp_path, caplog):
    path = tmp_path / "traffic.jsonl"
    log.append(
        path, [log.Entry("fused_experts", {"m": 2, "n": 128, "k": 128, "experts": 2, "topk": 4}, 1, 1), entry(1)]
    )
    assert counts(path) == {1: (1, 0)}
    assert "topk must be at most" in caplog.text


def test_recordings_of_several_machines_can_be_concatenated(tmp_path, caplog):
    path = tmp_path / "traffic.jsonl"
    log.append(path, [entry(1)])
    path.write_text(path.read_text() * 2)
    assert counts(path) == {1: (2, 0)}
    assert not caplog.text


def test_concurrent_writers_lose_nothing_while_the_file_is_kept_small(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_LEAST_TO_COMPACT", 1024)
    path = tmp_path / "traffic.jsonl"

    def write():
        for _ in range(100):
            if log.append(path, [entry(1), entry(2, 3)]):
                log.compact(path)

    writers = [threading.Thread(target=write) for _ in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert counts(path) == {1: (400, 0), 2: (1200, 0)}
    assert len(path.read_text().splitlines()) < 800
    assert list(tmp_path.iterdir()) == [path]


def test_launches_are_recorded_while_another_thread_compacts(device, tmp_path, monkeypatch):
    path, parsed = tmp_path / "traffic.jsonl", log.parsed
    log.append(path, [entry(1)] * 100)
    log.append(path, [entry(1)] * ((16383 - path.stat().st_size) // len(log._lines([entry(1)]))))
    before, was_read, resumed = counts(path)[1], threading.Event(), threading.Event()

    def slowly(lines):
        yield from parsed(lines)
        was_read.set()
        assert resumed.wait(60)

    with monkeypatch.context() as patch, kernels.record(path):
        patch.setattr(log, "_LEAST_TO_COMPACT", 16384)
        patch.setattr(log, "parsed", slowly)
        route(device, 2)
        assert was_read.wait(60)
        route(device, 3)
        resumed.set()
    eventually(lambda: path.stat().st_size < 1024)
    assert counts(path) == {1: before, 2: (1, 1), 3: (1, 1)}


def test_compacting_keeps_a_line_that_is_still_being_written(tmp_path):
    path = tmp_path / "traffic.jsonl"
    log.append(path, [entry(1), entry(1), entry(2)])
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    log.compact(path)
    path.write_bytes(path.read_bytes() + whole[-20:])
    assert counts(path) == {1: (2, 0), 2: (1, 0)}


def test_a_newer_recording_is_refused(tmp_path):
    path = tmp_path / "traffic.jsonl"
    path.write_text(json.dumps({"format": log.FORMAT, "version": 2}) + "\n")
    with pytest.raises(ValueError, match="version 2 recording"):
        select(workload=path)


@given(calls=st.dictionaries(st.integers(1, 8192), st.integers(1, 1000), min_size=1, max_size=200))
def test_thinning_keeps_every_call_and_a_batch_size_near_it(tmp_path_factory, calls):
    path = tmp_path_factory.mktemp("traffic") / "traffic.jsonl"
    log.append(path, [entry(0), *(entry(m, count) for m, count in calls.items())])
    kept = counts(path)
    assert sum(count for count, _ in kept.values()) == sum(calls.values())
    assert kept.keys() == calls.keys() if len(calls) < 32 else len(kept) <= 32
    assert all(any(0.7 < m / near < 1.42 for near in kept) for m in calls)
