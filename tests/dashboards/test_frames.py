import dataclasses

import pandas as pd
import pytest
from reported import H200, MARKUP, benched, model_benched, raced, read, run
from results import FACTS, H100, problem

from tilefit import dashboards
from tilefit.dashboards import frames
from tilefit.dashboards.gaps import by_shape, needs
from tilefit.dashboards.results import Results
from tilefit.dashboards.subjects import KernelInfo
from tilefit.db import location
from tilefit.db.lookup import Catalog
from tilefit.db.records import DeviceId
from tilefit.db.store import Store

FRAMES = [dashboards.winners, dashboards.trials, dashboards.benchmarks, dashboards.coverage]


def test_winners(sample):
    found = frames.winners(read(sample, device="H100")).set_index(["op", "problem"])
    assert found["stale"].to_dict() == {
        ("fp8_mm", "m=16 n=4096 k=4096"): False,
        ("fp8_mm", "m=1024 n=4096 k=4096"): True,
        ("int8_mm", "m=16 n=4096 k=4096 bias=true"): False,
    }
    assert list(found["speedup"]) == [2, 1, 1.25]
    assert list(found["share_of_limit"]) == pytest.approx([8 / 10, 102.4 / 200, 8 / 12])
    first = found.iloc[0]
    assert (first["config"], first["knob.BLOCK"], first["problem.m"]) == ("variant=portable BLOCK=32", 32, 16)
    assert (first["tb_per_s"], first["tflop_per_s"]) == pytest.approx((1.6, 160))


def test_trials_include_those_of_a_search_that_nothing_won(sample):
    found = dashboards.trials(sample).sort_values(["problem.m", "number"])
    assert list(found["status"]) == ["crash", "ok", "compile_error", "ok", "ok", "wrong"]
    assert found["us"].sum() == 41 and MARKUP in set(found["reason"])
    assert found["knob.BLOCK"].dtype == "Int64"


def test_a_benchmarks_speedup_is_ours_over_that_contender(sample):
    found = dashboards.benchmarks(sample, op="fp8_mm").set_index(["problem.m", "role"])["speedup"].to_dict()
    small = {(16, "tuned"): 1, (16, "heuristic"): 2, (16, "peer"): 3}
    assert found == small | {(1024, "tuned"): 1, (1024, "peer"): 2, (1024, "recorded"): 0.5}


def test_coverage_holds_gpus_to_each_other_but_not_the_interpreter(sample):
    found = dashboards.coverage(sample)
    assert found.groupby("device").size().to_dict() == {"cpu-interpreter": 1, "h100": 4, "h200": 3}
    missing = found[(found["device"] == "h200") & (found["status"] == "untuned")]
    assert "tilefit tune product m=1024 n=4096 k=4096 bias=false dtype=fp8" in set(missing["command"])


def test_a_models_needs_follow_the_lookup(sample):
    results = read(sample, device="h100")
    wanted = [results.subjects.of("product", problem(m)) for m in (7, 12, 16, 24, 1024)]
    wanted.append(results.subjects.of("product", problem(dtype="int8")))
    found = needs(results, wanted, alone=True)
    assert [need.status for need in found] == ["failed", "nearest", "tuned", "nearest", "stale", "untuned"]
    assert found[1].detail == "borrows from m=16 n=4096 k=4096"
    commands = {need.status: need.command(batches) for need, batches in by_shape(found)}
    assert commands["nearest"] == "tilefit tune fp8_mm m=12,24 n=4096 k=4096"
    assert commands["stale"] == "tilefit tune fp8_mm m=1024 n=4096 k=4096 --stale"
    assert commands["tuned"] is None


def test_a_model_timed_inside_vllm_is_no_problem_to_tune(database):
    bench = run("bench", "bench")
    Store(database).add([bench, *model_benched(bench, "model", "decode", 1, 9.0, stock=10.0)])
    assert len(dashboards.benchmarks(database)) == 2 and dashboards.coverage(database).empty


def test_a_new_gpu_borrows_from_its_architecture_only(sample):
    for device, status in ((DeviceId("h20", 90, 78), "nearest"), (DeviceId("a100", 80, 108), "untuned")):
        results = read(sample, device=device.name, here=device)
        assert [need.status for need in needs(results, [results.subjects.of("product", problem())])] == [status]


def test_another_triton_release_is_stale(database):
    tune = run("tune")
    Store(database).add([tune, raced(tune, 16, 10.0, triton="2.1.0")])
    assert dashboards.winners(database)["stale"].all()
    assert read(database).winners[0].staleness == "tuned under Triton 2.1, not 3.6"


@pytest.mark.parametrize(("installed", "stale"), [("3.6.0", False), ("3.9.1", False), ("3.99.0", True)])
def test_a_shipped_race_is_fresh_under_every_tested_triton(tmp_path, monkeypatch, installed, stale):
    tune = run("tune")
    Store(tmp_path / "shipped.sqlite").add([tune, raced(tune, 16, 10.0, triton="3.8.0")])
    monkeypatch.setattr(location, "SHIPPED", tmp_path / "shipped.sqlite")
    facts = dataclasses.replace(FACTS, triton=installed)
    (winner,) = Results(None, shipped=True, kernels={FACTS.name: KernelInfo(facts, {})}).winners
    (match,) = Catalog(shipped=True).matches(facts, problem(16), tune.device)
    assert (winner.staleness is not None, match.stale) == (stale, stale)


def test_the_users_race_beats_the_shipped_one_and_a_named_database_is_read_alone(sample, database, monkeypatch):
    monkeypatch.setattr(location, "SHIPPED", sample)
    monkeypatch.delenv("TILEFIT_SHIPPED", raising=False)
    assert set(dashboards.winners()["source"]) == {"shipped"} and not database.exists()
    tune = run("mine", device=H200, day=-1)
    Store(database).add([tune, raced(tune, 16, 9.0)])
    assert dashboards.winners(device="h200")[["us", "source"]].values.tolist() == [[9, "user"]]
    assert (len(dashboards.winners(database)), len(dashboards.winners(database, shipped=True))) == (1, 5)
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")
    assert len(dashboards.winners()) == 1


@pytest.mark.parametrize("frame", FRAMES)
def test_an_empty_database_has_the_same_fixed_columns(frame, sample, database):
    Store(database)
    empty, full = frame(database), frame(sample)
    assert empty.empty
    pd.testing.assert_series_equal(empty.dtypes, full.dtypes[: len(empty.columns)], check_index_type=False)


def test_a_missing_database_warns_and_is_not_made(database):
    with pytest.warns(UserWarning, match="does not exist"):
        assert dashboards.winners(database).empty
    assert not database.exists()


def test_an_operator_stands_for_its_kernel(sample):
    assert list(dashboards.winners(sample, op="fp8_mm", device="h100")["op"]) == ["product"] * 3


def test_unknown_filters_say_what_there_is(sample):
    with pytest.raises(ValueError, match="cpu-interpreter, h100, h200"):
        dashboards.winners(sample, device="h10")
    with pytest.raises(ValueError, match="fp8_mm, product"):
        dashboards.winners(sample, op="prodcut")


def test_slices_of_one_card_are_told_apart(database):
    runs = run("whole"), run("slice", device=H100._replace(sm_count=60))
    Store(database).add([*runs, *(raced(each, 16, 10.0) for each in runs)])
    assert list(dashboards.winners(database, device="h100")["device"]) == ["h100 (60 SMs)", "h100 (132 SMs)"]


def test_a_time_of_zero_has_no_rates(database):
    bench = run("bench", "bench")
    Store(database).add([bench, raced(bench, 16, 0.0, heuristic_us=1.0), *benched(bench, 16, 0.0)])
    assert dashboards.winners(database)[["speedup", "tb_per_s"]].isna().all(axis=None)
    assert dashboards.benchmarks(database)["speedup"].isna().all()
    assert not read(database).timings
