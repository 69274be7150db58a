import dataclasses
from datetime import timedelta

import optuna
import pytest
from optuna import visualization
from results import RUN, START

from tilefit.db.records import DeviceId, SearchLog, Trial
from tilefit.db.store import Store
from tilefit.kernels import fp8_scaled_mm
from tilefit.tuner import study

PROBLEM = {"m": 3, "n": 64, "k": 128}
CONFIGS = [
    {"variant": "triton", "BLOCK_M": block, "split_k": split, "swap": swap}
    for block in (16, 32, 64, 128)
    for split in (1, 2, 4)
    for swap in (False, True)
]
TRIALS = (
    *(Trial(number, each, "ok", each["BLOCK_M"] + (number * 7 % 6) / 10) for number, each in enumerate(CONFIGS)),
    Trial(len(CONFIGS), {"variant": "gluon", "admit": "late"}, "crash", None, "illegal access"),
)


def store_search(database, name, trials, day=0, device=RUN.device):
    run = dataclasses.replace(RUN, id=name, device=device, created=START + timedelta(days=day))
    Store(database).add([run, SearchLog(run_id=name, kernel="scaled_mm", problem=PROBLEM, trials=trials)])


def test_knobs_are_named_parameters_and_failures_keep_their_reasons(database):
    store_search(database, "only", TRIALS)
    found = study(fp8_scaled_mm, **PROBLEM)
    assert [(each.params, each.value) for each in found.trials] == [(each.config, each.us) for each in TRIALS]
    assert (found.best_params, found.best_value) == (CONFIGS[0], 16)
    assert found.trials[-1].state == optuna.trial.TrialState.FAIL
    assert found.trials[-1].user_attrs == {"status": "crash", "reason": "illegal access"}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optunas_importances_find_the_knob_that_matters(database):
    store_search(database, "only", TRIALS)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator()  # The others need scikit-learn.
    found = study("fp8_scaled_mm", PROBLEM)
    assert next(iter(optuna.importance.get_param_importances(found, evaluator=evaluator))) == "BLOCK_M"
    assert visualization.plot_param_importances(found, evaluator).data[0].y[-1] == "BLOCK_M"


def test_optunas_plots_show_a_shipped_search_of_several_variants():
    found = study("fp8_scaled_mm", m=16, n=7168, k=16384, device="h100")
    assert {each.params["variant"] for each in found.trials} == {"folded", "gluon", "triton"}
    assert len(visualization.plot_optimization_history(found).data[0].y) == len(found.trials)
    for plot in (visualization.plot_slice, visualization.plot_contour, visualization.plot_parallel_coordinate):
        assert plot(found, ["BLOCK_N", "variant"]).data


def test_the_latest_search_unless_a_device_or_a_run_is_named(database):
    store_search(database, "old", TRIALS[:1])
    store_search(database, "other", TRIALS[:2], day=1, device=DeviceId("h900", 90, 132))
    store_search(database, "new", TRIALS[:3], day=2)
    wanted = {"new": {}, "other": {"device": "H900"}, "old": {"run": "ol"}}
    assert all(
        study("fp8_scaled_mm", PROBLEM, **options).user_attrs["run_id"] == run for run, options in wanted.items()
    )
    with pytest.raises(ValueError, match="no trials are stored for int8_scaled_mm m=3 n=64 k=128; tune it"):
        study("int8_scaled_mm", PROBLEM)
    with pytest.raises(FileNotFoundError, match="there is no database at"):
        study("fp8_scaled_mm", PROBLEM, db=database.with_name("typo.sqlite"))
    with pytest.raises(ValueError, match="study takes one problem"):
        study("fp8_scaled_mm", PROBLEM | {"m": [3, 4]})
