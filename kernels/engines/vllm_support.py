"""What rules all of our kernels out of a vLLM deployment."""

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform

from tilefit.engines import layers
from tilefit.kernels.core.device import INTERPRETING

Verdict = tuple[bool, str | None]
"""vLLM's way to answer: yes, or no and why."""

_PREPARED_FORMATS = ("ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state", "tensorizer")


def verdict(accepted: bool, otherwise: str) -> Verdict:
    return accepted, None if accepted else otherwise


def supports(dtype: torch.dtype, arch: int | None = None) -> Verdict:
    config = get_current_vllm_config_or_none()
    if config is not None and config.load_config.load_format in _PREPARED_FORMATS:
        return False, "cannot read weights that were saved in another kernel's layout"
    least = layers.least_arch(dtype)
    capable = current_platform.is_cuda() and (arch >= least if arch else current_platform.has_device_capability(least))
    return verdict(capable or INTERPRETING, f"needs an NVIDIA GPU of sm_{least} or later")


def model_type() -> str:
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return ""
    return getattr(config.model_config.hf_text_config, "model_type", "")
