"""The Triton MoE layer of SGLang 0.5.23."""

import filecmp
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
import triton

from tilefit.kernels.core.spec import Config

from .. import OFFLINE
from .engine import MoeEngine
from .layer import Layer, Problem

_PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"


class Sglang(MoeEngine):
    title = "SGLang"
    variable = "SGLANG_MOE_CONFIG_DIR"
    backend_option = "--moe-runner-backend triton"
    has_down_files = True

    def folder_in(self, root: Path) -> Path:
        """A build's suffix, as in 3.8.0+git1a2b, is left out: SGLang fails on a folder that is not all numbers."""
        return root / "configs" / "_".join(["triton", *re.findall(r"\d+", triton.__version__)[:3]])

    def carried_over(self, shipped: Path, root: Path) -> dict[Path, Path]:
        """The variable hides the shipped folder. A layer with files of its own gets no copy to outrank them."""

        def layer_of(path: Path) -> str:
            return path.stem.removesuffix("_down")

        places = {root / "configs" / path.relative_to(shipped): path for path in shipped.glob("triton_*/*.json")}
        present = filter(Path.is_file, root.glob("configs/triton_*/*.json"))
        own = {layer_of(path) for path in present if path not in places or not filecmp.cmp(path, places[path])}
        return {source: target for target, source in places.items() if layer_of(source) not in own}

    def start(self) -> str:
        os.environ.update(OFFLINE, SGLANG_HOST_IP="127.0.0.1")
        import sglang
        from sglang.srt.runtime_context import SpawnRanks, publish
        from sglang.srt.server_args import ServerArgs

        # Its layers read the server's options. This path stands for no model, and starts nothing.
        publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=SpawnRanks(world_rank=0))
        self._layer = importlib.import_module(f"{_PACKAGE}.fused_moe")
        self._launcher = importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels")
        self.loader = importlib.import_module(f"{_PACKAGE}.fused_moe_triton_config")
        self.kernels = self._launcher.fused_moe_kernel, self._launcher.fused_moe_kernel_gptq_awq
        return sglang.__version__

    def choose(self, problem: Problem, args: Layer) -> tuple[Config, Config | None]:
        up, (down, _) = self.loader.try_get_optimal_moe_config(
            args.w1.shape,
            args.w2.shape,
            args.topk_ids.shape[1],
            self.loader.get_config_dtype_str(args.x.dtype, **_format_flags(problem)),
            problem.m,
            block_shape=problem.block_shape,
            per_channel_quant=_is_per_channel(problem),
            return_down_config=True,
        )
        return up, down

    def bind(self, problem: Problem, args: Layer) -> Callable[[], torch.Tensor]:
        self._launcher.clear_b_tma_desc_cache()  # It would keep the weights of finished problems alive.

        def call() -> torch.Tensor:
            # In place, as in a server. Allocating the output would need SGLang's process groups.
            return self._layer.fused_experts_impl(
                *(args.out.copy_(args.x), args.w1, args.w2, args.topk_weights, args.topk_ids),
                inplace=True,
                activation="silu" if problem.gated else "relu2",
                is_gated=problem.gated,
                **_format_flags(problem),
                per_channel_quant=_is_per_channel(problem),
                w1_scale=args.w1_scale,
                w2_scale=args.w2_scale,
                w1_zp=args.w1_zeros,
                w2_zp=args.w2_zeros,
                a1_scale=args.activation_scale,
                a2_scale=args.activation_scale,
                block_shape=problem.block_shape,
                filter_expert=problem.ep > 1,
            )

        return call


def _format_flags(problem: Problem) -> dict[str, bool]:
    return {
        "use_fp8_w8a8": problem.is_fp8,
        "use_int8_w8a8": problem.quant == "int8",
        "use_int8_w8a16": problem.quant == "w8a16",
        "use_int4_w4a16": problem.weight_bits == 4,
    }


def _is_per_channel(problem: Problem) -> bool:
    return problem.quant in ("fp8", "int8")
