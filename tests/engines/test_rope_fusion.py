"""The pass that makes one call of the heads' norms, rotation and cache write, on stand-ins for vLLM's operators."""

import pytest
import torch
from torch import Tensor

from tilefit import kernels
from tilefit.engines.rope_fusion import HeadOps, fuse_rope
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


@torch.library.custom_op("tilefit_tests::write", mutates_args=["cache"])
def write(key: Tensor, value: Tensor, cache: Tensor) -> Tensor:
    """The cache stands in for the layer's name."""
    cache[: len(key), :, 0] = torch.cat([key, value], 2)
    return key.new_empty(0)


@torch.library.custom_op("tilefit_tests::attention", mutates_args=["output"])
def attention(query: Tensor, key: Tensor, output: Tensor, after: Tensor | None = None) -> None:
    output.copy_(torch.cat([query, key], 1))


def fused(query, key, value, cache, *rotation):
    return kernels.rope_and_cache_kv(query, key, value, cache, torch.arange(len(key), device=key.device), *rotation)


norm.register_fake(lambda x, *others: x.new_empty(x.shape))
rotary.register_fake(lambda positions, query, key, *others: (torch.empty_like(query), torch.empty_like(key)))
write.register_fake(lambda key, *others: key.new_empty(0))
ops = torch.ops.tilefit_tests
OPS = HeadOps(ops.head_norm, [ops.rotary], ops.write, ops.attention, fused)


def attend(query, key, value, cache):
    output = torch.empty((value.shape[0], 6, HEAD), dtype=value.dtype, device=value.device)
    query, key, value = (each.reshape(output.shape[0], -1, HEAD) for each in (query, key, value))
    ops.attention(query, key, output, after=ops.write(key, value, cache))
    return output, cache


def by_operator(qkv, positions, table, cache, query_gains, key_gains, difference):
    query, key, value = qkv.split(WIDTHS, -1)
    if difference != "no norm":
        width, eps = query_gains.shape[0], 0.25 if difference == "two epsilons" else 0.5
        query = ops.head_norm(query.view(query.shape[0], -1, width), query_gains.data, 0.5).view(query.shape)
        key = ops.head_norm(key.unflatten(1, (-1, width)), key_gains.data, eps).flatten(1)
    normed = query
    if difference == "a write between":
        qkv.mul_(2)
    head = HEAD // 2 if difference == "narrower heads" else HEAD
    query, key = ops.rotary(positions, query, key, head, table.to(qkv.dtype), difference != "GPT-J")
    if difference == "scaled":
        query = query * 2
    if difference == "scaled in place":
        query.mul_(2)
    results = attend(query, key, value, cache)
    return *results, {"the norm is read": normed, "the key is read": key}.get(difference, value)


def by_arithmetic(qkv, positions, table, cache, query_gains, key_gains, difference):
    angles = table[positions][None]
    angles = torch.cat((angles, angles + 1 if difference == "unequal halves" else angles), dim=-1)
    cos, sin = ((each * 1.25).to(dtype=qkv.dtype) for each in (angles.cos(), angles.sin()))

    def rotated(x, gains):
        x = x.view(1, x.shape[0], -1, HEAD)
        x = (x if difference == "no norm" else ops.head_norm(x, gains, 0.5)).transpose(1, 2)
        first, second = x[..., : HEAD // 2], x[..., HEAD // 2 :]
        if difference == "GPT-J":
            first, second = x[..., ::2], x[..., 1::2]
        swapped = (-first, second) if difference == "other halves" else (-second, first)
        return (x * cos.unsqueeze(1) + torch.cat(swapped, dim=-1) * sin.unsqueeze(1)).transpose(1, 2)

    query, key, value = qkv.split(WIDTHS, -1)
    return attend(rotated(query, query_gains), rotated(key, key_gains), value, cache)


def inputs(rows, difference, device):
    torch.manual_seed(rows)
    gains = torch.rand(2, HEAD * (1 + (difference == "two heads"))) + 0.5
    gains = gains if difference == "fp32 gains" else gains.bfloat16()
    qkv, table, cache = torch.randn(rows, sum(WIDTHS)), torch.randn(50, 16), torch.zeros(9, 2, 1, 2 * HEAD)
    tensors = qkv.bfloat16(), torch.randint(50, (rows,)), table.bfloat16().float(), cache.bfloat16(), *gains
    return [each.to(device, copy=True) for each in tensors]


def calls_left(block, difference, device):
    """Which of the engine's operators are, once the pass has run. The results must not have changed."""
    left = set()

    def backend(module, examples):
        fuse_rope(module.graph, OPS)
        module.graph.lint()
        module.recompile()
        left.update(node.target for node in module.graph.nodes)
        return module

    torch._dynamo.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=False)
    for rows in 5, 3:
        arguments = inputs(rows, difference, device)
        for tensor in arguments[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        got, want = compiled(*arguments, difference), block(*inputs(rows, difference, device), difference)
        assert not any(map(ROUNDED_TWICE, got, want))
    return left & {ops.head_norm, ops.write, "to"}


@pytest.mark.parametrize("difference", ["none", "no norm"])
def test_either_way_to_rotate_becomes_one_call_that_reads_the_stored_table(difference, device):
    assert calls_left(by_operator, difference, device) == set()
    assert calls_left(by_arithmetic, difference, device) == {"to"}


@pytest.mark.parametrize("difference", ["fp32 gains", "two heads", "two epsilons"])
def test_a_norm_that_our_kernel_lacks_stays_before_it(difference, device):
    assert calls_left(by_operator, difference, device) == {ops.head_norm}


@pytest.mark.parametrize(
    ("block", "difference"),
    [
        *((by_operator, each) for each in ("GPT-J", "narrower heads", "scaled", "scaled in place", "a write between")),
        *((by_operator, each) for each in ("the norm is read", "the key is read")),
        *((by_arithmetic, each) for each in ("GPT-J", "unequal halves", "other halves")),
    ],
)
def test_what_our_call_cannot_replace_stays(block, difference, device):
    assert ops.write in calls_left(block, difference, device)
