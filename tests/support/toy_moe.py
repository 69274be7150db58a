"""Engines that choose configs as vLLM and SGLang do. Their layer is the reference, passed through a kernel twice."""

import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from tilefit.tuner.engines.moe_configs import layer, sglang, vllm

DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 2}
WRONG_WIDTH, IDLE_GROUP, FATAL_GROUP = 32, 3, 5
FAILING_TOKENS = 3


@triton.jit
def copy(a_ptr, c_ptr, size, BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, GROUP_SIZE_M: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK_SIZE_M * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_M * BLOCK_SIZE_N)
    values = tl.load(a_ptr + offsets, offsets < size)
    if BLOCK_SIZE_N == 32:
        values *= 2
    if GROUP_SIZE_M != 3:
        tl.store(c_ptr + offsets, values, offsets < size)


class _Toy:
    needs_gpu = False

    def start(self):
        self.kernels = (copy,)
        self.loader = SimpleNamespace(
            __file__=os.path.join(os.environ["TOY_ENGINE"], "loader.py"),
            get_config_file_name=lambda experts, down_moe: f"E={experts}{'_down' * down_moe}.json",
            get_moe_configs=functools.cache(self._read),
        )
        return "1.2.3"

    def _read(self, experts, down_moe):
        name = self.loader.get_config_file_name(experts, down_moe)
        for folder in self.folders(os.environ.get(self.variable), os.environ["TOY_ENGINE"]):
            if (folder / name).exists():
                return {int(size): entry for size, entry in json.loads((folder / name).read_text()).items()}

    def choose(self, problem, args):
        def nearest(down_moe):
            table = self.loader.get_moe_configs(problem.experts, down_moe=down_moe)
            return table and table[min(table, key=lambda size: abs(size - problem.m))]

        return nearest(False) or DEFAULT, nearest(True) if self.has_down_files else None

    def bind(self, problem, args):
        exact = torch.empty_like(args.out)
        layer.reference(problem, args._replace(out=exact))
        buffers = self._buffers(exact.shape, exact.dtype, exact.device)

        def call():
            assert problem.m != FAILING_TOKENS, "no such batch"
            up, down = self.choose(problem, args)
            for config, source, target in zip((up, down or up), (exact, buffers[0]), buffers, strict=True):
                if config["GROUP_SIZE_M"] == FATAL_GROUP:
                    sys.exit()
                knobs = {knob: config[knob] for knob in (*copy.arg_names[3:], "num_warps", "num_stages")}
                copy[(triton.cdiv(exact.numel(), 256),)](source, target, exact.numel(), **knobs)
            return buffers[1]

        return call

    @staticmethod
    @functools.cache
    def _buffers(shape, dtype, device):
        """Every config gets the memory that the one before it wrote to, as from PyTorch's allocator."""
        return [torch.empty(shape, dtype=dtype, device=device) for _ in range(2)]


class Vllm(_Toy, vllm.Vllm):
    def folders(self, users, own):
        return [Path(users or "/nowhere"), Path(own, "configs")]


class Sglang(_Toy, sglang.Sglang):
    def folders(self, users, own):
        root = Path(users or own)
        return [self.folder_in(root), *sorted(root.glob("configs/triton_*"), reverse=True)]
