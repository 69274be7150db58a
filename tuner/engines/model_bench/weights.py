"""Random weights that are the same in every engine, and keep activations in the range of a trained model's.

An engine's own dummy weights are so small that every layer adds nothing, which would hide a wrong kernel.
"""

import zlib

import torch

from tilefit.kernels.core.dtypes import FP8

_QUANTIZED_STD, _PLAIN_STD = 0.01, 0.02
_CODE_STDS = {FP8: 100.0, torch.int8: 40.0, torch.int32: 4.6}  # The last is that of uniform 4-bit codes.
_CENTRED_ZEROS = 0x78787878
_STATIC_INPUT_SCALE = 0.05
_LAYOUT_NAMES = "g_idx", "g_idx_sort_indices", "weight_shape"


def seed_weights(model: torch.nn.Module) -> None:
    """For parameters that still have the checkpoint's layout. Each one's values depend only on its name."""
    for prefix, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        code_std = next((_CODE_STDS[each.dtype] for each in parameters.values() if each.dtype in _CODE_STDS), 1.0)
        for name, parameter in parameters.items():
            if parameter.dim() and not name.endswith(_LAYOUT_NAMES):
                _fill(parameter.data, f"{prefix}.{name}", code_std)


def _fill(tensor: torch.Tensor, name: str, code_std: float) -> None:
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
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
