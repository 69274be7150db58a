import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tilefit.kernels import inductor_options
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.operator import observers

OURS, PYTORCHS = torch.ops.tilefit.grouped_mm.default, torch.ops.aten._grouped_mm.default


def operands(device, rows, n):
    draw = Draw(device, rows)
    a, b = (draw.integers(shape, torch.bfloat16, -2, 3) for shape in ((rows, 16), (3, n, 16)))
    return a, b.mT, torch.tensor([2, 2, rows], dtype=torch.int32, device=device)


def traced(device, n):
    return make_fx(lambda a, b, offs: torch._grouped_mm(a, b, offs), tracing_mode="symbolic")(*operands(device, 7, n))


def lower(module):
    (graph_pass,) = inductor_options().values()
    graph_pass(module.graph)
    module.recompile()
    return [node.target for node in module.graph.nodes]


def test_a_compiled_call_runs_our_kernel_with_pytorchs_strides(device, monkeypatch):
    launched = []
    monkeypatch.setattr("tilefit.kernels.core.operator.observers", [*observers, launched.extend])
    compiled = torch.compile(
        lambda a, b, offs: torch._grouped_mm(a, b, offs), fullgraph=True, dynamic=True, options=inductor_options()
    )
    for rows in (7, 11):
        arguments = operands(device, rows, 24)
        got, want = compiled(*arguments), torch._grouped_mm(*arguments)
        assert torch.equal(got, want) and got.stride() == want.stride()
    assert [(each.kernel.name, each.problem.m) for each in launched] == [("grouped_mm", 7), ("grouped_mm", 11)]


def test_rows_are_padded_where_pytorch_pads_them(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")  # Only CUDA builds pad.
        module = traced(device, 20)
    targets = lower(module)
    assert OURS in targets and PYTORCHS not in targets
    arguments = operands(device, 9, 20)
    got = module(*arguments)
    assert got.stride() == (24, 1)
    assert torch.equal(got.cpu(), torch._grouped_mm(*(each.cpu() for each in arguments)))


def test_an_unsupported_call_stays_and_the_reason_is_logged(device, caplog):
    module = traced(device, 24)
    (node,) = module.graph.find_nodes(op="call_function", target=PYTORCHS)
    node.update_kwarg("out_dtype", torch.float32)
    assert PYTORCHS in lower(module)
    assert "to PyTorch: out_dtype must be None or torch.bfloat16" in caplog.text


def test_a_users_own_pass_keeps_its_place():
    with torch._inductor.config.patch(post_grad_custom_post_pass=print):
        assert list(inductor_options()) == ["post_grad_custom_pre_pass"]
        with torch._inductor.config.patch(post_grad_custom_pre_pass=print), pytest.raises(RuntimeError, match="both"):
            inductor_options()
