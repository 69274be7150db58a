"""vLLM's own layers, on one rank without a GPU."""

import contextlib
import itertools
import json
import tempfile
from pathlib import Path

import torch
from vllm.plugins import load_general_plugins as load_plugins

from engine_layers import checkpoints
from engine_layers.checkpoints import EXPERTS, INTERMEDIATE, TOPK, K, N

__all__ = ["load_plugins"]

BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"
LINEAR = checkpoints.LINEAR
_layer_numbers = itertools.count()


def patches():
    from vllm import envs
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle

    tables = [table for name, table in vars(linear).items() if name.startswith("_POSSIBLE_")]
    names = [kernel.__name__ for table in tables for kernels in table.values() for kernel in kernels]
    names += [*Fp8MoEKernelOracle.get_oot_backends(), *envs.environment_variables]
    return sorted(name for name in names if "tilefit" in name.lower())


def move_a_hook():
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular

    FusedMoEExpertsModular.apply = lambda self, batch: None


@contextlib.contextmanager
def started():
    from vllm import distributed
    from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
        )
        model = ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
        config = VllmConfig(model_config=model, compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
            yield


def _config(config):
    from vllm.model_executor.layers.quantization import get_quantization_config

    return get_quantization_config(config["quant_method"]).from_config(config)


def _building():
    from vllm.utils.torch_utils import set_default_torch_dtype

    return set_default_torch_dtype(torch.bfloat16)


def linear(checkpoint, bias=None):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with _building():
        layer = ColumnParallelLinear(K, N, bias is not None, quant_config=_config(checkpoint.config), prefix="up")
    checkpoints.load_linear(layer, checkpoint.tensors | ({} if bias is None else {"bias": bias}))
    return layer.requires_grad_(False)


def empty_moe_layer(config, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    prefix = f"layers.{next(_layer_numbers)}.moe"
    with _building():
        return FusedMoEFactory(EXPERTS, TOPK, K, INTERMEDIATE, quant_config=_config(config), prefix=prefix, **options)


def moe_layer(experts, **options):
    layer = empty_moe_layer(experts[0]["w1"].config, **options)
    checkpoints.load_experts(layer.routed_experts, experts)
    return layer


def moe(experts, **options):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    layer = moe_layer(experts, **options)

    def run(x, logits):
        with set_forward_context(None, get_current_vllm_config(), num_tokens=len(x)):
            return layer(x.clone(), logits)

    return run
