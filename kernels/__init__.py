"""Triton operators for quantized LLM inference, each of which looks its tuned config up at launch."""

from tilefit.kernels import custom, grouped, movement, packed, products, quantization, traffic
from tilefit.kernels.core.choice import override
from tilefit.kernels.core.operator import reload
from tilefit.kernels.custom import *  # noqa: F403
from tilefit.kernels.grouped import *  # noqa: F403
from tilefit.kernels.movement import *  # noqa: F403
from tilefit.kernels.packed import *  # noqa: F403
from tilefit.kernels.products import *  # noqa: F403
from tilefit.kernels.quantization import *  # noqa: F403
from tilefit.kernels.traffic import *  # noqa: F403

__all__ = ["override", "reload"]
for _family in (custom, grouped, movement, packed, products, quantization, traffic):
    __all__ += _family.__all__
