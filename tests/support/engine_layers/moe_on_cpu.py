"""The engines' real Triton MoE layers, with PyTorch in place of the CUDA kernels around the two products."""

import os
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

from tilefit.tuner.engines.moe_configs import sglang, vllm

GPU = "NVIDIA H100 80GB HBM3"


def stand_in(target, value):
    mock.patch(target, value).start()


def quantized(x, dtype, group=None, scale=None):
    largest = 127 if dtype == torch.int8 else 448
    groups = x.float().unflatten(1, (-1, group or x.shape[1]))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / largest if scale is None else scale
    codes = (groups / scales).clamp(-largest, largest).flatten(1)
    return (codes.round() if dtype == torch.int8 else codes).to(dtype), scales[..., 0] if scale is None else scale


def fp8_rows(x, scale=None, use_per_token_if_dynamic=False):
    assert use_per_token_if_dynamic == (scale is None)
    return quantized(x, torch.float8_e4m3fn, scale=scale)


def fp8_groups(x, group, **options):
    return quantized(x, torch.float8_e4m3fn, group)


def int8_rows(x):
    return quantized(x, torch.int8)


def sort_by_expert(ids, height, sorted_ids, expert_ids, padded, least_id):
    ids, end = ids.flatten(), 0
    sorted_ids.fill_(len(ids))
    expert_ids.fill_(-1)
    for expert in ids[ids >= least_id].unique().tolist():
        (rows,) = (ids == expert).nonzero(as_tuple=True)
        tiles = -(-len(rows) // height)
        sorted_ids[end : end + len(rows)] = rows
        expert_ids[end // height : end // height + tiles] = expert
        end += tiles * height
    padded.fill_(end)


class Vllm(vllm.Vllm):
    needs_gpu = False

    def start(self):
        def align(ids, experts, height, sorted_ids, expert_ids, padded, expert_map, scatter):
            sort_by_expert(ids if expert_map is None else expert_map[ids], height, sorted_ids, expert_ids, padded, 0)

        def activate(activation, out, x):
            gate, up = x.float().chunk(2, 1)
            return out.copy_(F.silu(gate) * up) if activation.value == "silu" else own_activation(activation, out, x)

        with mock.patch.object(vllm.peers, "ENGINE", replace(vllm.peers.ENGINE, start=lambda: "without CUDA")):
            version = super().start()
        own_activation, package = self.loader.apply_moe_activation, self.loader.__package__
        stand_in("vllm._custom_ops.moe_align_block_size", align)
        stand_in("vllm._custom_ops.moe_sum", lambda rows, out: out.copy_(rows.float().sum(1)))
        stand_in("vllm._custom_ops.scaled_fp8_quant", fp8_rows)
        stand_in(f"{package}.utils.per_token_group_quant_fp8", fp8_groups)
        stand_in(f"{package}.utils.per_token_quant_int8", int8_rows)
        stand_in(f"{package}.fused_moe.apply_moe_activation", activate)
        self._take_hoppers_paths()
        return version

    def _take_hoppers_paths(self):
        class SeemsOnGpu(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            device = torch.device("cuda", 0)

        def launch(a, weights, *others, **keywords):
            return own_launch(a, weights.as_subclass(SeemsOnGpu), *others, **keywords)

        own_launch, platform = self.loader.invoke_fused_moe_triton_kernel, self.loader.current_platform
        self.loader.invoke_fused_moe_triton_kernel = launch
        hopper = mock.Mock(wraps=platform, is_cuda=lambda: True)
        hopper.is_device_capability = hopper.is_device_capability_family = lambda capability: capability == 90
        self.loader.current_platform = hopper
        self.loader.get_device_name_as_file_name = lambda: GPU.replace(" ", "_")
        self.loader.enable_swap_ab = lambda height, width: height < 64 <= width


class Sglang(sglang.Sglang):
    needs_gpu = False

    def start(self):
        def align(ids, experts, height, sorted_ids, expert_ids, padded, *others):
            sort_by_expert(ids, height, sorted_ids, expert_ids, padded, -1)

        def add_up(rows, out, factor):
            if rows.shape[1] > 1:  # One choice is written straight to `out`, which only its GPU branches know.
                out.copy_(rows.float().sum(1) * factor)

        version = super().start()
        self._layer.moe_align_block_size.__globals__["sgl_moe_align_block_size"] = align
        self._layer.moe_sum_reduce_triton = add_up
        self._launcher.scaled_fp8_quant = fp8_rows
        self._launcher.per_token_group_quant_fp8 = fp8_groups
        self._launcher.per_token_quant_int8 = int8_rows
        self._launcher.should_enable_swap_ab = lambda height, width: height < 64 <= width
        self._launcher.is_arch_support_pdl = lambda: os.environ.get("TRITON_INTERPRET") != "1"
        self.loader.get_device_name = lambda: GPU
        return version
