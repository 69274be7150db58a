"""The kernels of vLLM 0.35.0, each called as its layer calls it."""

import functools
import importlib
import os

import torch

from ... import OFFLINE
from ..spec import Engine
from . import experts, packed, products, streaming

# By default vLLM requantizes to scales that are powers of two, which is another computation than the reference's.
# On Hopper it runs the same kernels on both.
_PLAIN_SCALES = {"VLLM_USE_DEEP_GEMM_E8M0": "0"}


@functools.cache
def _start() -> str:
    os.environ.update(OFFLINE | _PLAIN_SCALES)
    import vllm

    # vLLM itself would only log that its kernels are missing.
    importlib.import_module("vllm._C_stable_libtorch")
    importlib.import_module("vllm._custom_ops")
    # This module watches `set_stream`, and moves to a stream of its own if it has never seen one.
    importlib.import_module("vllm.utils.torch_utils")
    torch.cuda.set_stream(torch.cuda.current_stream())
    return vllm.__version__


ENGINE = Engine(
    start=_start,
    peers=(*products.PEERS, *packed.PEERS, *experts.PEERS, *streaming.PEERS),
    restrictions={"gptq_gemm": packed.make_gptq_symmetric, "shuffle_rows": streaming.drop_negative_sources},
)
