"""Tuning and benchmarking toy kernels in real workers."""

import os
import time
from dataclasses import replace

import psutil
import pytest
import toys
import triton

from tilefit.db.fallback import FallbackStore
from tilefit.db.store import Store
from tilefit.kernels.core.choice import ranked
from tilefit.tuner.run import finals
from tilefit.tuner.run.session import Session
from tilefit.tuner.settings import Settings

pytestmark = pytest.mark.kernel

EVERY_CONFIG = Settings(sampler="exhaustive")


@pytest.fixture(scope="module")
def session():
    with Session(timeout=4) as opened:
        yield opened


@pytest.fixture
def store(database):
    return FallbackStore(database)


@pytest.fixture
def tune(session, store):
    return lambda *jobs, settings=EVERY_CONFIG: list(session.tune(jobs, store, settings))


def trials_by_fault(database):
    (search,) = Store(database).searches()
    return {trial.config["FAULT"]: trial for trial in search.trials}


def finalists(database):
    (race,) = Store(database).races()
    return [finalist.config for finalist in race.finalists]


def test_faulty_candidates_are_recorded_and_never_win_while_the_run_goes_on(tune, session, database):
    faults = "wrong", "idle", "wild", "hangs", "uncompilable", "none"
    (result,) = tune(toys.job(toys.kernel(toys.variant(faults=faults))))
    trials = trials_by_fault(database)
    assert {fault: trial.status for fault, trial in trials.items()} == {
        "wrong": "wrong",
        "idle": "wrong",
        "wild": "crash",
        "hangs": "timeout",
        # The interpreter compiles nothing, so it meets the error while it runs.
        "uncompilable": "launch_error" if session.device.interprets else "compile_error",
        "none": "ok",
    }
    assert trials["wrong"].reason == "out: 1 of 20 values differ"
    assert trials["idle"].reason == "out: 20 of 20 values differ"
    assert "no such instruction" in trials["uncompilable"].reason
    assert finalists(database) == [result.config] == [{"variant": "toy", "FAULT": "none", "BLOCK": 64}]
    assert (result.trials, sum(result.failures.values()), result.heuristic_us) == (6, 5, None)


@pytest.mark.gpu
def test_an_illegal_access_is_blamed_on_its_own_trial(tune, database):
    tune(toys.job(toys.kernel(toys.variant(faults=("none", "wild"), blocks=(64, 128)))))
    (search,) = Store(database).searches()
    assert sorted((trial.config["FAULT"], trial.status) for trial in search.trials) == [
        *[("none", "ok")] * 2,
        *[("wild", "crash")] * 2,
    ]
    assert all("CUDA" in trial.reason for trial in search.trials if trial.reason)


@pytest.mark.parametrize("fault", ["damages_input", "leaves_counts"])
def test_a_candidate_that_is_right_only_once_loses_and_spoils_no_other(tune, database, fault):
    tune(toys.job(toys.kernel(toys.variant(faults=(fault, "none")))))
    assert trials_by_fault(database)["none"].status == "ok"
    assert trials_by_fault(database)[fault].status != "ok"
    assert [config["FAULT"] for config in finalists(database)] == ["none"]


def test_inputs_that_the_last_trial_damaged_do_not_cost_another_the_final_race(tune, database, monkeypatch):
    entrants = finals.entrants
    monkeypatch.setattr(finals, "entrants", lambda *args: sorted(entrants(*args), key=lambda c: c["FAULT"] != "none"))
    tune(toys.job(toys.kernel(toys.variant(faults=("none", "damages_input")))))
    assert [config["FAULT"] for config in finalists(database)] == ["none"]


def test_a_problem_that_fails_does_not_stop_the_others(tune, database):
    kernel, hopeless = toys.kernel(), toys.kernel(toys.variant(faults=("wrong", "idle")), name="hopeless")
    broken = toys.kernel(replace(toys.variant(), promising=lambda *_: 1 / 0), name="broken")
    results = tune(toys.job(kernel, note="no reference"), toys.job(hopeless), toys.job(broken), toys.job(kernel))
    errors = {(each.op, each.problem["note"]): each.error for each in results}
    assert "ArithmeticError: cannot double" in errors["doubler", "no reference"]
    assert errors["hopeless", ""].startswith("none of 2 configs passed")
    assert errors["broken", ""] == "listing its configs failed: ZeroDivisionError: division by zero"
    assert errors["doubler", ""] is None
    assert len(Store(database).races()) == 1
    assert len(Store(database).searches(kernel="hopeless")[0].trials) == 2


def test_a_launch_gets_the_winner_and_a_rerun_skips_it_unless_forced(tune, session, store, database):
    job = toys.job(toys.kernel())
    (first,) = tune(job)
    choice = next(ranked(job.kernel, job.problem, session.device, store.catalog()))
    assert (choice.config, choice.source, choice.stale) == (first.config, "user", False)
    (again,) = tune(job)
    assert (again.status, again.config, again.us, again.trials) == ("skipped", first.config, first.us, 0)
    assert len(Store(database).runs()) == 1
    (forced,) = tune(job, settings=Settings(force=True, trials=1))
    assert forced.status == "tuned"
    assert forced.previous_us is not None
    assert len(Store(database).races()) == 2


def test_a_race_keeps_each_variants_best_and_few_others(tune, database):
    blocks = 32, 64, 128, 256
    tune(toys.job(toys.kernel(toys.variant("one", blocks=blocks), toys.variant("other", blocks=blocks))))
    assert {config["variant"] for config in finalists(database)} == {"one", "other"}
    assert len(finalists(database)) <= 4


def test_problems_that_share_a_race_are_tuned_once(tune):
    kernel = toys.kernel(incidental=("note",))
    (result,) = tune(toys.job(kernel, count=2, note="a"), toys.job(kernel, count=3, note="b"))
    assert result.count == 5


@pytest.mark.parametrize(("winner_fault", "status"), [("none", "rechecked"), ("wrong", "tuned")])
def test_a_recheck_searches_only_if_the_winner_lost_ground(tune, session, tmp_path, database, winner_fault, status):
    job = toys.job(toys.kernel(toys.variant(faults=("none", "wrong"), blocks=(32, 64, 128))))
    tune(job, settings=Settings(trials=1))
    (race,), runs = Store(database).races(), Store(database).runs()
    winner = race.finalists[0]._replace(config={"variant": "toy", "FAULT": winner_fault, "BLOCK": 32}, us=1e9)
    old = FallbackStore(tmp_path / "old.sqlite")
    old.add([*runs, replace(race, triton="3.0.0", finalists=(winner,))])
    (result,) = session.tune([job], old, Settings(recheck=True))
    assert (result.status, result.trials) == (status, 1 if status == "rechecked" else 6)
    choice = next(ranked(job.kernel, job.problem, session.device, old.catalog()))
    assert (choice.race.triton, choice.config["FAULT"]) == (triton.__version__, "none")


def test_a_budget_goes_first_to_count_times_time(session, store, monkeypatch):
    monkeypatch.setattr("tilefit.tuner.run.schedule._MAX_IN_FLIGHT", 1)
    kernel = toys.kernel()
    jobs = [toys.job(kernel, m, count) for m, count in ((1, 1), (2, 1000), (3, 30))]
    results = session.tune(jobs, store, Settings(budget=3600, trials=1))
    assert [each.problem["m"] for each in results] == [2, 3, 1]


def test_a_budget_that_runs_out_cuts_even_a_stuck_problem_and_the_session_goes_on(tune, database, monkeypatch):
    monkeypatch.setattr("tilefit.tuner.run.schedule._GRACE_SECONDS", 0)
    stuck = toys.kernel(reference=lambda problem, args: time.sleep(3600))
    results = tune(toys.job(stuck, 1), toys.job(stuck, 2), settings=Settings(budget=0.5))
    assert [each.status for each in results] == ["unfinished"] * 2
    assert Store(database).races() == []
    assert [each.status for each in tune(toys.job(toys.kernel()))] == ["tuned"]


@pytest.mark.parametrize("sizes", [(2**20, 2**20), (2**31 - 1, 2**31 - 1)])
def test_an_absurd_shape_is_refused_before_any_work(tune, database, sizes):
    kernel = toys.kernel()
    with pytest.raises(ValueError, match=rf"m={sizes[0]} .* limit"):
        tune(toys.job(kernel), toys.job(kernel, sizes[0], width=sizes[1]))
    assert Store(database).races() == []


def test_the_worker_holds_no_inputs_of_finished_problems(tune, session):
    def reference(problem, args):
        import gc

        from tilefit.tuner.measure.inputs import Inputs

        if held := sum(type(each) is Inputs for each in gc.get_objects()) - 1:
            raise MemoryError(f"{held} earlier inputs are alive")
        toys.reference(problem, args)

    kernel = toys.kernel(reference=reference)
    assert [each.error for each in tune(*(toys.job(kernel, m) for m in (1, 2, 3)))] == [None] * 3


def test_a_worker_that_is_killed_while_idle_costs_no_trial(tune, session):
    tune(toys.job(toys.kernel(), 1))
    workers = psutil.Process(session._pool._spawner._server.pid).children()
    assert workers
    for worker in workers:
        worker.kill()
    while any(worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1 for worker in workers):
        time.sleep(0.01)
    (result,) = tune(toys.job(toys.kernel(), 2))
    assert (result.status, result.failures) == ("tuned", {})


def test_bench_times_all_contenders_and_survives_its_peers(tune, session, store, database):
    def refuses(problem, args):
        raise NotImplementedError("needs more rows")

    peers = {
        "refuses": refuses,
        "dies": lambda problem, args: os.abort,
        "adds": lambda problem, args: lambda: args.x + args.x,
        "syncs": lambda problem, args: lambda: args.x.sum().item(),
    }
    job = toys.job(toys.kernel(peers=peers))
    (tuned,) = tune(job)
    (result,) = session.bench([job], store, {job: {"elsewhere": 1.5}})
    syncs = "syncs" if session.device.interprets else "syncs (no graph)"
    assert (result.config, result.source, set(result.peers)) == (tuned.config, "user", {"adds", syncs})
    assert result.refused["refuses"] == "NotImplementedError: needs more rows"
    assert "Aborted" in result.refused["dies"]
    assert result.tb_per_s == pytest.approx(160 / result.us / 1e6)
    assert {(row.role, row.name): row.us for row in Store(database).benchmarks(run_id=result.run_id)} == {
        ("tuned", "user"): result.us,
        ("heuristic", "heuristic"): result.heuristic_us,
        ("peer", "adds"): result.peers["adds"],
        ("peer", syncs): result.peers[syncs],
        ("recorded", "elsewhere"): 1.5,
    }


def test_bench_gives_no_time_for_a_wrong_result(session, store, database):
    jobs = [toys.job(toys.kernel(toys.variant(faults=("wrong",)), name="wrong")), toys.job(toys.kernel())]
    results = {each.op: each for each in session.bench(jobs, store)}
    assert results["wrong"].us is None
    assert "1 of 20 values differ" in results["wrong"].error
    assert {row.kernel for row in Store(database).benchmarks()} == {"doubler"}


@pytest.mark.gpu
def test_ceilings_are_those_of_some_gpu(session):
    ceilings = session.ceilings()
    assert 1e11 < ceilings["memory"] < 2e13
    assert 1e13 < ceilings["bf16"] < ceilings["int8"] * 2 < 4e16
    assert 0.1 < ceilings["launch"] < 10
