"""Triton operators for quantized LLM inference, each of which looks its tuned config up at launch."""

from tilefit.kernels.core.choice import override
from tilefit.kernels.core.operator import reload

__all__ = [
    "override",
    "reload",
]
