"""A program that calls two of vLLM's autotuned kernels, and knows nothing of tilefit."""

import torch
from vllm.model_executor.layers.mamba.ops.ssd_chunk_state import _chunk_cumsum_fwd
from vllm.third_party.flash_linear_attention.ops.chunk_scaled_dot_kkt import chunk_scaled_dot_kkt_fwd

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

# vLLM launches this one with the autotuner's `best_config` from its second call on.
steps, rates = torch.rand(16, 4), -torch.rand(4)
for _ in range(2):
    sums, _ = _chunk_cumsum_fwd(steps, rates, 16, torch.tensor([0, 16], dtype=torch.int32))
    torch.testing.assert_close(sums[:, 0], (steps * rates).cumsum(0).T)

# Values that a GPU's dot, which rounds to tf32, takes exactly.
keys, beta = torch.randint(-8, 9, (1, 16, 1, 32)) / 4, torch.randint(1, 9, (1, 16, 1)) / 8
products = chunk_scaled_dot_kkt_fwd(keys, beta=beta, chunk_size=16)
torch.testing.assert_close(products[0, :, 0], (beta[0] * keys[0, :, 0] @ keys[0, :, 0].T).tril(-1))
