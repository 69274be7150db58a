from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_fp8.py"


@pytest.mark.slow
def test_a_local_model_is_swapped_tuned_and_still_right(python, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, attention_bias=True, mlp_bias=True, initializer_range=0.1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")

    options = "--layers", 1, "--tokens", 10, "--trials", 2
    output = python(EXAMPLE, "--model", tmp_path / "model", *options, TILEFIT_SHIPPED="0")

    assert "swapped 7 linear layers" in output
    assert "28 launches of 4 problems; 28 missed" in output
    assert "28 launches of 4 problems; 0 missed" in output
    assert "OK" in output
