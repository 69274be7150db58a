"""`bench --engine` where the engine's kernels cannot be timed."""

import sys

import pytest


def refusal(tilefit, arguments):
    printed = tilefit(f"bench {arguments}", code=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    return printed.err


@pytest.mark.parametrize("engine", ["sglang", "vlm"])
def test_only_vllm_has_live_peers(tilefit, engine):
    assert f"no live peers for the engine '{engine}', only for vllm" in refusal(tilefit, f"--suite --engine {engine}")


def test_a_missing_vllm_is_one_message(tilefit, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "vllm is not installed" in refusal(tilefit, "--suite --engine vllm")


def test_a_missing_gpu_is_one_message(tilefit, monkeypatch, tmp_path):
    (tmp_path / "vllm.py").write_text("raise AssertionError('only the measuring worker imports it, and only on a GPU')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs an NVIDIA GPU" in refusal(tilefit, "--suite --engine vllm")
