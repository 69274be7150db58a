import runpy
from pathlib import Path

import pytest
import torch

from tilefit import kernels

transformers = pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "perplexity.py"
FUSED = {"add_rms_norm_quant", "qk_norm_rope"}


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["fp8", "int8", "fp8-block"])
@torch.no_grad()
def test_a_whole_model_is_as_near_to_transformers_fused_as_unfused(device, quant):
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=64, head_dim=16, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    for name, gains in model.named_parameters():
        if "norm" in name:
            gains.uniform_(0.5, 1.5)
    ids = torch.randint(64, (16,), device=device)
    original, errors = model(ids[None]).logits[0].float(), []
    for fused in False, True:
        with kernels.record() as recording:
            logits = runpy.run_path(str(SCRIPT))["quantized_logits"](model, ids, quant, fused)
        assert {each["op"] for each in recording.problems} & FUSED == (FUSED if fused else set())
        errors.append((logits - original).norm() / original.norm())
    assert errors[0] < 0.2 and errors[1] < 1.5 * errors[0]
