"""SGLang's own layers, on one rank without a GPU."""

import contextlib
import functools
import tempfile
from unittest import mock

import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry

from engine_layers import checkpoints, models
from engine_layers.checkpoints import EXPERTS, INTERMEDIATE, TOPK, K

__all__ = ["load_plugins"]

NAME = "sglang"
BATCH_INVARIANT = "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"
# Without a GPU SGLang builds no Marlin layer, so test_in_sglang.py enters those by their kernel classes.
LINEAR = [make for make in checkpoints.LINEAR if make is not checkpoints.gptq] + [*checkpoints.NVFP4]
PACKED_EXPERTS = checkpoints.awq, checkpoints.w4a16, *checkpoints.NVFP4
MODELS = {name: config for name, config in models.MODELS.items() if "gptq" not in name}


def patches():
    """SGLang ships a plugin of its own."""
    owners = {(target, source.plugin_name) for target, hooks in HookRegistry._hooks.items() for *_, source in hooks}
    return sorted(target for target, plugin in owners if plugin == "tilefit")


LOST_WITH_A_HOOK = ("grouped",)


def move_a_hook():
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    del fused_moe.outplace_fused_experts


@contextlib.contextmanager
def started():
    from sglang.srt import distributed
    from sglang.srt.layers.quantization import fp4_utils
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    with tempfile.TemporaryDirectory() as folder:
        publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        fp4_utils.FP4_GEMM_RUNNER_BACKEND = fp4_utils.Fp4GemmRunnerBackend.MARLIN  # Its choice on Hopper.
        yield


def quantization(config):
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    methods = QUANTIZATION_METHODS | {"mxfp4": Mxfp4Config}  # It lists that one only on a GPU.
    return methods[config["quant_method"]].from_config(config | {"packed_modules_mapping": {}})


@contextlib.contextmanager
def _on_hopper():
    """SGLang asks for the card, and refuses most formats without one. It requantizes experts with a CUDA kernel."""
    replacements = {
        "modelopt_quant.is_cuda": lambda: True,
        "modelopt_quant.get_device_capability": lambda: (9, 0),
        "marlin_utils.get_device_capability": lambda: (9, 0),
        "marlin_utils.marlin_make_workspace": lambda device, max_blocks_per_sm: torch.zeros(1),
    }
    for module in "fp8", "utils", "modelopt_quant", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8_moe":
        replacements[f"{module}.scaled_fp8_quant"] = checkpoints.quantized_fp8
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
        for name, value in replacements.items():
            stack.enter_context(mock.patch(f"sglang.srt.layers.quantization.{name}", value))
        yield


def linear(checkpoint, bias=None):
    from sglang.srt.layers.linear import ColumnParallelLinear

    n, k = checkpoint.weight.shape
    with _on_hopper():
        config = checkpoint.config and quantization(checkpoint.config)
        layer = ColumnParallelLinear(
            k, n, bias is not None, params_dtype=torch.bfloat16, quant_config=config, prefix="up"
        )
        checkpoints.load_linear(layer, checkpoint.tensors | ({} if bias is None else {"bias": bias}))
    return layer.requires_grad_(False)


def bare_layer(checkpoint):
    layer = torch.nn.Module()
    for name, tensor in checkpoint.tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.contiguous(), requires_grad=False))
    return layer


def empty_moe_layer(config, dtype=torch.bfloat16, **options):
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    method = config["quant_method"]
    with _on_hopper():
        config = quantization(config | {"quant_method": f"{method}_marlin" if method in ("awq", "gptq") else method})
        options |= {"params_dtype": dtype, "quant_config": config, "prefix": "moe"}
        return FusedMoE(EXPERTS, K, INTERMEDIATE, 0, TOPK, **options)


def run_moe(layer, x, logits):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    weights, ids = checkpoints.routed(logits)
    with _on_hopper():
        return layer(x.clone(), StandardTopKOutput(weights, ids.int(), logits))


def moe(experts, **options):
    layer = empty_moe_layer(experts[0]["w1"].config, **options)
    with _on_hopper():
        checkpoints.load_experts(layer, experts)
    return functools.partial(run_moe, layer)


@contextlib.contextmanager
def _choosing_as_on_hopper():
    """Makes SGLang take its default GPU paths while it builds a model."""
    from sglang.srt.layers import deep_gemm_wrapper

    with contextlib.ExitStack() as stack:
        stack.enter_context(_on_hopper())
        stack.enter_context(mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True))
        stack.enter_context(mock.patch("torch.cuda.Stream"))
        for module in "models.deepseek_v2", "models.glm4_moe", "layers.rotary_embedding.base":
            stack.enter_context(mock.patch(f"sglang.srt.{module}._is_cuda", True))
        yield


def run_model(folder, batch_sizes):
    """Builds the model of a config.json, without weights, and runs its layers."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.model_loader import loader

    with _choosing_as_on_hopper(), torch.no_grad():
        settings, loading = ModelConfig(str(folder)), LoadConfig()
        with loader.set_default_torch_dtype(settings.dtype):
            model = loader._initialize_model(settings, loading, loader._get_quantization_config(settings, loading))
            models.finish_loading(model)
        for router in (module for module in model.modules() if isinstance(module, TopK)):
            # Its GPU kernels give int32 ids, and its fallback int64.
            router.register_forward_hook(lambda module, inputs, chosen: chosen._replace(topk_ids=chosen.topk_ids.int()))
        with mock.patch("sglang.srt.layers.quantization.fp8_utils.get_platform", lambda: mock.Mock(is_sm90=True)):
            for tokens in batch_sizes:
                models.run_layers(model, LinearBase, torch.ones(tokens, settings.hidden_size, dtype=settings.dtype))
