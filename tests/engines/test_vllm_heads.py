"""The launch before attention, in models that vLLM's own compiler has cut into pieces, against their eager run."""

import pickle
from unittest import mock

import launch_layouts
import pytest
import torch
from engine_layers.checkpoints import error
from engine_layers.session import chosen_engine

from tilefit.kernels.core.operator import observers

engine = chosen_engine("vllm")
pytestmark = pytest.mark.usefixtures("serving")

LAYERS, TOKENS = 4, 7
SLOTS = torch.tensor([5, -1, 40, 17, 2])  # The last two tokens are padding.
ROUNDED_AT_EVERY_STEP = 2e-2
FUSED, WRITE = "rope_and_cache_kv", "concat_and_cache_kv"


@pytest.fixture
def build(tmp_path, name):
    from engine_layers.vllm_compiled import models

    small = {"quantization_config": None, "num_hidden_layers": LAYERS, "hidden_size": 128, "intermediate_size": 128}
    with models(tmp_path, engine.MODELS[name] | small | {"num_attention_heads": 4, "head_dim": 64}) as build:
        yield build


def launches_of_a_right_step(model, seed=0):
    """Also checks the hidden states, and each cache: what was written, and that nothing else was."""
    launched = []
    observers.append(launched.extend)
    try:
        results = model.step(TOKENS, SLOTS, seed)
    finally:
        observers.remove(launched.extend)
    wanted = model.step(TOKENS, SLOTS, seed, compiled=False)
    assert len(results) == 1 + LAYERS
    for got, want in zip(results, wanted, strict=True):
        assert error(got, want.float()) < ROUNDED_AT_EVERY_STEP
    for cache in results[1:]:
        assert cache.any(3).any(1).flatten().nonzero()[:, 0].tolist() == [2, 5, 17, 40]
    return [each.op for each in launched if each.op in (FUSED, WRITE)]


@pytest.mark.parametrize("name", ["qwen3-bf16", "llama-int8", "qwen2-fp16", "gpt-oss"])
def test_one_launch_reads_the_product_in_place_and_adds_no_piece(build):
    from vllm.compilation.backends import VllmBackend

    from tilefit import kernels

    with mock.patch.object(VllmBackend, "__call__", autospec=True, side_effect=VllmBackend.__call__) as compiling:
        model = build()
        assert model.step(20, slots=None)[0].isfinite().all()
    backend = compiling.call_args.args[0]
    assert sum(not piece.is_splitting_graph for piece in backend.piecewise_graphs) == LAYERS + 1
    assert len(backend.compiler_manager.loaded_artifacts) == 3  # The first, the last, and all between.

    model.step(TOKENS, SLOTS)  # The next one is a replay, on other tokens.
    with mock.patch.object(kernels, FUSED, wraps=kernels.rope_and_cache_kv) as fused:
        assert launches_of_a_right_step(model, seed=1) == [FUSED] * LAYERS
    for query, key, value, *_ in (call.args for call in fused.call_args_list):
        assert len({each.untyped_storage().data_ptr() for each in (query, key, value)}) == 1
    assert len({call.args[6].data_ptr() for call in fused.call_args_list}) == 1  # No layer makes a table of its own.


@pytest.mark.parametrize("name", ["qwen3-bf16"])
@pytest.mark.parametrize("whole_artifact", ["1", "0"])
def test_a_second_start_loads_the_fused_graph(build, monkeypatch, whole_artifact):
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", whole_artifact)
    for is_second in False, True:
        model = build()
        model.step(20, slots=None)
        assert model.compiled.was_aot_compile_fn_loaded_from_disk == is_second
        assert launches_of_a_right_step(model) == [FUSED] * LAYERS


@pytest.mark.parametrize("name", ["qwen3-bf16"])
def test_the_profiling_run_needs_only_the_binaries_of_warm_up(build, python, tmp_path):
    with launch_layouts.captured() as calls:
        build().step(20, slots=None)
    assert "norm_rope" in {kernel for kernel, _, _ in calls}
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    assert python(launch_layouts.__file__, tmp_path / "calls", TRITON_INTERPRET=None) == ""


@pytest.mark.parametrize("name", ["qwen3-bf16"])
def test_a_layer_with_another_write_keeps_it(build):
    model = build()
    model.step(20, slots=None)
    attention = model.compiled.layers[1].self_attn.attn.impl
    attention.do_kv_cache_update = mock.Mock(wraps=attention.do_kv_cache_update, func=None)
    assert launches_of_a_right_step(model) == [FUSED, FUSED, WRITE, FUSED, FUSED]


@pytest.mark.parametrize("name", ["qwen3-bf16"])
@pytest.mark.parametrize("options", [{"use_inductor_graph_partition": True}, {"splitting_ops": []}], ids=str)
def test_a_graph_that_is_not_cut_at_the_write_keeps_vllms_rotation(build, options):
    model = build(**options)
    model.step(20, slots=None)
    assert launches_of_a_right_step(model) == [WRITE] * LAYERS
