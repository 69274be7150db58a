"""Quantized layers as checkpoints store them, and their results worked out in plain PyTorch."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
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
        return self.rounded(x.float()) @ self.weight.T + self.tensors.get("bias", 0)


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


def quantized_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8), scale


def _fp8_static(x):
    return quantized_fp8(x, STATIC_SCALE)[0].float() * STATIC_SCALE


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


def _four_bits(n, k, symmetric, group):
    codes, scales = torch.randint(16, (n, k)), _scales(n, k // group).bfloat16()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    weight = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    return codes, scales, zeros, weight


def awq(n=N, k=K):
    codes, scales, zeros, weight = _four_bits(n, k, symmetric=False, group=128)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {"qweight": _words(codes.T, order), "scales": scales.T, "qzeros": _words(zeros.T, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    return Checkpoint(config, tensors, weight, torch.clone, {"gptq_gemm"})


def gptq(n=N, k=K):
    codes, scales, zeros, weight = _four_bits(n, k, symmetric=True, group=64)
    tensors = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - 1)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
    return Checkpoint(config, tensors, weight, torch.clone, {"gptq_gemm"})


def w4a16(n=N, k=K, symmetric=True, group=128):
    codes, scales, zeros, weight = _four_bits(n, k, symmetric, group)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = _words(zeros.T).T
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group}
    return Checkpoint(_compressed("pack-quantized", weights), tensors, weight, torch.clone, {"gptq_gemm"})


def w4a16_with_zeros(n=N, k=K):
    return w4a16(n, k, symmetric=False)


def _fp4(n, k, scales):
    """Random bytes, and what compressed-tensors reads in them."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    values = unpack_fp4_from_uint8(codes, n, k, torch.float32)
    return codes, values * scales.float().repeat_interleave(k // scales.shape[1], 1)


def mxfp4(n=N, k=K):
    scales = torch.randint(120, 124, (n, k // 32), dtype=torch.uint8)
    codes, weight = _fp4(n, k, scales.view(torch.float8_e8m0fnu))
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
    tensors = {"weight_packed": codes, "weight_scale": scales}
    return Checkpoint(_compressed("mxfp4-pack-quantized", weights), tensors, weight, torch.clone, {"fp4_w4a16_gemm"})


def mxfp4_with_fp8_activations(n=N, k=K):
    """We do not quantize them."""
    checkpoint = mxfp4(n, k)
    activations = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}
    checkpoint.config["config_groups"]["group_0"]["input_activations"] = activations
    return checkpoint


def native_mxfp4(n=N, k=K):
    """The method `mxfp4`, which is only for experts."""
    checkpoint = mxfp4(n, k)
    checkpoint.tensors["weight"] = checkpoint.tensors.pop("weight_packed")
    return checkpoint._replace(config={"quant_method": "mxfp4"})


def nvfp4_weights_only(n=N, k=K):
    scales, divisor = (64 + 384 * torch.rand(n, k // 16)).to(FP8), 4096 + 4096 * torch.rand(1)
    codes, weight = _fp4(n, k, scales.float() / divisor)
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}
    return Checkpoint(_compressed("nvfp4-pack-quantized", weights), tensors, weight, torch.clone, {"fp4_w4a16_gemm"})


def nvfp4(n=N, k=K):
    """Before Blackwell, no engine quantizes the activations as this asks."""
    checkpoint = nvfp4_weights_only(n, k)
    group = checkpoint.config["config_groups"]["group_0"]
    group["input_activations"] = group["weights"] | {"dynamic": "local"}
    checkpoint.tensors["input_global_scale"] = torch.ones(1)
    return checkpoint


def modelopt_nvfp4(n=N, k=K):
    checkpoint = nvfp4_weights_only(n, k)
    codes, scales, divisor = checkpoint.tensors.values()
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / divisor[0], "input_scale": torch.ones(())}
    config = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
    return checkpoint._replace(config=config, tensors=tensors)


def modelopt_nvfp4_weights_only(n=N, k=K):
    checkpoint = modelopt_nvfp4(n, k)
    checkpoint.config["quant_algo"] = "W4A16_NVFP4"
    del checkpoint.tensors["input_scale"]
    return checkpoint


def fp8_tensor(n=N, k=K):
    """Only for experts, whose tokens we scale one by one."""
    codes, scale = torch.randn(n, k).to(FP8), _scales()
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return Checkpoint(config, {"weight": codes, "weight_scale": scale}, codes.float() * scale, _fp8_groups(), set())


def fp8_tensor_static(n=N, k=K):
    checkpoint = fp8_tensor(n, k)
    checkpoint.config["activation_scheme"] = "static"
    checkpoint.tensors["input_scale"] = torch.tensor(STATIC_SCALE)
    return checkpoint


def compressed_fp8_tensor(n=N, k=K):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"}
    return fp8_tensor_static(n, k)._replace(config=_compressed("float-quantized", scheme, scheme | {"dynamic": False}))


def modelopt_fp8(n=N, k=K):
    return fp8_tensor_static(n, k)._replace(config={"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []})


def unquantized(n=N, k=K):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return Checkpoint(None, {"weight": weight}, weight.float(), lambda x: x, {"bf16_mm"})


LINEAR = unquantized, fp8_block, fp8_channel, fp8_static, int8_channel, awq, gptq, w4a16, w4a16_with_zeros
NVFP4 = nvfp4, nvfp4_weights_only, modelopt_nvfp4, modelopt_nvfp4_weights_only
PER_TENSOR = fp8_tensor, fp8_tensor_static, compressed_fp8_tensor, modelopt_fp8


def experts(make):
    """The gate, up and down projections of each expert, under the names that both engines give them."""
    gates = [make(INTERMEDIATE, K) for _ in range(EXPERTS)]
    return [
        {"w1": gate, "w3": _scaled_like(gate, make(INTERMEDIATE, K)), "w2": make(K, INTERMEDIATE)} for gate in gates
    ]


def _scaled_like(gate, up):
    """The engines want the two to share a scale that is for a whole matrix."""
    for name, power in ("weight_scale", 1), ("weight_scale_2", 1), ("weight_global_scale", -1):
        if name in up.tensors and up.tensors[name].numel() == 1:
            up.weight.mul_((gate.tensors[name] / up.tensors[name]) ** power)
            up.tensors[name] = gate.tensors[name]
    return up


def stacked(layer, name):
    """One tensor of every expert, as the engines hold it: gate and up together, and down."""
    gate, up, down = (torch.stack([expert[shard].tensors[name] for expert in layer]) for shard in ("w1", "w3", "w2"))
    return torch.cat([gate, up], 1), down


def gpt_oss_experts(width):
    """Biased experts, and the tensors that hold them all, with gates and ups in turn."""
    layer = [{"w1": mxfp4(width, K), "w3": mxfp4(width, K), "w2": mxfp4(K, width)} for _ in range(EXPERTS)]
    for expert in layer:
        for checkpoint in expert.values():
            checkpoint.tensors["bias"] = torch.randn(len(checkpoint.weight)).bfloat16()
    tensors = {}
    for name in "weight_packed", "weight_scale", "bias":
        both, down = stacked(layer, name)
        name = name.removesuffix("_packed")
        tensors |= {f"w13_{name}": torch.stack(both.chunk(2, 1), 2).flatten(1, 2), f"w2_{name}": down}
    return layer, tensors


def router_logits(count):
    return torch.randn(count, EXPERTS, generator=torch.Generator().manual_seed(1))


def routed(logits):
    weights, ids = logits.softmax(-1).topk(TOPK)
    return weights / weights.sum(-1, keepdim=True), ids


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def clamped(gate, up):
    return swiglu(gate.clamp(max=1.5), up.clamp(-1.5, 1.5))


def swiglu_oai(gate, up, limit=7.0):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    constants = SimpleNamespace(alpha=1.702, limit=limit)
    return GptOssExperts._apply_gate(constants, torch.stack([gate, up], -1).flatten(-2))


def moe(layer, x, weights, ids, activation=swiglu):
    out = torch.zeros(x.shape)
    for index, expert in enumerate(layer):
        hidden = activation(*(expert[shard](x) for shard in ("w1", "w3") if shard in expert)).to(x.dtype)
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
