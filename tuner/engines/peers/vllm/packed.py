"""vLLM's kernels for GPTQ and AWQ weights: Machete, Marlin and Humming, and the AWQ dequantizer."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from tilefit.kernels.core.spec import Args, Problem
from tilefit.kernels.formats.awq import unpack_awq
from tilefit.kernels.formats.gptq import pack_columns, pack_rows, unpack_rows

from ..spec import Outputs, Packed, Peer

_SYMMETRIC_ZEROS = {4: 0x77777777, 8: 0x7F7F7F7F}  # GPTQ stores each zero less one.


def _applies(problem: Problem) -> bool:
    return problem.bits in _SYMMETRIC_ZEROS and not problem.act_order and problem.k % problem.group == 0


def make_gptq_symmetric(problem: Problem, args: Args) -> None:
    """These kernels take only symmetric GPTQ checkpoints. Ours reads the zeros all the same."""
    if _applies(problem) and not problem.awq:
        args.zeros.fill_(_SYMMETRIC_ZEROS[problem.bits])


def _codes(problem: Problem, args: Args) -> torch.Tensor:
    return unpack_rows(args.weight, problem.bits, problem.shuffled)


def _layer_config(kernel: Any, problem: Problem, args: Args) -> Any:
    """vLLM's description of the layer, if `kernel` takes it."""
    from vllm.model_executor.kernels.linear.mixed_precision import MPLinearLayerConfig
    from vllm.scalar_type import scalar_types

    symmetric = scalar_types.uint4b8 if problem.bits == 4 else scalar_types.uint8b128
    config = MPLinearLayerConfig(
        full_weight_shape=(problem.k, problem.n),
        partition_weight_shape=(problem.k, problem.n),
        weight_type=scalar_types.uint4 if problem.awq else symmetric,
        act_type=args.a.dtype,
        group_size=-1 if problem.group == problem.k else problem.group,
        zero_points=problem.awq,
    )
    accepted, reason = kernel.can_implement(config)
    if not accepted:
        raise NotImplementedError(reason)
    return config


def _repack_machete(problem: Problem, args: Args) -> Packed:
    from vllm._custom_ops import machete_prepack_B
    from vllm.model_executor.kernels.linear.mixed_precision.machete import MacheteLinearKernel

    config = _layer_config(MacheteLinearKernel, problem, args)
    column_major = pack_rows(_codes(problem, args), problem.bits).T.contiguous().T
    return {
        "b_q": machete_prepack_B(column_major, config.act_type, config.weight_type, config.act_type),
        "b_type": config.weight_type,
        "b_group_scales": args.scales,
        # Machete adds these after it has scaled the codes.
        "b_group_zeros": -args.scales * unpack_awq(args.zeros) if problem.awq else None,
        "b_group_size": config.group_size,
    }


def _machete(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import machete_mm

    return partial(machete_mm, args.a, **packed)


def _repack_marlin(problem: Problem, args: Args) -> Packed:
    """In PyTorch, since vLLM's repacking kernel needs a newer driver than Marlin's product does."""
    from vllm.model_executor.kernels.linear.mixed_precision.marlin import MarlinLinearKernel
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_permute_weights

    config = _layer_config(MarlinLinearKernel, problem, args)
    n, k = marlin.marlin_padded_nk(problem.n, problem.k, config.group_size)
    groups, bits, device = 1 if config.group_size == -1 else k // problem.group, problem.bits, args.a.device

    def padded(matrix: torch.Tensor, rows: int) -> torch.Tensor:
        return F.pad(matrix, (0, n - problem.n, 0, rows - len(matrix)))

    tiles = marlin_permute_weights(padded(_codes(problem, args), k), k, n, get_weight_perm(bits).to(device))
    zeros = args.zeros.new_empty(0)
    if problem.awq:
        zeros = marlin.marlin_zero_points(padded(unpack_awq(args.zeros), groups), groups, n, bits)
    return {
        "weight": pack_columns(tiles, bits),
        "weight_scale": marlin.marlin_permute_scales(padded(args.scales, groups), k, n, config.group_size),
        "weight_zp": zeros,
        # A running engine keeps one. Given None outside an engine, each call would make and clear its own.
        "workspace": marlin.marlin_make_workspace_new(device, marlin.MARLIN_MAX_BLOCKS_PER_SM),
        "wtype": config.weight_type,
    }


def _marlin(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import apply_gptq_marlin_linear

    sizes = {"input_size_per_partition": problem.k, "output_size_per_partition": problem.n}
    return partial(apply_gptq_marlin_linear, args.a, **packed, **sizes)


def _repack_humming(problem: Problem, args: Args) -> Packed:
    from vllm.model_executor.kernels.linear.mixed_precision.humming import HummingLinearKernel
    from vllm.model_executor.utils import kernel_parameters

    config = _layer_config(HummingLinearKernel, problem, args)
    tensors = {"weight": pack_rows(_codes(problem, args), problem.bits), "weight_scale": args.scales}
    if problem.awq:
        tensors["zero_point"] = pack_columns(unpack_awq(args.zeros), problem.bits)
    layer: Any = torch.nn.Module()
    layer.input_size_per_partition, layer.output_partition_sizes = problem.k, [problem.n]
    layer.params_dtype, layer.has_bias = config.act_type, False
    for name, tensor in tensors.items():
        # Parameters that name no axes are read as outputs by inputs. They are copies, since vLLM repacks in place.
        outputs_first = tensor.T.clone(memory_format=torch.contiguous_format)
        layer.register_parameter(name, torch.nn.Parameter(outputs_first, requires_grad=False))
    kernel = HummingLinearKernel(config, *tensors)
    kernel.process_weights_after_loading(layer)
    return {"kernel": kernel, "weight_schema": layer.weight_schema, **kernel_parameters(layer)}


def _humming(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    return partial(packed["kernel"].apply_weights, SimpleNamespace(**packed), args.a)


def _awq_dequantize(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import awq_dequantize

    return partial(awq_dequantize, args.qweight, args.scales, args.qzeros, 0, 0, 0)


PEERS = (
    Peer(name="vLLM Machete", kernel="gptq_gemm", applies=_applies, repack=_repack_machete, bind=_machete),
    Peer(name="vLLM Marlin", kernel="gptq_gemm", applies=_applies, repack=_repack_marlin, bind=_marlin),
    Peer(name="vLLM Humming", kernel="gptq_gemm", applies=_applies, repack=_repack_humming, bind=_humming),
    Peer(
        name="vLLM awq_dequantize",
        kernel="awq_dequantize",
        applies=lambda problem: problem.dtype == "fp16" and problem.n % 64 == 0 and problem.k % 8 == 0,
        bind=_awq_dequantize,
    ),
)
