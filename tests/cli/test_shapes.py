import json

import pytest

from tilefit.cli import main
from tilefit.kernels.traffic import log


@pytest.fixture
def shapes(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["shapes", *map(str, arguments)])
        assert stopped.value.code == code
        return capsys.readouterr()

    return run


def test_a_models_json_is_a_workload(shapes, tmp_path):
    listed = shapes("--model", "deepseek-v3", "--tp", 8, "--batch-sizes", "1,16", "--json").out
    problem = {"m": 16, "n": 256, "k": 7168, "out": "fp32"}
    assert {"op": "dsv3_router_gemm", "problem": problem, "count": 58} in json.loads(listed)
    (tmp_path / "shapes.json").write_text(listed)
    assert shapes("--workload", tmp_path / "shapes.json", "--json").out == listed


def test_the_table_joins_batch_sizes(shapes):
    printed = shapes("fp8_scaled_mm", "--model", "llama-3.1-8b", "--quant", "fp8", "--batch-sizes", "1,16")
    assert "fp8_scaled_mm m=1,16 n=6144 k=4096 dtype=fp8 out=bf16 bias=false 32" in " ".join(printed.out.split())
    assert "quant" not in printed.out
    assert printed.err == "8 problems\n"


def test_a_recording_shows_its_misses(shapes, tmp_path):
    log.append(tmp_path / "traffic", [log.Entry("sgl_per_token_quant_fp8", {"m": 3, "k": 8}, 5, 2)])
    (row,) = json.loads(shapes("--workload", tmp_path / "traffic", "--json").out)
    assert (row["count"], row["missed"]) == (5, 2)


def test_bad_input_is_one_line(shapes):
    printed = shapes("--model", "llama-3.1-8b", "--tp", 3, "--json", code=2)
    assert printed.out == ""
    assert printed.err == "error: llama-3.1-8b: num_attention_heads is 32, which cannot be split 3 ways (--tp 3)\n"
