"""Quantized layers as checkpoints store them, and their results worked out in plain PyTorch."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch

FP8 = torch.float8_e4m3fn
N, K = 192, 256
EXPERTS, TOPK, INTERMEDIATE = 4, 2, 128
STATIC_SCALE = 1 / 64
TOLERANCE = 1e-2
"""Of `error`. Rounding to bf16 costs about 0.003; skipping the activations' rounding to fp8 would cost 0.025."""


class Checkpoint(NamedTuple):
    config: dict
    """The `quantization_config` of config.json."""
    tensors: dict
    weight: torch.Tensor
    """What the tensors stand for, `[N, K]`."""
    rounded: Callable
    """What quantization makes of the activations."""
    kernels: set

    def __call__(self, x):
        return self.rounded(x.float()) @ self.weight.T


def tokens(*leading, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(leading[-1])
    x = torch.randn(*leading, K, generator=generator)
    return (x * torch.linspace(0.2, 2, K) * (0.5 + torch.rand(*leading, 1, generator=generator))).to(dtype)


@contextlib.contextmanager
def kernels_run():
    """The names of our kernels that the block launches. A reference does not count."""
    from tilefit.kernels.core.operator import observers

    names = set()
    observers.append(lambda launched: names.update(each.kernel.name for each in launched if each.source != "reference"))
    try:
        yield names
    finally:
        observers.pop()


def error(result, expected):
    assert result.shape == expected.shape
    return ((result.float() - expected).norm() / expected.norm()).item()


def _fp8_groups(size=None):
    def rounded(x):
        groups = x.unflatten(-1, (-1, size or x.shape[-1]))
        scales = groups.abs().amax(-1, keepdim=True) / 448
        return ((groups / scales).to(FP8).float() * scales).flatten(-2)

    return rounded


def _fp8_static(x):
    return (x / STATIC_SCALE).clamp(-448, 448).to(FP8).float() * STATIC_SCALE


def _int8_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def _compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}, "ignore": []}


def _scales(*shape):
    return (0.5 + torch.rand(shape)) / 32


def fp8_block(n=N, k=K, block=128):
    codes, scales = torch.randn(n, k).to(FP8), _scales(-(-n // block), k // block)
    weight = codes.float() * scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    tensors = {"weight": codes, "weight_scale_inv": scales}
    return Checkpoint(config, tensors, weight, _fp8_groups(block), {"group_quant", "blockwise_mm"})


def _per_channel(kind, codes, rounded):
    scales, common = _scales(len(codes), 1), {"num_bits": 8, "type": kind, "symmetric": True}
    weights, activations = {**common, "strategy": "channel"}, {**common, "strategy": "token", "dynamic": True}
    config = _compressed(f"{kind}-quantized", weights, activations)
    tensors = {"weight": codes, "weight_scale": scales}
    return Checkpoint(config, tensors, codes.float() * scales, rounded, {"token_quant", "scaled_mm"})


def fp8_channel(n=N, k=K):
    return _per_channel("float", torch.randn(n, k).to(FP8), _fp8_groups())


def fp8_static():
    checkpoint = fp8_channel()
    checkpoint.config["config_groups"]["group_0"]["input_activations"] |= {"strategy": "tensor", "dynamic": False}
    checkpoint.tensors["input_scale"] = torch.tensor([STATIC_SCALE])
    return checkpoint._replace(rounded=_fp8_static, kernels={"scaled_mm"})


def int8_channel():
    return _per_channel("int", torch.randint(-127, 128, (N, K), dtype=torch.int8), _int8_rows)


def _words(codes, order=range(8)):
    """Packs the last axis, eight to a word, the lowest nibble first."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def _four_bits(symmetric, group):
    codes, scales = torch.randint(16, (N, K)), _scales(N, K // group).bfloat16()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    weight = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    return codes, scales, zeros, weight


def awq():
    codes, scales, zeros, weight = _four_bits(symmetric=False, group=128)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {"qweight": _words(codes.T, order), "scales": scales.T, "qzeros": _words(zeros.T, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    return Checkpoint(config, tensors, weight, torch.clone, {"gptq_gemm"})


def gptq():
    codes, scales, zeros, weight = _four_bits(symmetric=True, group=64)
    tensors = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - 1)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
    return Checkpoint(config, tensors, weight, torch.clone, {"gptq_gemm"})


def w4a16(symmetric=True):
    codes, scales, zeros, weight = _four_bits(symmetric, group=128)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = _words(zeros.T).T
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 128}
    return Checkpoint(_compressed("pack-quantized", weights), tensors, weight, torch.clone, {"gptq_gemm"})


def w4a16_with_zeros():
    return w4a16(symmetric=False)


LINEAR = fp8_block, fp8_channel, fp8_static, int8_channel, awq, gptq, w4a16, w4a16_with_zeros


def experts(make):
    """The gate, up and down projections of each expert, under the names that both engines give them."""
    return [
        {"w1": make(INTERMEDIATE, K), "w3": make(INTERMEDIATE, K), "w2": make(K, INTERMEDIATE)} for _ in range(EXPERTS)
    ]


def stacked(layer, name):
    """One tensor of every expert, as the engines hold it: gate and up together, and down."""
    gate, up, down = (torch.stack([expert[shard].tensors[name] for expert in layer]) for shard in ("w1", "w3", "w2"))
    return torch.cat([gate, up], 1), down


def router_logits(count):
    return torch.randn(count, EXPERTS, generator=torch.Generator().manual_seed(1))


def routed(logits):
    weights, ids = logits.softmax(-1).topk(TOPK)
    return weights / weights.sum(-1, keepdim=True), ids


def moe(layer, x, weights, ids):
    out = torch.zeros(x.shape)
    for index, expert in enumerate(layer):
        hidden = (torch.nn.functional.silu(expert["w1"](x)) * expert["w3"](x)).to(x.dtype)
        out += (weights * (ids == index)).sum(-1, keepdim=True) * expert["w2"](hidden)
    return out


def load_linear(layer, tensors):
    """Loads a checkpoint as either engine's model loader does."""
    for name, tensor in tensors.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor.contiguous())
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_experts(layer, checkpoints):
    for index, expert in enumerate(checkpoints):
        for shard, checkpoint in expert.items():
            for suffix, tensor in checkpoint.tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=index)
    layer.quant_method.process_weights_after_loading(layer)
