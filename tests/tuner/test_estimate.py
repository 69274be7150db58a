"""Estimates from made-up results, whose sums are worked out by hand, and from the shipped ones."""

import dataclasses
import json
from datetime import timedelta

import pytest
import triton
from hypothesis import given
from hypothesis import strategies as st
from results import START

from tilefit.db.location import SHIPPED
from tilefit.db.records import Benchmark, DeviceId, Finalist, Race, Run
from tilefit.db.store import Store
from tilefit.kernels.core.device import INTERPRETER, Device
from tilefit.tuner.estimate import Estimator
from tilefit.tuner.workloads import select

CARD = DeviceId("h900", 90, 132)
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}
CEILINGS = {"memory": 2e12, "bf16": 1e15}
TIMES = {"qkv_proj": 3.0, "o_proj": 2.0, "gate_up_proj": 7.0, "down_proj": 5.0}


@pytest.fixture
def model(tmp_path):
    """Ten layers of four AWQ products."""
    config = {"model_type": "llama", "num_hidden_layers": 10, **SIZES}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": awq}))
    return tmp_path


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return Estimator(tmp_path_factory.mktemp("empty") / "absent.sqlite", shipped=True)


def run(name="tune", day=0, device=CARD, ceilings=CEILINGS):
    versions, created = {"triton": triton.__version__}, START + timedelta(days=day)
    return Run(id=name, kind="tune", device=device, versions=versions, ceilings=ceilings, created=created)


def tuned(model, during, tokens=16, scale=1, **changes):
    """The first heuristic wins, and the portable one takes twice as long."""
    for job, us in zip(select(model=model, batch_sizes=[tokens]), TIMES.values(), strict=True):
        kernel = job.kernel
        guesses = kernel.heuristics(job.problem, Device(*during.device))
        times = {0: us * scale, len(guesses) - 1: 2 * us * scale}
        finalists = tuple(
            Finalist(guesses[at], time, 0, kernel.facts.fingerprints[guesses[at]["variant"]])
            for at, time in times.items()
        )
        facts = {"kernel": kernel.name, "problem": kernel.stored(job.problem), "cost": kernel.cost(job.problem)}
        origin = {"run_id": during.id, "device": during.device, "created": during.created, "triton": triton.__version__}
        yield Race(finalists=finalists, heuristic_us=None, **facts | origin | changes)


def timed(race, during, role, name, us, op="awq_gemm", config=None):
    subject = {"kernel": race.kernel, "problem": race.problem, "cost": race.cost}
    return Benchmark(run_id=during.id, op=op, role=role, name=name, config=config, us=us, spread=0, **subject)


def estimate(database, model, tokens=16, device="h900", **options):
    (step,) = Estimator(database, shipped=False).estimate(model, device, batch_sizes=[tokens], **options)
    return step


def by_layer(step, key):
    return {part["layer"]: part[key] for part in step["parts"]}


def test_a_step_is_count_times_time(database, model):
    Store(database).add([run(), *tuned(model, run())])
    step = estimate(database, model)
    assert (step["tokens"], step["phase"], step["device"], step["us"]) == (16, "decode", "h900", 170)
    assert by_layer(step, "us") == {layer: 10 * us for layer, us in TIMES.items()}
    assert {(part["count"], part["source"], part["peer"]) for part in step["parts"]} == {(10, "measured", None)}
    assert by_layer(step, "share")["o_proj"] == pytest.approx(2 / 17)
    # The weights have half a byte each, and their scales and the activations add a little.
    weights_us = 10 * 1024 * (3072 + 1024 + 8192 + 4096) / 2 / CEILINGS["memory"] * 1e6
    assert weights_us < step["limit_us"] < 1.25 * weights_us


def test_times_are_those_of_the_config_that_launches(database, model, triton_release):
    Store(database).add([run(), *tuned(model, run())])
    triton_release("3.99.0")  # Which locks the winners' variants, and makes the races stale.
    step = estimate(database, model)
    assert step["us"] == 340
    assert {(part["config"]["variant"], part["source"]) for part in step["parts"]} == {("fused", "borrowed")}


def test_a_config_that_was_never_timed_is_not_measured(database, model, monkeypatch):
    races = [dataclasses.replace(race, finalists=race.finalists[:1]) for race in tuned(model, run())]
    Store(database).add([run(), *races])
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    assert set(by_layer(estimate(database, model), "source").values()) == {"estimated"}


def test_other_batch_sizes_borrow_and_other_shapes_are_estimated(database, model):
    Store(database).add([run(), *tuned(model, run(), 4), *tuned(model, run(), 8, scale=2)])
    between = estimate(database, model, 6)
    assert set(by_layer(between, "source").values()) == {"borrowed"}
    assert all(10 * us < by_layer(between, "us")[layer] < 20 * us for layer, us in TIMES.items())
    for far in (estimate(database, model, 17), estimate(database, model, 4, quant="fp8")):
        assert set(by_layer(far, "source").values()) == {"estimated"}
        assert far["us"] > far["limit_us"]


def test_benchmarks_bring_newer_times_and_peers(database, model):
    first, second = run("first", day=1), run("second", day=2)
    qkv, output, *_ = races = list(tuned(model, run()))
    benchmarks = [
        timed(qkv, first, "tuned", "user", 4, config=qkv.finalists[0].config),
        timed(qkv, first, "peer", "engine", 5),
        timed(qkv, first, "recorded", "elsewhere", 1),
        timed(qkv, second, "peer", "torch", 9),
        timed(output, second, "tuned", "user", 9, config=output.finalists[1].config),
        timed(output, second, "peer", "for another operator", 1, op="gptq_gemm"),
    ]
    Store(database).add([run(), first, second, *races, *benchmarks])
    qkv, output, *_ = estimate(database, model)["parts"]
    assert (qkv["us"], qkv["peer"], qkv["peer_us"]) == (40, "engine", 50)
    assert (output["us"], output["peer"], output["peer_us"]) == (20, None, None)


def test_no_limit_is_made_up(database, model):
    Store(database).add([run(ceilings={}), *tuned(model, run())])
    step = estimate(database, model)
    assert {step["limit_us"], *by_layer(step, "limit_us").values()} == {None}


def test_a_device_needs_results_of_its_own(database, model):
    Store(database).add([run(), *tuned(model, run())])
    with pytest.raises(ValueError, match=r"no results for h800; .* choose --device from h900"):
        estimate(database, model, device=Device("h800", 90, 132))


def test_without_a_gpu_the_interpreter_counts_only_for_a_model_that_it_has_timed(database, model, monkeypatch):
    monkeypatch.setattr("tilefit.tuner.estimate.steps.identify", lambda device: INTERPRETER)
    slow = run("slow", device=INTERPRETER.id)
    Store(database).add([run(), slow, *tuned(model, run()), *tuned(model, slow)])
    assert estimate(database, model, device=None)["device"] == INTERPRETER.name
    assert estimate(database, model, device=None, quant="fp8")["device"] == "h900"


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_a_step_follows_one_path(shipped, engine):
    def layers(tokens, **options):
        (step,) = shipped.estimate("deepseek-v3", "h100", tp=8, batch_sizes=[tokens], engine=engine, **options)
        assert [part["op"] for part in step["parts"] if part["layer"] == "experts"] == ["fused_experts"]
        return {part["layer"] for part in step["parts"]}

    decode, prefill = layers(256), layers(512)
    assert prefill - decode == {"kv_b_proj"}
    assert decode - prefill == {None: {"kv_b_absorbed"}, "vllm": {"router"}, "sglang": set()}[engine]
    swapped = layers(256, phase="prefill"), layers(512, phase="decode")
    by_size = {"router"} if engine == "vllm" else set()  # Its limit is on the tokens, in either phase.
    assert swapped == (prefill | by_size, decode - by_size)


def test_the_mlp_sees_the_tokens_of_all_attention_groups(shipped):
    (step,) = shipped.estimate("deepseek-v3", "h100", tp=8, dp=4, batch_sizes=[16])
    rows = {layer: problem["m"] for layer, problem in by_layer(step, "problem").items()}
    assert {rows[layer] for layer in ("fused_qkv_a_proj", "latent_cache", "kv_b_absorbed", "o_proj")} == {16}
    assert {rows[layer] for layer in ("gate_up_proj", "router", "experts", "shared_down_proj")} == {64}


def test_loading_is_no_part_of_a_step_and_the_engines_share_is_named(shipped, monkeypatch):
    monkeypatch.setenv("TILEFIT_ENABLE", "packed,heads")
    (step,) = shipped.estimate("qwen3-30b-a3b", "h100", quant="awq", engine="vllm", batch_sizes=[1])
    assert [part["op"] for part in step["parts"]] == ["awq_gemm", "rope_and_cache_kv", "awq_gemm"]
    experts = "4-bit MoE layers (TILEFIT_ENABLE lacks packed_experts)"
    assert {experts, "routers (TILEFIT_ENABLE lacks linear)", "attention kernels", "communication"} <= set(
        step["left_out"]
    )


def test_unquantized_layers_count_only_at_few_tokens(shipped, monkeypatch):
    monkeypatch.setenv("TILEFIT_ENABLE", "heads,linear")
    few, many = shipped.estimate("llama-3.1-8b", "h100", engine="vllm", batch_sizes=[64, 65])
    assert [part["op"] for part in few["parts"]] == ["linear", "rope_and_cache_kv", "linear", "linear", "linear"]
    assert [part["op"] for part in many["parts"]] == ["rope_and_cache_kv"]
    assert "unquantized linear layers above 64 tokens" in many["left_out"]


@pytest.mark.parametrize("device", ["h100", "h200"])
def test_shipped_models_are_measured_throughout(shipped, device):
    steps = shipped.estimate("deepseek-v3", device, tp=8)
    steps += shipped.estimate("qwen3-8b", device, quant="awq", engine="vllm")
    assert {part["source"] for step in steps for part in step["parts"]} == {"measured"}


def test_a_shipped_batch_size_that_is_left_out_is_borrowed_closely(shipped, database):
    store = Store(SHIPPED, read_only=True)
    kept = [race for m in (32, 128) for race in store.races(kernel="gptq_gemm") if race.problem["m"] == m]
    Store(database).add([*store.runs(), *(dataclasses.replace(race, triton=triton.__version__) for race in kept)])
    (measured,) = shipped.estimate("llama-3.1-8b", "h100", quant="gptq", batch_sizes=[64])
    borrowed = estimate(database, "llama-3.1-8b", 64, "h100", quant="gptq")
    assert set(by_layer(borrowed, "source").values()) == {"borrowed"}
    assert borrowed["us"] == pytest.approx(measured["us"], rel=0.1)


@given(
    st.sampled_from(["deepseek-v3", "mixtral-8x7b", "llama-3.3-70b"]),
    st.sampled_from(["none", "fp8", "fp8-block", "int8", "gptq", "qserve"]),
    st.integers(1, 20_000),
)
def test_a_step_has_the_calls_that_shapes_counts(shipped, model, quant, tokens):
    options = {"tp": 2, "quant": quant, "batch_sizes": [tokens]}
    (step,) = shipped.estimate(model, "h200", **options)
    assert sum(part["count"] for part in step["parts"]) == sum(job.count for job in select(model=model, **options))
    assert step["us"] == pytest.approx(sum(part["us"] for part in step["parts"]))
    assert all(part["us"] > 0.5 * part["limit_us"] > 0 for part in step["parts"])
