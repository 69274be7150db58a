import json

from tilefit.kernels.traffic import log


def test_a_models_json_is_a_workload(tilefit, tmp_path):
    listed = tilefit("shapes --model deepseek-v3 --tp 8 --batch-sizes 1,16 --json").out
    problem = {"m": 16, "n": 256, "k": 7168, "out": "fp32", "bias": False}
    assert {"op": "dsv3_router_gemm", "problem": problem, "count": 58} in json.loads(listed)
    (tmp_path / "shapes.json").write_text(listed)
    assert tilefit("shapes --workload shapes.json --json").out == listed


def test_the_table_joins_batch_sizes(tilefit):
    printed = tilefit("shapes fp8_scaled_mm --model llama-3.1-8b --quant fp8 --batch-sizes 1,16")
    assert "fp8_scaled_mm m=1,16 n=6144 k=4096 32" in " ".join(printed.out.split())
    assert "quant" not in printed.out
    assert printed.err == "8 problems\n"


def test_a_recording_shows_its_misses(tilefit, tmp_path):
    log.append(tmp_path / "traffic", [log.Entry("sgl_per_token_quant_fp8", {"m": 3, "k": 8}, 5, 2)])
    (row,) = json.loads(tilefit("shapes --workload traffic --json").out)
    assert (row["count"], row["missed"]) == (5, 2)


def test_bad_input_is_one_line(tilefit):
    printed = tilefit("shapes --model llama-3.1-8b --tp 3 --json", code=2)
    assert printed.out == ""
    assert printed.err == "error: llama-3.1-8b: num_attention_heads is 32, which cannot be split 3 ways (--tp 3)\n"
    assert tilefit("shapes --workload .", code=2).err == "error: .: Is a directory\n"


def test_the_other_path_is_listed_but_not_counted(tilefit, tmp_path):
    listed = json.loads(tilefit("shapes --model deepseek-v3 --tp 8 --batch-sizes 16,4096 --json").out)
    assert all(each.get("alternative", False) == (each["count"] == 0) for each in listed)

    def counts(op, **sizes):
        found = (each for each in listed if each["op"] == op and sizes.items() <= each["problem"].items())
        return {each["problem"]["m"]: each["count"] for each in found}

    assert counts("bmm_fp8", n=512) == {16: 61, 4096: 0}
    assert counts("fp8_blockwise_scaled_mm", k=512) == {16: 0, 4096: 61}
    assert counts("fused_experts") == {16: 58, 4096: 58}
    assert counts("grouped_fp8_blockwise_mm") == {128: 0, 32768: 0}

    (tmp_path / "edited.json").write_text(json.dumps([listed[0] | {"count": 0}, *listed[1:]]))
    assert json.loads(tilefit("shapes --workload edited.json --json").out) == listed[1:]
