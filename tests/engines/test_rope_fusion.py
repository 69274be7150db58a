"""The pass that makes one launch of the heads' norms and their rotation, on stand-ins for an engine's operators."""

from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from tilefit.engines import direct_calls
from tilefit.engines.rope_fusion import fuse_rope
from tilefit.kernels.core.tolerance import Close

pytestmark = pytest.mark.kernel

HEAD, WIDTHS = 32, [128, 64, 64]
ROUNDED_TWICE = Close(5e-3, 2e-2)


@torch.library.custom_op("tilefit_tests::head_norm", mutates_args=())
def norm(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    return (x.float() / (x.float().square().mean(-1, True) + eps).sqrt() * gains).to(x.dtype)


@torch.library.custom_op("tilefit_tests::rotary", mutates_args=())
def rotary(
    positions: Tensor, query: Tensor, key: Tensor, head: int, table: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = table[positions, None].float().chunk(2, -1)

    def rotated(x):
        first, second, rest = x.unflatten(1, (-1, head)).split([cos.shape[2]] * 2 + [head - table.shape[1]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).flatten(1).to(x.dtype)

    return rotated(query), rotated(key)


norm.register_fake(lambda x, *others: x.new_empty(x.shape))
rotary.register_fake(lambda positions, query, key, *others: (torch.empty_like(query), torch.empty_like(key)))


def fuse(graph):
    fuse_rope(graph, torch.ops.tilefit_tests.head_norm.default, torch.ops.tilefit_tests.rotary.default)


def before_attention(qkv, positions, gains, table, eps=(0.5, 0.5), is_neox=True):
    *heads, _ = qkv.split(WIDTHS, -1)
    width = gains.shape[1]
    normed = [norm(x.view(len(x), -1, width), *rest).view(x.shape) for x, *rest in zip(heads, gains, eps, strict=True)]
    return *rotary(positions, *normed, HEAD, table, is_neox), normed[0]


def inputs(rows, device):
    torch.manual_seed(rows)
    qkv, gains, table = (torch.randn(shape).bfloat16() for shape in ((rows, sum(WIDTHS)), (2, HEAD), (50, 16)))
    return [each.to(device) for each in (qkv, torch.randint(50, (rows,)), gains, table)]


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_it_reads_the_product_in_place_and_gives_the_same_heads(device):
    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": fuse, "fx_graph_cache": False}
    compiled = torch.compile(lambda *args: before_attention(*args)[:2], fullgraph=True, options=options)
    first = inputs(5, device)
    for tensor in first[:2]:
        torch._dynamo.mark_dynamic(tensor, 0)
    with mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN):
        direct_calls.call_directly("qk_norm_rope")
        _, (code,) = run_and_get_code(compiled, *first)
    assert "tilefit.qk_norm_rope" in code and "= torch.ops.tilefit_tests" not in code
    assert "async_compile.cpp" not in code and "async_compile.triton" not in code
    for args in first, inputs(3, device):
        assert not any(map(ROUNDED_TWICE, compiled(*args), before_attention(*args)))


@pytest.mark.parametrize("difference", ["none", "a second reader", "fp32 gains", "two heads", "two epsilons", "GPT-J"])
def test_what_our_kernel_cannot_replace_stays(difference):
    qkv, positions, gains, table = inputs(5, "cpu")
    gains = {"fp32 gains": gains.float(), "two heads": gains.repeat(1, 2)}.get(difference, gains)
    options = {"two epsilons": {"eps": (0.5, 0.25)}, "GPT-J": {"is_neox": False}}.get(difference, {})

    def block(*args):
        return before_attention(*args, **options)[: 3 if difference == "a second reader" else 2]

    graph = make_fx(block, tracing_mode="fake")(qkv, positions, gains, table).graph
    fuse(graph)
    assert ("qk_norm_rope" in str(graph)) == (difference == "none") != ("tilefit_tests.rotary" in str(graph))
