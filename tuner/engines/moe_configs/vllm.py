"""The Triton MoE layer of vLLM 0.35.0."""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from tilefit.kernels.core.spec import Config

from ..peers import vllm as peers
from ..peers.vllm.experts import global_ids
from .engine import MoeEngine
from .layer import Layer, Problem


class Vllm(MoeEngine):
    title = "vLLM"
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    backend_option = "--moe-backend triton"
    fixed_knobs: ClassVar[Mapping[str, int]] = {"SPLIT_K": 1}

    def unraced_file(self, name: str, folders: Sequence[Path]) -> Path | None:
        """With a file for the down projection, vLLM's layer takes a path that its `fused_experts` lacks."""
        paths = (folder / f"{name.removesuffix('.json')}_down.json" for folder in folders)
        return next(filter(Path.exists, paths), None)

    def start(self) -> str:
        os.environ["VLLM_BATCH_INVARIANT"] = "0"  # That mode reads no file.
        version = peers.ENGINE.start()
        self.loader = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
        self.kernels = self.loader.fused_moe_kernel, self.loader.fused_moe_kernel_gptq_awq
        return version

    def choose(self, problem: Problem, args: Layer) -> tuple[Config, None]:
        shapes, dtype = (args.w1.shape, args.w2.shape), _quant_config(problem, args).config_name(args.x.dtype)
        return self.loader.try_get_optimal_moe_config(
            *shapes, problem.topk, dtype, problem.m, problem.block_shape
        ), None

    def bind(self, problem: Problem, args: Layer) -> Callable[[], torch.Tensor]:
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation

        layer = partial(
            self.loader.fused_experts,
            *(args.x, args.w1, args.w2, args.topk_weights),
            activation=MoEActivation.SILU if problem.gated else MoEActivation.RELU2_NO_MUL,
            quant_config=_quant_config(problem, args),
            **global_ids(problem, args),
        )

        def call() -> torch.Tensor:
            # For a few tokens of 4 bits this function would take a CUDA kernel, which a server's layers never do.
            with mock.patch.object(self.loader, "should_moe_wna16_use_cuda", lambda *_, **__: False):
                return layer()

        return call


def _quant_config(problem: Problem, args: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe import config

    scales: tuple[Any, ...] = args.w1_scale, args.w2_scale
    if problem.quant == "none":
        return config.FUSED_MOE_UNQUANTIZED_CONFIG
    if problem.is_weight_only:
        make = config.int4_w4a16_moe_quant_config if problem.weight_bits == 4 else config.int8_w8a16_moe_quant_config
        return make(*scales, args.w1_zeros, args.w2_zeros, block_shape=problem.block_shape)
    scales += args.activation_scale, args.activation_scale
    if problem.quant in ("fp8-tensor", "fp8-block"):
        return config.fp8_w8a8_moe_quant_config(*scales, block_shape=problem.block_shape)
    make = config.fp8_w8a8_moe_quant_config if problem.is_fp8 else config.int8_w8a8_moe_quant_config
    return make(*scales, per_act_token_quant=True, per_out_ch_quant=True)
