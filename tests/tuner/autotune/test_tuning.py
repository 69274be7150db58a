"""What `tilefit run --tune` does at a new key."""

import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from autotuned import DEVICE, TritonsTimer, add, add_kernel, config, tuned_add
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from tilefit.db.store import Store
from tilefit.tuner.autotune import tuning, workers
from tilefit.tuner.run import machine

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("restart")]
THREE = [config(32), config(64), config(128)]


def statuses(trials):
    return {(trial.config["BLOCK"], trial.config["SKEW"]): trial.status for trial in trials}


def test_a_new_key_is_tuned_on_copies_and_stored(database, searches, capsys):
    kernel = tuned_add(THREE)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert add(kernel) == {1}
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert add(kernel) == {1} and kernel.do_bench.calls == 0
    (race,), (trials,) = Store(database).races(), searches()
    assert (race.kernel, race.problem) == ("autotuned.add_kernel", {"n": 100, "dtypes": "fp32/fp32"})
    assert [trial.status for trial in trials] == ["ok"] * 3
    assert kernel.best_config in THREE and kernel.best_config.kwargs["BLOCK"] == race.finalists[0].config["BLOCK"]
    assert kernel.configs_timings[kernel.best_config][0] == pytest.approx(race.finalists[0].us / 1000)
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and "tuned autotuned.add_kernel n=100" in printed.err


def test_a_python_without_memfd_create_tunes(searches, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert add(tuned_add(THREE)) == {1} and len(searches()) == 1 and gc.isenabled()


def test_workers_outlast_the_thread_that_started_them(searches):
    workers.close_workers()
    with ThreadPoolExecutor(1) as backward:
        assert backward.submit(lambda: add(tuned_add(THREE))).result() == {1}
    assert add(tuned_add(THREE), n=50) == {1} and len(searches()) == 2


def test_only_tuning_starts_a_server_ahead_and_only_one(restart):
    workers.close_workers()
    for tune in (False, True, True):
        restart(tune=tune)
        tuned_add(THREE)
        assert len(workers._early) == tune


@pytest.mark.parametrize(("variable", "is_kept"), [("SET_BY_THE_PROGRAM", True), ("TRITON_SET_BY_THE_PROGRAM", False)])
def test_workers_get_the_environment_of_the_first_key(variable, is_kept, searches, monkeypatch):
    def check(named):
        assert os.environ[variable] == "1" and "REMOVED_BY_THE_PROGRAM" not in os.environ

    workers.close_workers()
    monkeypatch.setenv("REMOVED_BY_THE_PROGRAM", "1")
    kernel = tuned_add([config(block, pre_hook=check) for block in (32, 64)])
    (early,) = workers._early
    monkeypatch.setenv(variable, "1")
    monkeypatch.delenv("REMOVED_BY_THE_PROGRAM")
    assert add(kernel) == {1} and len(searches()) == 1
    assert (early._server.poll() is None) == is_kept


def test_a_later_process_times_nothing(restart, searches):
    add(first := tuned_add(THREE))
    restart(tune=True)
    second = tuned_add(THREE)
    assert add(second) == {1}
    assert (len(searches()), second.do_bench.calls, second.best_config) == (1, 0, first.best_config)
    add(second, dtype=torch.float16)
    assert len(searches()) == 2


@pytest.mark.parametrize("seed", range(3))
def test_configs_that_disagree_never_win_wherever_they_are_listed(seed, searches, capsys):
    # The wrong ones need the fewest programs, and two of them agree with each other.
    configs = [config(16), config(32), config(64), config(128, 1), config(256, 1), config(512, 2)]
    random.Random(seed).shuffle(configs)
    assert add(kernel := tuned_add(configs)) == {1} and kernel.best_config.kwargs["SKEW"] == 0
    assert statuses(searches()[0]) == {
        (each.kwargs["BLOCK"], each.kwargs["SKEW"]): "wrong" if each.kwargs["SKEW"] else "ok" for each in configs
    }
    assert "disagree with the others" in (said := capsys.readouterr().err) and "BLOCK=512 SKEW=2" in said
    assert all(trial.reason.startswith("total_ptr: ") for trial in searches()[0] if trial.status == "wrong")


def test_without_a_majority_nothing_is_stored_and_triton_is_spared_the_crash(database, capsys):
    add(kernel := tuned_add([config(16, pre_hook=lambda named: os._exit(1)), config(32), config(64, 1)]))
    assert kernel.do_bench.calls == 2 and not Store(database).races()
    assert "left to Triton's autotuner: its configs disagree" in capsys.readouterr().err


def test_uninitialized_memory_hides_no_error(searches):
    kernel = tuned_add([config(32), config(64), config(128, 1)])
    buffer = torch.full((200,), 1e30, device=DEVICE)
    buffer[:100] = 1
    kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](buffer[:1], torch.ones(100, device=DEVICE), 100)
    assert statuses(searches()[0])[128, 1] == "wrong" and set(buffer[:100].tolist()) == {2}


def test_a_crash_a_hang_and_a_lack_of_memory_cost_one_trial_each(searches, monkeypatch):
    monkeypatch.setattr(machine, "_LAUNCH_SECONDS", 4)
    configs = [
        config(256, pre_hook=lambda named: os.kill(os.getpid(), signal.SIGSEGV)),
        config(512, pre_hook=lambda named: time.sleep(600)),
        config(32),
        config(1024, pre_hook=lambda named: named["x_ptr"].new_empty(1 << 50)),
        config(2048, pre_hook=lambda named: os._exit(1)),
        config(64),
    ]
    assert add(tuned_add(configs)) == {1}
    failed = {256: "crash", 512: "timeout", 1024: "launch_error", 2048: "crash"}
    assert {block: status for (block, _), status in statuses(searches()[0]).items()} == {32: "ok", 64: "ok", **failed}


def test_many_configs_are_searched_after_a_vote_of_a_few(restart, searches, monkeypatch):
    monkeypatch.setattr(tuning, "_TRIED_IN_FULL_PER_CORE", 0)
    options = [{"num_warps": warps, "num_stages": stages} for warps in (1, 2, 4, 8) for stages in range(1, 6)]
    configs = [config(block, int(block == 256), **each) for block in (16, 32, 64, 128, 256) for each in options]
    assert add(tuned_add(configs), n=20) == {1}
    restart(tune=True)
    add(tuned_add(configs), n=20)
    (trials,) = searches()
    assert 32 <= len(trials) <= 48
    assert all((trial.status == "wrong") == bool(trial.config["SKEW"]) for trial in trials)


def test_only_an_added_config_is_tried(restart, searches):
    add(tuned_add(THREE))
    for added in ([config(16)], [config(16), config(256, 1)], [config(256, 1)]):
        restart(tune=True)
        assert add(tuned_add([*added, *THREE])) == {1}
    assert list(map(statuses, searches()[1:])) == [{(16, 0): "ok"}, {(256, 1): "wrong"}]


def test_pruning_runs_once_on_the_real_arguments(searches):
    seen = []

    def prune(configs, named, **keywords):
        seen.append(named["x_ptr"].max().item())
        return [each for each in configs if each.kwargs["BLOCK"] > 32]

    by = {"early_config_prune": prune, "perf_model": lambda BLOCK, **others: BLOCK, "top_k": 2}
    add(tuned_add([*THREE, config(256)], prune_configs_by=by))
    assert seen == [99] and set(statuses(searches()[0])) == {(64, 0), (128, 0)}


@pytest.mark.parametrize("option", ["reset_to_zero", "restore_value"])
def test_resetting_and_restoring_give_tritons_results(option, restart, searches, monkeypatch):
    def two_calls():
        kernel = tuned_add([*THREE, config(256, 1)], **{option: ["total_ptr"]})
        return add(kernel, start=5), add(kernel, start=5)

    tuned = two_calls()
    restart(tune=False)
    looked_up = two_calls()
    monkeypatch.setenv("TILEFIT_AUTOTUNE", "0")
    assert tuned == looked_up == two_calls() == ({0 if option == "reset_to_zero" else 5}, {5})
    assert statuses(searches()[0])[256, 1] == "wrong"


def test_hooks_run_around_each_trial_on_the_copies(searches, tmp_path):
    log, saved = tmp_path / "log", {}

    def note(word):
        with log.open("a") as file:
            print(word, os.getpid(), file=file)

    def before(named, reset_only=False):
        note("reset" if reset_only else "before")
        saved["total"] = named["total_ptr"].clone()

    def after(named, exception):
        note("after")
        named["total_ptr"].copy_(saved["total"])

    configs = [
        config(block, skew, pre_hook=lambda named: note("config")) for block, skew in [(32, 0), (64, 0), (128, 1)]
    ]
    assert add(tuned_add(configs, pre_hook=before, post_hook=after)) == {1}
    lines = [line.split() for line in log.read_text().splitlines()]
    assert [word for word, pid in lines if int(pid) == os.getpid()] == ["reset", "config"]
    in_worker = [word for word, pid in lines if int(pid) != os.getpid()]
    assert in_worker and in_worker == ["config", "before", "after"] * (len(in_worker) // 3)
    assert statuses(searches()[0])[128, 1] == "wrong"


def test_a_tensor_that_a_hook_captured_is_a_copy_too(searches):
    total, x = torch.ones(100, device=DEVICE), torch.ones(100, device=DEVICE)
    kernel = tuned_add([config(block, pre_hook=lambda named: total.mul_(2)) for block in (128, 256)])
    kernel[(1,)](total, x, 100)
    assert set(total.tolist()) == {3} and len(searches()) == 1


@triton.jit
def negated(x):
    return -x


@triton.jit
def copy_kernel(source, outs, SIGN: tl.constexpr, unused, ROWS: tl.constexpr, HALF: tl.constexpr, TWO: tl.constexpr):
    tl.static_assert(HALF * TWO == ROWS)
    outs[0].store([tl.program_id(0) * ROWS, 0], SIGN(source.load([tl.program_id(0) * ROWS, 0])))
    tl.store(outs[1], 7)


@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and torch.cuda.is_available(),
    reason="Triton 3.6's own launcher takes no descriptor inside a tuple",
)
def test_descriptors_tuples_functions_and_heuristics_on_both_sides(searches):
    def set_blocks(named):
        named["source"].block_shape = named["outs"][0].block_shape = [named["ROWS"], 16]

    inner = triton.heuristics({"HALF": lambda named: named["source"].block_shape[0] // named["TWO"]})(copy_kernel)
    configs = [triton.Config({"ROWS": rows}, pre_hook=set_blocks) for rows in (8, 16, 32)]
    kernel = triton.heuristics({"TWO": lambda named: 2})(triton.autotune(configs, key=["SIGN", "unused"])(inner))
    x = torch.randn(33, 16, device=DEVICE)[1:]
    out, flag = torch.empty_like(x), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    source, target = (TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, out))
    kernel[lambda meta: (len(x) // meta["ROWS"],)](source, (target, flag), negated, None)
    assert torch.equal(out, -x) and flag.item() == 7
    assert [trial.status for trial in searches()[0]] == ["ok"] * 3


def test_a_subclass_that_wraps_run_is_covered(searches):
    class Locking(Autotuner):
        lock = threading.Lock()

        def run(self, *args, **keywords):
            with self.lock:
                return super().run(*args, **keywords)

    kernel = Locking(add_kernel, add_kernel.arg_names, THREE, ["n"], None, None, cache_results=True)
    assert add(kernel) == {1} and len(searches()) == 1


class OwnLoop(Autotuner):
    def run(self, *args, **keywords):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        best = min(self.configs, key=lambda each: self._bench(*args, config=each, **keywords))
        return self.fn.run(*args, **keywords, **best.all_kwargs())


def unpicklable():
    lock = threading.Lock()
    return tuned_add([config(b, pre_hook=lambda named: lock.locked()) for b in (32, 64)], restore_value=["total_ptr"])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (unpicklable, "cannot be sent to a worker"),
        (lambda: tuned_add(THREE, key=["x_ptr"], restore_value=["total_ptr"]), "holds the tensor x_ptr"),
        (
            lambda: OwnLoop(
                add_kernel, add_kernel.arg_names, THREE, ["n"], None, ["total_ptr"], do_bench=TritonsTimer()
            ),
            "a way of its own",
        ),
    ],
)
def test_what_cannot_be_handled_goes_to_triton_with_one_line(make, reason, capsys):
    kernel = make()
    assert add(kernel) == add(kernel, n=50) == {1} and kernel.do_bench.calls
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tilefit: autotuned.add_kernel is left to Triton's autotuner") and reason in line


def test_nothing_is_tuned_during_a_capture_and_the_key_is_tuned_after_it(searches, monkeypatch):
    kernel = tuned_add(THREE, reset_to_zero=["total_ptr"])
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert add(kernel) == {1}
    assert not searches() and kernel.do_bench.calls == 0
    add(kernel)
    assert len(searches()) == 1


@pytest.mark.gpu
def test_a_real_capture(searches):
    kernel, total, x = tuned_add(THREE), torch.zeros(100, device=DEVICE), torch.ones(100, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](total, x, 100)
    graph.replay()
    assert set(total.tolist()) == {1} and not searches()


def test_results_outlast_a_broken_database(database, tmp_path, monkeypatch, capsys):
    database.write_text("no database" * 100)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert add(kernel := tuned_add(THREE)) == {1} and kernel.do_bench.calls == 0
    (kept,) = tmp_path.glob("tilefit/*.sqlite")
    assert len(Store(kept).races()) == 1 and "tilefit db merge" in capsys.readouterr().err


def test_the_worker_and_the_program_find_what_the_pool_compiled(python, tmp_path):
    settings = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    assert python("-m", "compile_captured", **settings).strip() == str([True] * 4)
