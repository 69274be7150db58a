"""What rules all of our kernels out of a vLLM deployment."""

import torch
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.platforms import current_platform

from tilefit.kernels.core.device import INTERPRETING
from tilefit.kernels.core.proof import PROVING_COMMAND

from .. import layers

Verdict = tuple[bool, str | None]
"""vLLM's way to answer: yes, or no and why."""

_PREPARED_FORMATS = ("ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state", "tensorizer")


def verdict(accepted: bool, otherwise: str) -> Verdict:
    return accepted, None if accepted else otherwise


def supports(dtype: torch.dtype, arch: int | None = None, kernel: str = "") -> Verdict:
    config = get_current_vllm_config_or_none()
    if config is not None and config.load_config.load_format in _PREPARED_FORMATS:
        return False, "cannot read weights that were saved in another kernel's layout"
    least = layers.least_arch(dtype)
    arch = _cuda_arch(arch)
    if layers.awaits_proof(kernel, arch):
        return False, f"would be slower until `{PROVING_COMMAND}` has checked it under this Triton"
    return verdict(arch >= least or INTERPRETING, f"needs an NVIDIA GPU of sm_{least} or later")


def supports_fp4(arch: int | None = None, kernel: str = layers.FP4_KERNEL) -> Verdict:
    if _cuda_arch(arch) >= layers.FP4_ARCH:
        return False, "would not use this GPU's FP4 tensor cores"
    return supports(torch.float16, arch, kernel)


def runs_here() -> bool:
    """Whether our kernels that read no quantized weights do."""
    return _cuda_arch() >= layers.least_arch(torch.float16) or INTERPRETING


def takes_heads() -> bool:
    """Gemma 4's layers differ in their heads, and its attention backend depends on what is installed."""
    return runs_here() and not model_type().startswith("gemma4")


def compiles_every_mlp() -> bool:
    """A shared expert's is hidden inside the MoE operator."""
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return False
    return config.compilation_config.mode == CompilationMode.VLLM_COMPILE and not config.model_config.is_moe


def _cuda_arch(given: int | None = None) -> int:
    """0 on any other platform, whose capabilities are numbered differently."""
    if not current_platform.is_cuda():
        return 0
    if given:
        return given
    capability = current_platform.get_device_capability()
    return capability.to_int() if capability else 0


def model_type() -> str:
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return ""
    return getattr(config.model_config.hf_text_config, "model_type", "")
