"""Puts our kernel classes first in the lists from which vLLM chooses one for each layer."""

import importlib
from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch
import vllm
from vllm import envs, ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.kernels import linear
from vllm.platforms import current_platform

from .. import fusion, layers
from ..direct_calls import call_directly
from ..norm_fusion import NormOps
from ..signatures import check_overrides
from . import linear_kernels
from .support import runs_here

RELEASE = vllm.__version__
TESTED_RELEASE = "0.35.0"
LEFT = (
    "static and per-tensor activation quantization, int8 zero points, MXFP8, MoE layers that have all-to-all "
    "dispatch or LoRA, and fp8 ones that have a bias or more than plain SiLU"
)

# vLLM's own `register_linear_kernel` appends to these lists, where a class is never reached.
_LINEAR_KERNELS: dict[str, dict[str, type]] = {
    "products": {
        "_POSSIBLE_FP8_KERNELS": linear_kernels.TilefitFp8Kernel,
        "_POSSIBLE_FP8_BLOCK_KERNELS": linear_kernels.TilefitFp8BlockKernel,
        "_POSSIBLE_INT8_KERNELS": linear_kernels.TilefitInt8Kernel,
    },
    "packed": {"_POSSIBLE_KERNELS": linear_kernels.Tilefit4BitKernel},
}
# Each has `check` and `register`. They are imported on demand, so that a change to vLLM costs no other family.
_MODULES = {
    "grouped": "experts",
    "heads": "heads",
    "routing": "routing",
    "fp4": "fp4",
    "packed_experts": "packed_experts",
    "tensor_experts": "tensor_experts",
    "linear": "unquantized",
}


class FusionPass(InductorPass):
    def __init__(self, config: Any, families: Collection[str]) -> None:
        fusion.prepare()
        # Among ranks, vLLM fuses the norms into its all-reduce at some batch sizes.
        self._norms = _norm_ops() if config.parallel_config.tensor_parallel_size == 1 else None
        self._quantizes = "quantization" in families
        self._replaces = "norms" in families and runs_here()

    def __call__(self, graph: torch.fx.Graph) -> None:
        if self._quantizes:
            fusion.fuse(graph, self._norms)
        if self._replaces:
            fusion.replace_unquantized(graph, self._norms)


def _norm_ops() -> NormOps:
    return NormOps(ir.ops.rms_norm.torch_op, ir.ops.fused_add_rms_norm.torch_op)


def _module(family: str) -> ModuleType:
    return importlib.import_module(f".{_MODULES[family]}", __package__)


def check(family: str) -> None:
    for name, kernel in _LINEAR_KERNELS.get(family, {}).items():
        getattr(linear, name)
        check_overrides(kernel)
    if family in ("quantization", "norms"):
        _norm_ops()
    if family in _MODULES:
        _module(family).check()


def install(families: tuple[str, ...]) -> tuple[str, ...]:
    layers.require_nvidia()
    # vLLM's compiler traces its own quantizer to find what to fuse, so ours goes only into our own linear layers.
    routed = tuple(family for family in families if family != "quantization" or "products" in families)
    kernels = {name: kernel for family in routed for name, kernel in _LINEAR_KERNELS.get(family, {}).items()}
    candidates = {kernel: getattr(linear, name) for name, kernel in kernels.items()}
    platform, variables = current_platform._enum, envs.environment_variables
    configure_passes, add_pass = PostGradPassManager.configure, PostGradPassManager.add

    def configure_with_ours(manager: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        configure_passes(manager, config, *args, **kwargs)
        add_pass(manager, FusionPass(config, routed))

    if envs.VLLM_BATCH_INVARIANT:
        layers.become_batch_invariant()
    # These key the compile cache. A graph that was traced on other kernels would misread our layers' weights.
    variables["TILEFIT_ENABLE"] = lambda: ",".join([*routed, *(f"-{name}" for name in layers.unproven_kernels())])
    variables["TILEFIT_PASSES"] = lambda: InductorPass.hash_source(fusion.source())
    for kernel, by_platform in candidates.items():
        by_platform.setdefault(platform, []).insert(0, kernel)
    call_directly("blockwise_linear", "per_token_linear", "normed_blockwise_linear", "normed_per_token_linear")
    call_directly("quantized_mlp", "normed_quantized_mlp", "awq_gemm", "gated_awq_gemm", "add_rms_norm", "silu_and_mul")
    if {"quantization", "norms"} & {*routed}:
        PostGradPassManager.configure = configure_with_ours
    for family in routed:
        if family in _MODULES:
            _module(family).register()
    return routed
