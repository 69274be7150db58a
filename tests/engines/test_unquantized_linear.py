"""The operator that chooses between our bf16 product and PyTorch's by the number of tokens."""

from unittest import mock

import pytest
import torch
from engine_layers.checkpoints import TOLERANCE, K, N, error, kernels_run, tokens, unquantized

from tilefit.engines import direct_calls
from tilefit.engines.unquantized_linear import few_tokens_linear, linear, most_tokens, takes

pytestmark = pytest.mark.kernel


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_generated_code_chooses_at_each_call(device):
    checkpoint, bias = unquantized(), torch.randn(N).bfloat16()
    operands = checkpoint.tensors["weight"].to(device), bias.to(device)
    inputs = [tokens(rows).to(device) for rows in (most_tokens(N) + 1, most_tokens(N), 3)]
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled = torch.compile(lambda x: linear(x, *operands), fullgraph=True, options={"fx_graph_cache": False})
    with (
        mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        direct_calls.call_directly(few_tokens_linear.name)
        for x, ours in zip(inputs, [set(), {"bf16_mm"}, {"bf16_mm"}], strict=True):
            with kernels_run() as kernels:
                assert error(compiled(x).cpu(), checkpoint(x.cpu()) + bias) < TOLERANCE
            assert kernels == ours


def test_only_plain_matrices_of_the_inputs_dtype_are_taken():
    class Wrapped(torch.Tensor):
        pass

    x, weight = tokens(2), torch.nn.Parameter(torch.ones(N, K).bfloat16())
    assert takes(x, weight, None) and takes(x.half(), weight.half(), weight[:, 0].half())
    for other in weight.half(), weight[None], weight[:, 4:], weight[:, :0], weight.data.as_subclass(Wrapped):
        assert not takes(x, other, None)
    assert not takes(x.float(), weight.float(), None) and not takes(x, weight, torch.ones(N))
