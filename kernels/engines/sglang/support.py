"""Whether a call in SGLang can run on our kernels. A traced forward pass takes the answers for constants."""

import torch

from tilefit.kernels.core.device import INTERPRETING, identify

from ..layers import awaits_proof, least_arch


@torch.compiler.assume_constant_result
def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our kernels take operands of `dtype` there. The references are too slow to stand in for an engine's."""
    if device.type == "cuda":
        return identify(device).arch >= least_arch(dtype)
    return device.type == "cpu" and INTERPRETING


@torch.compiler.assume_constant_result
def is_fast_on(device: torch.device, kernel: str) -> bool:
    return not awaits_proof(kernel, identify(device).arch)
