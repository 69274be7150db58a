"""vLLM's own layers, on one rank without a GPU."""

import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from vllm.plugins import load_general_plugins as load_plugins

from engine_layers import checkpoints, models
from engine_layers.checkpoints import EXPERTS, INTERMEDIATE, TOPK, K

__all__ = ["load_plugins"]

NAME = "vllm"
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"
LINEAR = *checkpoints.LINEAR, checkpoints.mxfp4, checkpoints.mxfp4_with_fp8_activations, *checkpoints.NVFP4
PACKED_EXPERTS = (
    *(checkpoints.awq, checkpoints.gptq, checkpoints.w4a16, checkpoints.w4a16_with_zeros),
    *(checkpoints.mxfp4, checkpoints.mxfp4_with_fp8_activations, checkpoints.native_mxfp4, *checkpoints.NVFP4),
)
MODELS = models.MODELS | models.ONLY_VLLM
_SPLITTING_OPS = ["vllm::unified_kv_cache_update", "vllm::unified_attention_with_output"]
_layer_numbers = itertools.count()


def patches():
    from vllm import envs
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle

    tables = [table for name, table in vars(linear).items() if name.startswith("_POSSIBLE_")]
    names = [kernel.__name__ for table in tables for kernels in table.values() for kernel in kernels]
    names += [*Fp8MoEKernelOracle.get_oot_backends(), *envs.environment_variables]
    return sorted(name for name in names if "tilefit" in name.lower())


LOST_WITH_A_HOOK = "grouped", "packed_experts"


def move_a_hook():
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular

    FusedMoEExpertsModular.apply = lambda self, batch: None


def _engine_config(folder, dtype="auto"):
    from vllm.config import CompilationConfig, ModelConfig, VllmConfig

    # Otherwise vLLM imports itself again in a new process for each architecture.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        model = ModelConfig(str(folder), dtype=dtype, skip_tokenizer_init=True, enforce_eager=True)
    compilation = CompilationConfig(mode=0, custom_ops=["none"], splitting_ops=_SPLITTING_OPS)
    return VllmConfig(model_config=model, compilation_config=compilation)


@contextlib.contextmanager
def started():
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    with tempfile.TemporaryDirectory() as folder:
        # Only a model with experts gets the process group that MoE blocks ask for.
        Path(folder, "config.json").write_text(
            json.dumps({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]})
        )
        config = _engine_config(folder, "bfloat16")
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
            yield


def _config(config):
    from vllm.model_executor.layers.quantization import get_quantization_config

    return config and get_quantization_config(config["quant_method"]).from_config(config)


def _keeping_unquantized_weights():
    """On a CPU, vLLM would repack them, with an extension that its CUDA build lacks."""

    def keep(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    return mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", keep)


def _building():
    from vllm.utils.torch_utils import set_default_torch_dtype

    return set_default_torch_dtype(torch.bfloat16)


def empty_linear(config, n, k, bias=False):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with _building():
        return ColumnParallelLinear(k, n, bias, quant_config=_config(config), prefix="up")


def linear(checkpoint, bias=None):
    layer = empty_linear(checkpoint.config, *checkpoint.weight.shape, bias is not None)
    with _keeping_unquantized_weights():
        checkpoints.load_linear(layer, checkpoint.tensors | ({} if bias is None else {"bias": bias}))
    return layer.requires_grad_(False)


@contextlib.contextmanager
def _experts_as_on_a_gpu():
    """There they may be ungated, are one operator that the compiler does not look into, and have Marlin for 4 bits."""
    from vllm.model_executor.layers.fused_moe import config, layer
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4
    from vllm.model_executor.layers.fused_moe.router import router_factory
    from vllm.model_executor.layers.fused_moe.runner import moe_runner

    platform = mock.Mock(wraps=config.current_platform, is_cuda_alike=lambda: True, is_cpu=lambda: False)

    def router(**options):
        """A GPU's, if the plugin takes that. vLLM's own have no kernel here."""
        with mock.patch.object(router_factory, "current_platform", platform):
            chosen = router_factory.create_fused_moe_router(**options)
        return chosen if "_compute_routing" in vars(chosen) else router_factory.create_fused_moe_router(**options)

    with (
        mock.patch.object(config, "current_platform", platform),
        mock.patch.object(moe_runner, "current_platform", platform),
        mock.patch.object(layer, "create_fused_moe_router", router),
        mock.patch.object(MarlinExperts, "_supports_current_device", lambda: True),
        mock.patch.object(int_wna16, "_get_priority_backends", lambda: [int_wna16.WNA16MoEBackend.MARLIN]),
        mock.patch.object(mxfp4, "_get_priority_backends", lambda: [mxfp4.Mxfp4MoeBackend.MARLIN]),
    ):
        yield


def _requantizing():
    """vLLM gives a gate and an up projection one fp8 scale with a CUDA kernel."""
    return mock.patch("vllm._custom_ops.scaled_fp8_quant", checkpoints.quantized_fp8)


def empty_moe_layer(config, hidden=K, intermediate=INTERMEDIATE, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    options |= {"quant_config": _config(config), "prefix": f"layers.{next(_layer_numbers)}.moe"}
    with _building(), _experts_as_on_a_gpu():
        return FusedMoEFactory(EXPERTS, TOPK, hidden, intermediate, **options)


def moe_layer(experts, **options):
    layer = empty_moe_layer(experts[0]["w1"].config, **options)
    with _requantizing():
        checkpoints.load_experts(layer.routed_experts, experts)
    return layer


def run_moe(layer, x, logits):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, get_current_vllm_config(), num_tokens=len(x)):
        return layer(x.clone(), logits)


def moe(experts, **options):
    return functools.partial(run_moe, moe_layer(experts, **options))


def _fused_activation_as_on_a_gpu():
    """vLLM registers its kernel for SiLU with group quantization only on a GPU. This one has its output's layout."""
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fusion import fused_act_quant
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

    def fused(x, linear):
        rows, k = x.shape[-2], x.shape[-1] // 2
        codes, scales = x.view(rows, -1)[:, :k].to(checkpoints.FP8), torch.empty(k // 128, rows).T
        return QuantizedActivation(codes, scales, x.dtype, (*x.shape[:-1], k), kFp8Dynamic128Sym)

    return mock.patch.dict(fused_act_quant._FUSED_ACT_QUANT, {(SiluAndMul, kFp8Dynamic128Sym): fused})


def _pass_over_its_own_experts(model):
    """The experts that the plugin left to vLLM have no kernel on the CPU."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    for module in model.modules():
        if isinstance(module, RoutedExperts) and "Tilefit" not in str(getattr(module.quant_method, "experts_cls", "")):
            module.quant_method.process_weights_after_loading = lambda layer: None
            module.quant_method.experts_cls = mock.Mock(is_monolithic=lambda: False)
            module.forward_modular = lambda x, **routing: torch.zeros_like(x)


def _with_our_pass(model, config):
    """Traced as Inductor traces it, but run without generating code."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table
    from vllm.compilation import backends
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
    from vllm.config.utils import Range

    from tilefit.engines import requested_families
    from tilefit.engines.vllm.plugin import FusionPass

    fuse = FusionPass(config, requested_families())

    def compiler(module, inputs):
        fuse(module.graph)
        module.recompile()
        return module

    def backend(module, inputs):
        backends.split_graph(module, config.compilation_config.splitting_ops)  # Which first rewrites it in place.
        with pass_context(Range(1, 8192)):
            VllmIRInplaceFunctionalizationPass(config)(module.graph)
        module.recompile()
        return aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())(module, inputs)

    torch._dynamo.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


@contextlib.contextmanager
def as_flash_attention(attend):
    """The CPU's backend gets FlashAttention's write to the cache, and `attend` in place of its kernel."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    def forward(impl, layer, query, key, value, cache, metadata, output, **options):
        output.copy_(attend(query, key, value))

    with mock.patch.multiple(
        CPUAttentionBackendImpl, do_kv_cache_update=FlashAttentionImpl.do_kv_cache_update, forward=forward
    ):
        yield


def give_caches(config, pages):
    """Of FlashAttention's layout, to the layers whose write the plugin has taken. Returns them by name."""
    caches = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "impl") and "do_kv_cache_update" in vars(layer.impl):
            cache = torch.zeros(pages, 16, layer.num_kv_heads, 2 * layer.head_size, dtype=layer.dtype)
            layer.kv_cache = caches[name] = cache.transpose(1, 2)
    return caches


@contextlib.contextmanager
def _without_attention():
    """It needs a server. What is left of latent attention is `kv_b_proj`, which prefill runs inside it."""
    from vllm.model_executor.layers.attention import MLAAttention

    def latent(self, query, compressed, *others, output_shape, **options):
        return query.new_ones(output_shape) + query.sum() + self.kv_b_proj(compressed)[0].sum()

    with as_flash_attention(lambda query, key, value: query), mock.patch.object(MLAAttention, "forward", latent):
        yield


def run_model(folder, batch_sizes):
    """Builds the model of a config.json, without weights, and runs it."""
    from vllm import ir
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = _engine_config(folder)
    with set_current_vllm_config(config), _fused_activation_as_on_a_gpu(), _without_attention(), torch.no_grad():
        # The model is compiled below, so the plugin must take this config's mode for vLLM's default.
        as_compiled = mock.patch(
            "tilefit.engines.vllm.support.CompilationMode", VLLM_COMPILE=config.compilation_config.mode
        )
        with set_default_torch_dtype(config.model_config.dtype), _experts_as_on_a_gpu(), _requantizing(), as_compiled:
            model = initialize_model(config)
            _pass_over_its_own_experts(model)
            with _keeping_unquantized_weights():
                models.finish_loading(model)
        compiled, caches = _with_our_pass(model, config), give_caches(config, max(batch_sizes) // 16 + 1)
        for tokens in batch_sizes:
            slots = dict.fromkeys(caches, torch.arange(tokens))
            with set_forward_context(None, config, num_tokens=tokens, slot_mapping=slots), ir.enable_torch_wrap(True):
                compiled(torch.zeros(tokens, dtype=torch.int64), torch.zeros(tokens, dtype=torch.int64))
