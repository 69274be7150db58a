"""Random weights that are the same in every engine, and keep activations in the range of a trained model's.

An engine's own dummy weights are so small that every layer adds nothing, which would hide a wrong kernel.
"""

import zlib
from typing import Any

import torch

from tilefit.kernels.core.dtypes import FP8

_QUANTIZED_STD, _PLAIN_STD = 0.01, 0.02
_CODE_STDS = {FP8: 100.0, torch.int8: 40.0, torch.int32: 4.6}  # The last is that of uniform 4-bit codes.
_CENTRED_ZEROS = 0x78787878
_STATIC_INPUT_SCALE = 0.05
_FP4_CODES = "weight", "weight_packed", "w2_weight", "w2_weight_packed"
_FP4_STD = 2.9  # Of uniform codes.
_MXFP4_EXPONENTS = 118, 120  # Scales of 2^-9 and 2^-8.
_NVFP4_SCALE = 256.0
_NVFP4_GLOBAL_SCALE = _QUANTIZED_STD / (_FP4_STD * _NVFP4_SCALE)
# The same for all the matrices of a fused layer, as in a checkpoint. compressed-tensors stores reciprocals.
_FP4_CONSTANTS = {
    "weight_scale_2": _NVFP4_GLOBAL_SCALE,
    "weight_global_scale": 1 / _NVFP4_GLOBAL_SCALE,
    "input_global_scale": 1 / _STATIC_INPUT_SCALE,
}
_LAYOUT_NAMES = "g_idx", "g_idx_sort_indices", "weight_shape"


def seed_weights(model: torch.nn.Module) -> None:
    """For parameters that still have the checkpoint's layout. Each one's values depend only on its name."""
    for prefix, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        code_std = next((_CODE_STDS[each.dtype] for each in parameters.values() if each.dtype in _CODE_STDS), 1.0)
        is_fp4 = any(name in parameters and parameters[name].dtype == torch.uint8 for name in _FP4_CODES)
        for name, parameter in parameters.items():
            if not parameter.dim() or name.endswith(_LAYOUT_NAMES):
                continue
            generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(f"{prefix}.{name}".encode()))
            if is_fp4:
                used = _without_padding(parameter.data.zero_(), name, getattr(module, "moe_config", None))
                used.copy_(_fill_fp4(used.new_zeros(used.shape), name, generator))
            else:
                _fill(parameter.data, f"{prefix}.{name}", code_std, generator)


def _without_padding(tensor: torch.Tensor, name: str, moe: Any) -> torch.Tensor:
    """Each of vLLM's backends pads FP4 experts to sizes of its own, and all must compute the same model."""
    if moe is None or not name.startswith(("w13_", "w2_")) or tensor.dim() < (2 if name.endswith("bias") else 3):
        return tensor
    hidden = moe.hidden_dim_unpadded, moe.hidden_dim
    width = moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition
    is_up = name.startswith("w13_")
    halves = 2 if is_up and moe.is_act_and_mul and moe.activation.value != "swigluoai" else 1
    tensor = tensor.unflatten(1, (halves, -1))
    sizes = (width, hidden) if is_up else (hidden, width)
    for axis, (used, padded) in enumerate(sizes[: tensor.dim() - 2], 2):
        tensor = tensor.narrow(axis, 0, tensor.shape[axis] * used // padded)
    return tensor


def _fill_fp4(tensor: torch.Tensor, name: str, generator: torch.Generator) -> torch.Tensor:
    if tensor.dtype == torch.uint8:
        return tensor.random_(*(_MXFP4_EXPONENTS if "scale" in name else (0, 256)), generator=generator)
    if tensor.dtype == FP8:
        return (tensor.bfloat16().uniform_(0.75, 1.25, generator=generator) * _NVFP4_SCALE).to(FP8)
    for suffix, value in _FP4_CONSTANTS.items():
        if name.endswith(suffix):
            return tensor.fill_(value)
    _fill(tensor, name, _FP4_STD, generator)
    return tensor


def _fill(tensor: torch.Tensor, name: str, code_std: float, generator: torch.Generator) -> None:
    if tensor.dtype == torch.int32 and "zero" in name:
        tensor.fill_(_CENTRED_ZEROS)
    elif tensor.dtype == torch.int32:
        tensor.random_(-(2**31), 2**31, generator=generator)
    elif tensor.dtype in _CODE_STDS:
        most = torch.finfo(FP8).max if tensor.dtype == FP8 else 127
        drawn = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, code_std, generator=generator)
        tensor.copy_(drawn.clamp_(-most, most))
    elif not tensor.is_floating_point() or tensor.itemsize == 1:
        return  # Other packed formats keep the engine's dummy values, which are seeded too.
    elif name.endswith("input_scale"):
        tensor.fill_(_STATIC_INPUT_SCALE)
    elif "scale" in name:
        tensor.uniform_(0.75, 1.25, generator=generator).mul_(_QUANTIZED_STD / code_std)
    elif "norm" in name and name.endswith("weight"):
        tensor.fill_(1)
    else:
        tensor.normal_(0, 1 if "embed" in name else _PLAIN_STD, generator=generator)
