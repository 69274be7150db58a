"""`engine-configs` with the real engines' kernels and loaders. No plugin may be loaded in this process."""

import json
import math
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from engine_layers.session import chosen_engine

from tilefit.cli import main
from tilefit.kernels.core.device import Device
from tilefit.tuner.engines import moe_configs
from tilefit.tuner.engines.moe_configs.candidates import EngineConfig, started
from tilefit.tuner.engines.moe_configs.engine import by_product, joined
from tilefit.tuner.engines.moe_configs.files import copy_missing
from tilefit.tuner.engines.moe_configs.layer import Problem
from tilefit.tuner.engines.moe_configs.search import kernel_of
from tilefit.tuner.engines.moe_configs.shapes import layers_of
from tilefit.tuner.engines.moe_configs.space import tilings
from tilefit.tuner.measure.inputs import Inputs

NAME = chosen_engine("sglang", "vllm").NAME
LOCATION = f"engine_layers.moe_on_cpu:{NAME.title()}"
H100 = Device("h100", 90, 132)
DEVICE = "device_name=NVIDIA_H100_80GB_HBM3"
only_vllm, only_sglang = (pytest.mark.skipif(name != NAME, reason=f"only {name}") for name in ("vllm", "sglang"))

# The interpreter multiplies bf16 wrongly.
SMALL = Problem(5, 128, 256, 4, 2, dtype="fp16")
FORMATS = {
    **dict.fromkeys(("none", "fp8-tensor", "fp8", "int8"), 0),
    "fp8-block": 128,
    "w4a16": 32,
    "w4a16-zeros": 128,
    "w8a16": 64,
}
LAYERS = [
    *(SMALL._replace(quant=quant, block=block, ep=ep) for quant, block in FORMATS.items() for ep in (1, 2)),
    SMALL._replace(m=1, experts=8, quant="fp8-block", block=128),
    SMALL._replace(m=40, n=96, topk=1),
    SMALL._replace(gated=False),
    SMALL._replace(gated=False, quant="fp8-tensor"),
    pytest.param(SMALL._replace(n=192, quant="fp8-block", block=64), marks=only_vllm),
    pytest.param(SMALL._replace(shared=1, quant="fp8-block", block=128), marks=only_sglang),
]
BLOCKWISE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def engine():
    return started(LOCATION)[0]


def fault_of(problem, config):
    calls, check = EngineConfig(LOCATION, config).load(Inputs(kernel_of({}), problem, torch.device("cpu"), 0))
    check.reset()
    calls[0]()
    return check.fault()


def model(folder, **fields):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "brand_new", **sizes, **fields}))
    return str(folder)


def loaded(engine, monkeypatch, root, *key, **options):
    """What the engine's own loader reads, with nothing of ours in between."""
    monkeypatch.setenv(engine.variable, str(root))
    engine.loader.get_moe_configs.cache_clear()
    return engine.loader.get_moe_configs(*key, **options)


@pytest.mark.parametrize("problem", LAYERS, ids=lambda problem: "-".join(map(str, problem)))
def test_the_engines_layer_matches_the_reference(engine, problem):
    space = tilings(problem, H100)
    ours = [joined({**each, **engine.fixed_knobs}) for each in (space[0], space[-1])]
    for config in (engine.defaults(problem, [problem.m])[problem.m], *ours):
        assert fault_of(problem, config) is None, config


@only_sglang
def test_the_down_projection_takes_its_own_config(engine):
    problem = SMALL._replace(quant="fp8-block", block=128)
    up, *_, down = tilings(problem, H100, 16)
    config = joined(up, down | {"USE_TMA": True})
    inputs = Inputs(kernel_of({}), problem, torch.device("cpu"), 0)
    first, second = EngineConfig(LOCATION, config).call(problem, inputs.copies[0]).dry_run()
    assert (first.arguments["BLOCK_SIZE_N"], first.arguments["a_desc"]) == (up["BLOCK_SIZE_N"], None)
    assert second.arguments["a_desc"].block_shape == [16, 128]
    assert second.arguments["BLOCK_SIZE_N"] == down["BLOCK_SIZE_N"]
    assert fault_of(problem, config) is None


@only_sglang
def test_a_config_that_applies_the_wrong_scales_is_caught(engine):
    problem = SMALL._replace(quant="fp8-block", block=128)
    assert fault_of(problem, joined(tilings(problem, H100)[0] | {"BLOCK_SIZE_K": 256}))


@pytest.mark.parametrize(
    ("quant", "in_vllm", "in_sglang"),
    [
        ("none", "N=768,{}", "N=768,{}"),
        ("fp8-tensor", "N=768,{},dtype=fp8_w8a8", "N=768,{},dtype=fp8_w8a8"),
        ("fp8", "N=768,{},dtype=fp8_w8a8", "N=768,{},dtype=fp8_w8a8,per_channel_quant=True"),
        (
            "fp8-block",
            "N=768,{},dtype=fp8_w8a8,block_shape=[128,128]",
            "N=768,{},dtype=fp8_w8a8,block_shape=[128, 128]",
        ),
        ("int8", "N=768,{}", "N=768,{},dtype=int8_w8a8,per_channel_quant=True"),
        ("awq", "N=768,{},dtype=int4_w4a16", "N=384,{},dtype=int4_w4a16"),
    ],
)
def test_the_names_are_the_engines(engine, quant, in_vllm, in_sglang):
    (problem,) = layers_of(NAME, "qwen3-30b-a3b", 1, 1, quant)
    stem = "E=128," + (in_vllm if NAME == "vllm" else in_sglang).format(DEVICE)
    assert engine.look_up(problem, [1], None).names == [f"{stem}.json", f"{stem}_down.json"][: 1 + (NAME == "sglang")]


def test_a_shipped_file_is_found_for_a_real_model(engine):
    (problem,) = layers_of(NAME, "deepseek-v3", 16, 1, None)
    lookup = engine.look_up(problem, [1], None)
    assert lookup.has_file and lookup.names[0].startswith("E=256,N=128," if NAME == "vllm" else "E=257,N=128,")
    assert set(moe_configs.USUAL_BATCH_SIZES) <= set(lookup.configs)
    assert lookup.configs != engine.defaults(problem, list(lookup.configs))


@only_vllm
@pytest.mark.parametrize("tp", [4, 8])
def test_blocks_shrink_as_in_vllm(tp):
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape

    (problem,) = layers_of(NAME, "qwen3-30b-a3b-fp8", tp, 1, None)
    sizes = SimpleNamespace(intermediate_size_per_partition=768 // tp, hidden_dim=2048, tp_size=tp)
    assert problem.block_shape == refine_fp8_moe_block_shape(sizes, [128, 128]) == [math.gcd(768 // tp, 128)] * 2


@only_sglang
def test_every_other_layer_keeps_its_shipped_config(engine, tmp_path, monkeypatch):
    shipped = Path(engine.loader.__file__).with_name("configs")
    copy_missing(engine.carried_over(shipped, tmp_path))
    names = {path.name for path in shipped.glob("triton_*/*.json")}
    assert len(names) > 100
    for name in names:
        monkeypatch.setattr(engine.loader, "get_config_file_name", lambda *_, name=name, **__: name)
        tables = [loaded(engine, monkeypatch, root, 1, 1, None) for root in (tmp_path, shipped.parent)]
        assert tables[0] == tables[1] and tables[0]


def test_the_engine_loads_what_the_command_writes(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(moe_configs.ENGINES, NAME, LOCATION)
    folder = model(tmp_path, torch_dtype="float16", quantization_config=BLOCKWISE)
    options = "--batch-sizes", "1,7", "--trials", "3", "--json"
    with pytest.raises(SystemExit) as stopped:
        main(["engine-configs", "--engine", NAME, "--model", folder, "--out", str(tmp_path / "out"), *options])
    printed = capsys.readouterr()
    assert stopped.value.code == 0 and "Failed" not in printed.err, printed.err
    (layer,) = json.loads(printed.out)["layers"]
    for product, _ in enumerate(layer["files"]):
        table = loaded(engine, monkeypatch, tmp_path / "out", 4, 128, "fp8_w8a8", 128, 128, down_moe=bool(product))
        assert list(table) == sorted({7, *moe_configs.USUAL_BATCH_SIZES})
        for size in layer["sizes"]:
            assert table[size["tokens"]] == by_product(size["config"])[product]
            assert size["us"] <= size["default_us"]
    if NAME == "sglang":
        assert {Path(path).parent.name for path in layer["files"]} == {f"triton_{triton.__version__.replace('.', '_')}"}


@pytest.mark.parametrize("quant", ["fp8-block", "awq"])
def test_the_engine_launches_the_binaries_that_the_pool_compiled_for_an_h100(python, tmp_path, quant):
    script = pkgutil.resolve_name("pretend_engine_gpu").__file__
    options = "--quant", quant, "--batch-sizes", "16", "--trials", "3", "--out", tmp_path / "out", "--json"
    fresh = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": None, "HOME": str(tmp_path)}
    printed = python(script, LOCATION, "--engine", NAME, "--model", model(tmp_path), *options, **fresh)
    (layer,) = json.loads(printed)["layers"]
    assert not layer["failures"] and layer["sizes"][0]["us"] <= layer["sizes"][0]["default_us"]
