import dataclasses
import threading

import numpy
import pytest
import torch

from tilefit import kernels
from tilefit.db.lookup import Catalog
from tilefit.db.records import TESTED_TRITONS, Cost, Finalist, Race, Run
from tilefit.db.store import Store
from tilefit.kernels.core import operator
from tilefit.kernels.core.choice import Chooser
from tilefit.kernels.core.device import Device, identify
from tilefit.kernels.core.program import Program
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.grouped.experts import FUSED_EXPERTS
from tilefit.kernels.packed.gptq import GPTQ_GEMM
from tilefit.kernels.products.scaled import SCALED_MM, ScaledProblem
from tilefit.tuner.workloads.suite import suite_jobs

H100 = Device("h100", 90, 132)
PROBLEM = ScaledProblem(16, 64, 256, "int8")


def race(device, *configs, problem=PROBLEM, triton=SCALED_MM.facts.triton, run_id="run", kernel=SCALED_MM):
    finalists = [Finalist(each, 1.0, 0.0, kernel.facts.fingerprints[each["variant"]]) for each in configs]
    return Race(
        run_id=run_id,
        kernel=kernel.name,
        problem=kernel.stored(problem),
        device=device.id,
        triton=triton,
        finalists=tuple(finalists),
        heuristic_us=2.0,
        cost=Cost(1),
    )


def portable(device, **knobs):
    return SCALED_MM.heuristics(PROBLEM, device)[-1] | knobs


def first_choice(races, problem=PROBLEM, kernel=SCALED_MM):
    return next(Chooser(Catalog.of(races, shipped=False)).choices(kernel, problem, H100))


@pytest.fixture
def launch(device, monkeypatch):
    """Calls the operator, checks the result, and gives the pipeline depth that ran and where it came from."""
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")
    build, run = Program.__init__, Program.run
    plans, seen = {}, []
    monkeypatch.setattr(Program, "__init__", lambda self, *args: plans.update({self: args[0]}) or build(self, *args))
    monkeypatch.setattr(Program, "run", lambda self, *args: (seen.append(plans[self].launches[0]), run(self, *args)))
    monkeypatch.setattr(operator, "observers", [lambda launched: seen.append(launched[0].source)])
    a, b = (torch.ones(rows, 256, dtype=torch.int8, device=device) for rows in (16, 64))

    def call():
        out = kernels.int8_scaled_mm(a, b.T, torch.ones(16, device=device), torch.ones(64, device=device), torch.half)
        assert (out == 256).all()
        return seen[-2].arguments["STAGES"], seen[-1]

    return call


def store(database, device, *configs):
    run = Run(kind="tune", device=identify(device).id, versions={})
    Store(database).add([run, race(identify(device), *configs, run_id=run.id)])


def test_a_stored_winner_is_launched_after_reload(launch, database, device):
    assert launch()[1] == "heuristic"
    store(database, device, portable(identify(device), num_stages=3))
    assert launch()[1] == "heuristic"
    kernels.reload()
    assert launch() == (3, "user")


def test_an_override_nests_and_belongs_to_its_thread_and_operator(launch):
    before, elsewhere = launch(), []
    with kernels.override(kernels.int8_scaled_mm, {"num_stages": 3}), kernels.override("fp8_scaled_mm", num_stages=6):
        assert launch() == (3, "override")
        with kernels.override("scaled_mm", num_stages=1):
            assert launch() == (1, "override")
        thread = threading.Thread(target=lambda: elsewhere.append(launch()))
        thread.start()
        thread.join()
    assert [launch()] == elsewhere == [before]


@pytest.mark.parametrize(
    ("op", "knobs", "message"),
    [
        ("int8_scaled_m", {}, "did you mean int8_scaled_mm"),
        ("int8_scaled_mm", {"BLOCK_Q": 1}, "no knob 'BLOCK_Q'"),
        ("int8_scaled_mm", {"BLOCK_M": 17}, "BLOCK_M must be one of"),
        ("int8_scaled_mm", {"variant": "cuda"}, "no variant 'cuda'"),
        ("int8_scaled_mm", {"BLOCK_M": 256, "BLOCK_N": 256}, "not a valid config"),
    ],
)
def test_a_bad_override_says_why(op, knobs, message, launch):
    with pytest.raises(ValueError, match=message), kernels.override(op, knobs):
        launch()


def test_a_winner_that_fails_to_build_falls_through_with_a_warning(launch, database, device, monkeypatch):
    card, variant = identify(device), SCALED_MM.variant("triton")
    plan = variant.plan
    store(database, device, portable(card, num_stages=6), portable(card, num_stages=3))

    def fails_at_depth_six(target, problem, args, config):
        plan(target, problem, args, config)
        if config["num_stages"] == 6:
            raise RuntimeError("out of registers")

    monkeypatch.setitem(vars(variant), "plan", fails_at_depth_six)
    with pytest.warns(UserWarning, match="out of registers"):
        assert launch() == (3, "user")


@pytest.mark.parametrize("damage", [{"BLOCK_M": 17}, {"BLOCK_M": 16.0}, {"extra": 1}, {"BLOCK_M": 256, "BLOCK_N": 256}])
def test_an_invalid_finalist_is_passed_over(damage):
    runner_up = portable(H100, num_stages=3)
    assert first_choice([race(H100, portable(H100, **damage), runner_up)]).config == runner_up


def test_the_nearest_race_never_crosses_an_exact_field():
    races = [race(H100, portable(H100))]
    assert first_choice(races, PROBLEM._replace(out="fp16", bias=True)).source == "user"
    assert first_choice(races, PROBLEM._replace(m=24)).source == "nearest"
    assert first_choice(races, PROBLEM._replace(dtype="fp8")).source == "heuristic"


@pytest.mark.parametrize("release", TESTED_TRITONS)
@pytest.mark.filterwarnings("error")
def test_gluon_runs_at_once_under_a_tested_triton(triton_release, release):
    triton_release(f"{release}.0")
    assert first_choice([]).config["variant"] == "gluon"


def test_under_an_untested_triton_gluon_waits_for_a_race_of_its_source(triton_release):
    triton_release("3.99.0")
    gluon, plain = SCALED_MM.heuristics(PROBLEM, H100)
    earlier = race(H100, gluon, plain, triton="3.8.0")
    proof = race(H100, gluon, problem=PROBLEM._replace(n=4096), triton="3.99.1")
    of_older_source = dataclasses.replace(proof, finalists=(proof.finalists[0]._replace(fingerprint="older"),))
    with pytest.warns(UserWarning, match="Triton 3.99 is not a tested.*: tilefit tune --suite --force$") as warned:
        assert first_choice([]).config == plain
        assert first_choice([earlier])[:2] == (plain, "user")
        assert first_choice([earlier, of_older_source])[:2] == (plain, "user")
    assert len(warned) == 1
    assert first_choice([earlier, proof])[:2] == (gluon, "user")


def test_the_advised_command_races_every_variant_that_needs_proof():
    jobs = suite_jobs(None)
    raced = {(job.kernel, each["variant"]) for job in jobs for each in job.kernel.heuristics(job.problem, H100)}
    needed = {(kernel, each.name) for kernel in KERNELS.values() for each in kernel.variants if each.needs_proof}
    assert needed and not {(kernel.name, variant) for kernel, variant in needed - raced}


def test_cpu_tensors_run_the_reference_without_the_interpreter(python):
    script = """
import torch, tilefit.kernels as kernels
a = torch.full((2, 3), 2, dtype=torch.int8)
print(kernels.int8_scaled_mm(a, a.T, torch.ones(2), torch.tensor([1.0, -0.5]), torch.half).tolist())
"""
    assert python("-c", script, TRITON_INTERPRET=None).strip() == "[[12.0, -6.0], [12.0, -6.0]]"


def test_numpy_scalars_are_taken_as_the_numbers_they_hold(device):
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=device)
    assert kernels.per_token_quant_fp8_ue8m0(x, numpy.int64(32))[1].tolist() == [[0x77777777]]


def test_reloading_inside_an_override_does_not_keep_it(launch):
    before = launch()
    with kernels.override("int8_scaled_mm", num_stages=1):
        kernels.reload()
    assert launch() == before


def test_a_neighbours_winner_is_not_borrowed_into_a_nearly_empty_wave():
    tuned = ScaledProblem(1024, 4096, 4096, "int8")
    winner = SCALED_MM.heuristics(tuned, H100)[0]
    races = [race(H100, winner, problem=tuned)]
    assert (winner["BLOCK_M"], winner["BLOCK_N"]) == (128, 256)  # 128 tiles for 132 SMs
    assert first_choice(races, tuned._replace(m=1000))[:2] == (winner, "nearest")
    assert first_choice(races, tuned._replace(m=1030)).config["BLOCK_N"] < 256


def test_a_runner_up_is_judged_when_the_winner_cannot_run():
    tuned = GPTQ_GEMM.problem(16, 16384, 7168)
    stream, ring, _ = GPTQ_GEMM.heuristics(tuned, H100)
    races = [race(H100, stream, ring, problem=tuned, kernel=GPTQ_GEMM)]
    assert ring["BLOCK_M"] == 16  # At 24 rows it would unpack every weight twice.
    assert first_choice(races, tuned._replace(m=24), GPTQ_GEMM).config["BLOCK_M"] == 32


def test_a_decode_race_does_not_serve_a_prefill_above_it():
    tuned = FUSED_EXPERTS.problem(16, 768, 2048, 128, 8, "none")
    races = [race(H100, *FUSED_EXPERTS.heuristics(tuned, H100), problem=tuned, kernel=FUSED_EXPERTS)]
    assert first_choice(races, tuned._replace(m=24), FUSED_EXPERTS).source == "nearest"
    assert first_choice(races, tuned._replace(m=8192), FUSED_EXPERTS).config["variant"] == "gluon"


@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.batch and kernel.usual])
def test_races_of_one_phase_never_serve_the_other(name):
    kernel = KERNELS[name]
    decode, prefill = (kernel.usual[0]._replace(**{kernel.batch: m}) for m in (16, 65536))
    for tuned, wanted in ((decode, prefill), (prefill, decode)):
        races = [race(H100, *kernel.heuristics(tuned, H100), problem=tuned, kernel=kernel)]
        assert first_choice(races, wanted, kernel)[:2] == (kernel.heuristics(wanted, H100)[0], "heuristic")


@pytest.mark.parametrize("m", [16, 512])
def test_few_rows_for_each_expert_do_not_serve_many(m):
    kernel = KERNELS["grouped_fp8_blockwise_mm"]
    tuned = kernel.problem(m, 7168, 128, 256)
    unsearched = kernel.heuristics(tuned, H100)[0] | {"num_stages": 5}
    races = [race(H100, unsearched, problem=tuned, kernel=kernel)]
    assert first_choice(races, tuned._replace(m=2 * m), kernel).config == unsearched
    assert first_choice(races, tuned._replace(m=65536), kernel).config["variant"] == "gluon"


def test_an_unusual_winner_serves_its_own_weights_but_not_others():
    tuned = ScaledProblem(512, 4096, 4096, "int8")
    usual, unusual = SCALED_MM.heuristics(tuned, H100)
    for winner, elsewhere in ((usual, "nearest"), (unusual, "heuristic")):
        races = [race(H100, winner, problem=tuned)]
        assert first_choice(races, tuned._replace(m=500))[:2] == (winner, "nearest")
        assert first_choice(races, tuned._replace(k=5120)).source == elsewhere


def test_a_gluon_winner_stored_without_the_admit_knob_still_runs():
    stored = {"variant": "gluon", "BLOCK_M": 16, "BLOCK_N": 64, "num_stages": 10, "split_k": 2}
    stored |= {"programs_per_sm": 2, "band": 8, "prefetch_mb": 16}
    assert first_choice([race(H100, stored)])[:2] == (stored | {"admit": "early"}, "user")
