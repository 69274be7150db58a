"""Our write to the KV cache of vLLM's FlashAttention backend.

Each layer gets it as it is built. Importing that backend any sooner would fix choices that depend on vLLM's config.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from tilefit import kernels
from tilefit.kernels.core.dtypes import HALF

from ..signatures import after_init, check_init_sets
from .support import takes_heads

_THEIRS = "FlashAttentionImpl.do_kv_cache_update"


def _update(
    theirs: Callable[..., None], layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
) -> None:
    shape = key.shape
    fits = len(shape) == 3 and kv_cache.shape[1::2] == (shape[1], 2 * shape[2]) and slot_mapping.numel() <= shape[0]
    if fits and key.dtype == kv_cache.dtype in HALF:
        kernels.concat_and_cache_kv(key, value, kv_cache, slot_mapping)
    else:
        theirs(layer, key, value, kv_cache, slot_mapping)


def _attach(layer: Attention) -> None:
    theirs: Any = getattr(layer.impl, "do_kv_cache_update", None)
    if getattr(theirs, "__qualname__", "") == _THEIRS and layer.impl.attn_type == AttentionType.DECODER:
        ours = functools.partial(_update, theirs)
        is_known = list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
        if is_known and takes_heads():
            layer.impl.do_kv_cache_update = ours


def check() -> None:
    check_init_sets(Attention, "impl")


def register() -> None:
    after_init(Attention, _attach)
