"""The steps of a quantized layer that both engines need. Those that run in a forward pass can be traced."""

import functools
import os
from typing import Any

import torch
import torch.nn.functional as F

from tilefit import kernels
from tilefit.kernels.core.choice import current_chooser
from tilefit.kernels.core.device import INTERPRETING, Device
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.core.proof import is_locked, warn_of_lock
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.formats import awq, gptq
from tilefit.kernels.formats.fp8 import BLOCK

EPS = 1e-10
FP8_MAX = torch.finfo(FP8).max
BLOCKWISE_KERNEL, FOUR_BIT_KERNEL, UNQUANTIZED_KERNEL = "blockwise_mm", "gptq_gemm", "bf16_mm"
FP4_KERNEL, PACKED_EXPERTS_KERNEL = "fp4_w4a16_gemm", "fused_experts_4bit"
FP4_STEP = 32
"""FP4 products take their inputs in multiples of this."""
FP4_ARCH = 100
"""From here on the tensor cores multiply FP4 themselves, and the engines quantize activations to suit them."""
_SYMMETRIC_ZERO = 8
_HOPPER = Device("hopper", 90, 132)  # Proof holds for a whole architecture.


def require_nvidia() -> None:
    if torch.version.cuda is None and not INTERPRETING:
        raise NotImplementedError(f"tilefit's kernels need an NVIDIA GPU, but torch {torch.__version__} has no CUDA")


def least_arch(dtype: torch.dtype) -> int:
    return 89 if dtype == FP8 else 80


@functools.cache
def unproven_kernels() -> tuple[str, ...]:
    """Those that would lose to an engine's own on Hopper, because their Gluon variants are locked. It needs no GPU."""
    catalog = current_chooser().catalog
    return tuple(
        name
        for name in (BLOCKWISE_KERNEL, FOUR_BIT_KERNEL, UNQUANTIZED_KERNEL, FP4_KERNEL, PACKED_EXPERTS_KERNEL)
        if any(is_locked(KERNELS[name], variant, _HOPPER, catalog) for variant in KERNELS[name].variants)
    )


def awaits_proof(kernel: str, arch: int) -> bool:
    """Whether an engine should keep the layers of this kernel until it has been proven under this Triton."""
    waits = arch == _HOPPER.arch and kernel in unproven_kernels()
    if waits:
        warn_of_lock(KERNELS[kernel].facts.triton)
    return waits


def become_batch_invariant() -> None:
    os.environ["TILEFIT_DETERMINISTIC"] = "1"
    kernels.reload()


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty((x.shape[0], 1), dtype=torch.float32)
    kernels.sgl_per_token_quant_fp8(x, codes, scales)
    return codes, scales


def quantize_blocks(
    x: torch.Tensor, scales: torch.Tensor, eps: float, ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=FP8)
    kernels.sgl_per_token_group_quant_8bit(x, codes, scales, BLOCK, eps, -FP8_MAX, FP8_MAX, ue8m0)
    return codes, scales


def scaled_linear(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """`codes [..., K]` times `weight [K, N]`, each with one scale or one for each row or column."""
    rows = codes.reshape(-1, codes.shape[-1])
    out = kernels.cutlass_scaled_mm(rows, weight, scales.reshape(-1), weight_scales, dtype, bias)
    return out.view(*codes.shape[:-1], weight.shape[1])


def for_each_channel(scales: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`[E, N]`, the layout that warm-up compiles for, from a scale for each expert or for each half of its rows."""
    scales = scales.reshape(len(weights), -1)
    return scales.repeat_interleave(weights.shape[1] // scales.shape[1], 1)


def takes_4bit(k: int, n: int, group: int, dtype: torch.dtype) -> bool:
    return dtype in HALF and n % 8 == 0 and group % 32 == 0 and k % group == 0


def shuffled_4bit(qweight: torch.Tensor) -> torch.Tensor:
    """GPTQ's `[K/8, N]` as `awq_gemm` reads it. That operator serves every 4-bit format: its zeros can be 0."""
    qweight = qweight.clone(memory_format=torch.contiguous_format)
    kernels.gptq_shuffle(qweight, None, 4)
    return qweight


def zeros_4bit(scales: torch.Tensor, packed_in_order: torch.Tensor | None) -> torch.Tensor:
    """AWQ's zeros for `scales [G, N]`, from true zero points `[G, N/8]`, or from None for a symmetric weight."""
    if packed_in_order is None:
        return awq.pack_awq(scales.new_full(scales.shape, _SYMMETRIC_ZERO, dtype=torch.int32))
    return awq.pack_awq(gptq.unpack_columns(packed_in_order, 4)).contiguous()


def linear_4bit(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    out = kernels.awq_gemm(x.reshape(-1, x.shape[-1]), qweight, scales, zeros, bias)
    return out.view(*x.shape[:-1], qweight.shape[1])


def round_up_to_fp4_step(size: int) -> int:
    return size + -size % FP4_STEP


def channels_adjacent(scales: torch.Tensor) -> torch.Tensor:
    """A copy of `[..., channels, groups]` in the layout that the fast products of 4-bit rows read."""
    return scales.mT.clone(memory_format=torch.contiguous_format).mT


def prepared_nvfp4(layer: Any) -> dict[str, torch.Tensor]:
    """A linear layer's new parameters, by both engines' names. Warm-up compiles for a global scale for each channel."""
    weight, scales = layer.weight.data, layer.weight_scale.data
    prepared = {"weight_global_scale": layer.weight_global_scale.data.float().expand(len(weight)).contiguous()}
    if scales.shape[1] % 2:  # One more group, of zeros, makes a whole step.
        prepared["weight"] = F.pad(weight, (0, FP4_STEP // 4))
        scales = F.pad(scales.view(torch.uint8), (0, 1)).view(FP8)
    return prepared | {"weight_scale": channels_adjacent(scales)}


def linear_fp4(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if padding := 2 * weight.shape[1] - x.shape[-1]:
        rows = F.pad(rows, (0, padding))
    return kernels.fp4_w4a16_gemm(rows, weight, scales, global_scale, bias).view(*x.shape[:-1], weight.shape[0])
