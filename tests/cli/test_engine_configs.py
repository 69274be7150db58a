"""`engine-configs` with toy engines. tests/engines/ has the real ones."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
import toy_moe
import triton
from toy_moe import DEFAULT, FAILING_TOKENS, FATAL_GROUP, IDLE_GROUP, WRONG_WIDTH

from tilefit.cli.commands import engine_configs
from tilefit.tuner.engines import moe_configs
from tilefit.tuner.workers.pool import Pool

MODEL = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts_per_tok": 2, "torch_dtype": "float16"}
SHIPPED = DEFAULT | {"BLOCK_SIZE_N": 64, "num_warps": 4, "num_stages": 2}
TRITON_FOLDER = "triton_" + triton.__version__.partition("+")[0].replace(".", "_")


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Its engines ship files for 8 experts, and none for 4."""
    installed = tmp_path_factory.mktemp("engine")
    for name in "E=8.json", "triton_3_1_0/E=8.json", "triton_3_1_0/E=8_down.json", "triton_3_2_0/E=9.json":
        write(installed / "configs" / name, {1: SHIPPED, 8192: SHIPPED | {"num_stages": 5}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_ENGINE", str(installed))
        started = Pool.for_tuning(measurer=moe_configs.MEASURER)
    with started:
        yield started


@pytest.fixture
def run(tilefit, pool, monkeypatch):
    monkeypatch.setattr(Pool, "for_tuning", lambda **_: contextlib.nullcontext(pool))
    monkeypatch.setattr(engine_configs, "require_installed", lambda name: None)
    for name in moe_configs.ENGINES:
        monkeypatch.setitem(moe_configs.ENGINES, name, f"toy_moe:{name.title()}")

    def run(engine, options="", experts=4, code=0):
        write("config.json", MODEL | {"model_type": "brand_new", "num_experts": experts})
        line = f"engine-configs --engine {engine} --model . --out 'my configs' --batch-sizes 2 --trials 4 {options}"
        return tilefit(line, code)

    return run


def test_it_prints_the_gain_and_the_variable_and_stores_no_race(run, database, monkeypatch):
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "/etc/elsewhere")
    printed = run("vLLM")
    assert {"gain", "over", "default"} <= set(printed.out.partition("─")[0].split())  # The header may wrap.
    assert "Gain over the default configs: " in printed.out
    assert f"export VLLM_TUNED_CONFIG_FOLDER='{Path.cwd()}/my configs'" in printed.out
    assert "now names /etc/elsewhere" in printed.err
    assert os.listdir("my configs") == ["E=4.json"] and not database.exists()


def test_every_baseline_is_raced_and_untuned_sizes_keep_their_configs(run):
    (layer,) = json.loads(run("vllm", "--json", experts=8).out)["layers"]
    (size,), table = layer["sizes"], read("my configs/E=8.json")
    assert size["us"] <= min(size["default_us"], size["shipped_us"])
    assert list(map(int, table)) == [*moe_configs.USUAL_BATCH_SIZES, 8192]
    assert table["2"] == size["config"]
    assert table["4096"] == SHIPPED | {"SPLIT_K": 1} and table["8192"]["num_stages"] == 5


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"BLOCK_SIZE_N": WRONG_WIDTH}, "wrong"),
        ({"GROUP_SIZE_M": IDLE_GROUP}, "wrong"),
        ({"GROUP_SIZE_M": FATAL_GROUP}, "crash"),
    ],
)
def test_a_faulty_config_never_wins_and_its_file_is_kept(run, fault, status):
    earlier = {"2": DEFAULT | fault, "100": SHIPPED}
    write("my configs/E=4.json", earlier)
    write("my configs/E=4.json.1.bak", "still older")
    (layer,) = json.loads(run("vllm", "--json").out)["layers"]
    (size,), table = layer["sizes"], read("my configs/E=4.json")
    assert layer["failures"][status] and size["previous_us"] is None
    assert not fault.items() <= table["2"].items() and table["2"]["BLOCK_SIZE_N"] != WRONG_WIDTH
    assert table["100"] == SHIPPED | {"SPLIT_K": 1}
    assert (read(layer["backups"][0]), read("my configs/E=4.json.1.bak")) == (earlier, "still older")


def test_sglang_gets_both_files_and_keeps_its_other_layers(run):
    (layer,) = json.loads(run("sglang", "--json", experts=8).out)["layers"]
    folder = Path.cwd() / "my configs/configs" / TRITON_FOLDER
    assert layer["files"] == [str(folder / "E=8.json"), str(folder / "E=8_down.json")]
    up, down = map(read, layer["files"])
    assert [(size, each["BLOCK_SIZE_M"]) for size, each in up.items()] == [
        (size, each["BLOCK_SIZE_M"]) for size, each in down.items()
    ]
    assert layer["sizes"][0]["us"] <= layer["sizes"][0]["shipped_us"]
    assert read("my configs/configs/triton_3_2_0/E=9.json")["1"] == SHIPPED


def test_a_size_that_fails_is_reported_and_the_others_are_written(run):
    assert "no such batch" in run("vllm", f"--batch-sizes {FAILING_TOKENS}", code=1).err
    assert not os.listdir("my configs")
    assert f"error: {FAILING_TOKENS} tokens" in run("vllm", f"--batch-sizes 2,{FAILING_TOKENS}", code=1).err
    assert DEFAULT.items() <= read("my configs/E=4.json")[str(FAILING_TOKENS)].items()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("E=4.json", '{"1": ', "cannot read E=4.json"),
        ("E=4.json", '{"1": {"BLOCK_SIZE_M": [16]}}', "other than whole numbers"),
        ("E=4_down.json", "{}", "E=4_down.json, which this command cannot time"),
    ],
)
def test_a_file_that_stands_in_the_way_is_named_and_left_alone(run, name, content, message):
    path = Path("my configs", name)
    path.parent.mkdir()
    path.write_text(content)
    assert message in run("vllm", code=2).err
    assert os.listdir(path.parent) == [name] and path.read_text() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--engine trtllm", "--engine must be vllm or sglang"),
        ("--out config.json", "must be a folder"),
        ("--batch-sizes 0", "--batch-sizes"),
        ("--trials 0", "at least 1"),
        ("--model qwen3-8b", "no routed experts"),
    ],
)
def test_bad_input_is_one_message(run, options, message):
    printed = run("vllm", options, code=2)
    assert message in printed.err and printed.err.count("\n") == 1
    assert not Path("my configs").exists()


def test_it_needs_the_engine_and_a_gpu(tilefit, pool, monkeypatch, device):
    monkeypatch.setattr(Pool, "for_tuning", lambda **_: contextlib.nullcontext(pool))
    line = "engine-configs --engine vllm --model qwen3-30b-a3b-fp8 --out configs"
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "vllm is not installed" in tilefit(line, code=2).err
    if device.type == "cpu":
        monkeypatch.setattr(engine_configs, "require_installed", lambda name: None)
        assert "needs an NVIDIA GPU" in tilefit(line, code=2).err


@pytest.mark.kernel
def test_the_pool_compiles_what_the_engine_launches_and_the_fastest_wins(python, tmp_path):
    write(tmp_path / "config.json", MODEL | {"model_type": "brand_new", "num_experts": 4})
    script = Path(toy_moe.__file__).with_name("pretend_engine_gpu.py")
    options = "--model", tmp_path, "--out", tmp_path / "out", "--batch-sizes", "2", "--trials", "3", "--json"
    variables = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(tmp_path / "cache"), "TOY_ENGINE": str(tmp_path)}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    (layer,) = json.loads(python(script, "toy_moe:Vllm", "--engine", "vllm", *options, **variables))["layers"]
    assert not layer["failures"] and layer["sizes"][0]["us"] < layer["sizes"][0]["default_us"]
