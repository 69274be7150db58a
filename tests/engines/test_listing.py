"""`--engine` against the models that the engine itself builds from the same config.json."""

import json
import pickle
from collections import Counter

import launch_layouts
import pytest
from engine_layers.session import chosen_engine

from tilefit import kernels
from tilefit.tuner.workloads import models, select

engine = chosen_engine("sglang", "vllm")
MODELS = engine.MODELS
BATCH_SIZES = 1, 3, 16, 50, 300, 2049


@pytest.fixture(scope="module")
def served(serving, tmp_path_factory):
    """Loads and runs a model once. Gives its folder, which then holds a recording too, and its calls."""
    done = {}

    def served(name):
        if name not in done:
            folder = tmp_path_factory.mktemp(name)
            (folder / "config.json").write_text(json.dumps(MODELS[name]))
            with launch_layouts.captured() as calls, kernels.record(folder / "traffic.jsonl"):
                engine.run_model(folder, BATCH_SIZES)
            done[name] = folder, calls
        return done[name]

    return served


def counted(jobs):
    return Counter({str(job): job.count for job in jobs})


@pytest.mark.parametrize("name", MODELS)
def test_a_recording_equals_the_listing(served, name, monkeypatch):
    monkeypatch.setattr(models, "LEAST_PREFILL", 1)  # Every linear layer is run at every size, as in a prefill.
    folder, _ = served(name)
    listed = select(model=folder, engine=engine.NAME, batch_sizes=BATCH_SIZES)
    assert counted(select(workload=folder / "traffic.jsonl")) == counted(listed)


def test_warm_up_builds_the_binaries_that_the_engines_layouts_need(served, python, tmp_path):
    calls = set().union(*(served(name)[1] for name in MODELS))
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    assert len({kernel for kernel, _, _ in calls}) == {"vllm": 17, "sglang": 10}[engine.NAME]
    assert python(launch_layouts.__file__, tmp_path / "calls", TRITON_INTERPRET=None) == ""
