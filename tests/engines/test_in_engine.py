"""What holds in both engines, through their own plugin loaders, weight loaders and layers."""

import json

import pytest
import torch
from engine_layers import checkpoints
from engine_layers.checkpoints import TOLERANCE, N, error, kernels_run, tokens
from engine_layers.session import chosen_engine

from tilefit.engines import DEFAULT_FAMILIES, FAMILIES
from tilefit.engines.unquantized_linear import most_tokens

engine = chosen_engine("sglang", "vllm")
pytestmark = pytest.mark.usefixtures("serving")
PRELUDE = f"""
import os, sys
import {engine.__name__} as engine
from engine_layers import checkpoints
sys.stderr = sys.stdout
"""


def test_the_engines_loader_finds_the_plugin():
    assert engine.patches()


@pytest.mark.parametrize("make", engine.LINEAR)
def test_linear_layers_reach_our_kernels(make):
    checkpoint, bias = make(), torch.randn(N).bfloat16()
    layer = engine.linear(checkpoint, bias)
    for x in tokens(1), tokens(2, 9):
        if make is checkpoints.fp8_static:
            # This quantizer is the engine's, and the interpreter misrounds its cast to fp8.
            x = checkpoint.rounded(x.float()).to(x.dtype)
        with kernels_run() as kernels:
            result, _ = layer(x)
        assert kernels == checkpoint.kernels
        assert result.dtype == x.dtype
        assert error(result, checkpoint(x) + bias) < TOLERANCE


def test_one_graph_leaves_an_unquantized_layer_to_the_engine_at_many_tokens():
    checkpoint, inputs = checkpoints.unquantized(), [tokens(most_tokens(N) + 1), tokens(most_tokens(N))]
    layer = engine.linear(checkpoint)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x)[0], fullgraph=True, backend="aot_eager")
    torch._dynamo.mark_dynamic(inputs[0], 0)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for x, ours in zip(inputs, [set(), checkpoint.kernels], strict=True):
            with kernels_run() as kernels:
                assert error(compiled(x), checkpoint(x)) < TOLERANCE
            assert kernels == ours


def test_an_nvfp4_layer_may_end_in_half_a_step():
    checkpoint, x = checkpoints.nvfp4(N, 48), tokens(3)[:, :48]
    assert error(engine.linear(checkpoint)(x)[0], checkpoint(x)) < TOLERANCE


@pytest.mark.parametrize(
    "make", [checkpoints.fp8_block, checkpoints.fp8_channel, *checkpoints.PER_TENSOR, *engine.PACKED_EXPERTS]
)
def test_moe_layers_reach_our_kernels(make):
    experts, x, logits = checkpoints.experts(make), tokens(7), checkpoints.router_logits(7)
    with kernels_run() as kernels:
        result = engine.moe(experts)(x, logits)
    assert kernels - {"topk_softmax"} == {"fused_experts_4bit" if make in engine.PACKED_EXPERTS else "fused_experts"}
    assert error(result, checkpoints.moe(experts, x, *checkpoints.routed(logits))) < TOLERANCE


@pytest.mark.parametrize(
    "make",
    [checkpoints.fp8_block, checkpoints.fp8_channel, checkpoints.int8_channel, checkpoints.w4a16, checkpoints.nvfp4],
)
def test_linear_layers_compile_to_one_graph(make):
    checkpoint = make()
    layer = engine.linear(checkpoint)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x)[0], fullgraph=True, backend="aot_eager")
    first = tokens(5)
    torch._dynamo.mark_dynamic(first, 0)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for x in first, tokens(8):
            with kernels_run() as kernels:
                result = compiled(x)
            assert kernels == checkpoint.kernels
            assert torch.equal(result, layer(x)[0])


def test_nothing_is_patched_or_imported_without_the_variable(python):
    script = "engine.load_plugins(); print(engine.patches(), [name for name in sys.modules if 'tilefit.' in name])"
    output = python("-c", PRELUDE + script, TILEFIT_ENABLE=None)
    assert output.splitlines()[-1] == "[] ['tilefit.engines']"
    assert "tilefit (pid" not in output


def test_a_moved_moe_hook_costs_only_the_families_that_need_it_with_a_warning_each(python):
    script = PRELUDE + "engine.move_a_hook(); engine.load_plugins(); print(engine.patches())"
    output = python("-c", script, TILEFIT_ENABLE="1")
    *warnings, info = [line for line in output.splitlines() if "tilefit (pid" in line]
    replaced, left = info.split("; left: ")
    for family, warning in zip(engine.LOST_WITH_A_HOOK, warnings, strict=True):
        assert warning.startswith("WARNING") and f"keeps its {FAMILIES[family]}," in warning
        assert FAMILIES[family] not in replaced and f"{FAMILIES[family]}," in left
    assert "4-bit linear layers" in replaced
    others = ",".join(family for family in DEFAULT_FAMILIES if family not in engine.LOST_WITH_A_HOOK)
    unasked = python("-c", script, TILEFIT_ENABLE=others)
    assert output.splitlines()[-1] == unasked.splitlines()[-1] != "[]"


def test_a_batch_invariant_rank_records_a_workload_that_tune_accepts(python, tmp_path):
    script = """
engine.load_plugins()
with engine.started():
    x, logits = checkpoints.tokens(19), checkpoints.router_logits(19)
    linear, moe = engine.linear(checkpoints.fp8_block()), engine.moe(checkpoints.experts(checkpoints.fp8_block))
    assert linear(x[:1])[0].equal(linear(x)[0][:1]) and moe(x[:1], logits[:1]).equal(moe(x, logits)[:1])
    engine.linear(checkpoints.unquantized())(x)  # It stays the engine's, and so out of the recording.
print(os.environ["TILEFIT_DETERMINISTIC"])
"""
    workload = tmp_path / "traffic.jsonl"
    variables = {"TILEFIT_ENABLE": "products,quantization,grouped,linear", engine.BATCH_INVARIANT: "1"}
    output = python("-c", PRELUDE + script, TILEFIT_RECORD=str(workload), **variables)
    (line,) = [line for line in output.splitlines() if "tilefit (pid" in line]
    replaced = "fp8 and int8 linear layers, activation quantization, fp8 MoE layers, unquantized linear layers"
    assert f"replaced: {replaced}; left: 4-bit linear" in line
    assert "1" in output.splitlines()

    tuned = json.loads(python("-m", "tilefit.cli", "tune", "--workload", workload, "--trials", 1, "--json"))
    operators = "fp8_blockwise_scaled_mm", "sgl_per_token_group_quant_8bit", "fused_experts"
    assert {(row["op"], row["problem"]["m"]) for row in tuned} == {(op, m) for op in operators for m in (1, 19)}
