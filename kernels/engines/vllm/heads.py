"""Our write to the KV cache of vLLM's FlashAttention backend, with the norm and the rotation before it if compiled.

Each layer gets it as it is built. Importing that backend any sooner would fix choices that depend on vLLM's config.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op
from vllm.v1.attention.backend import AttentionType

from tilefit import kernels
from tilefit.kernels.core.dtypes import HALF

from ..rope_fusion import HeadOps, fuse_rope
from ..signatures import after_init, around, check_init_sets, check_takes
from .support import takes_heads

_THEIRS = "FlashAttentionImpl.do_kv_cache_update"
_FUSED = "tilefit::before_attention"
_LIBRARY = torch.library.Library("tilefit", "FRAGMENT")


def _fits(key: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> bool:
    shape = key.shape
    fits = len(shape) == 3 and kv_cache.shape[1::2] == (shape[1], 2 * shape[2]) and slot_mapping.numel() <= shape[0]
    return fits and key.dtype == kv_cache.dtype in HALF


def _update(
    theirs: Callable[..., None], layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
) -> None:
    if _fits(key, kv_cache, slot_mapping):
        kernels.concat_and_cache_kv(key, value, kv_cache, slot_mapping)
    else:
        theirs(layer, key, value, kv_cache, slot_mapping)


def _before_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer_name: LayerNameType,
    positions: Tensor | None,
    table: Tensor,
    query_gains: Tensor | None,
    key_gains: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    rotation = positions, table, query_gains, key_gains, eps
    update = layer.impl.do_kv_cache_update
    if slots is not None and getattr(update, "func", None) is _update and _fits(key, cache, slots):
        return kernels.rope_and_cache_kv(query, key, value, cache, slots, *rotation)
    # The profiling run has no cache yet. With an empty one it needs no other binary than serving does.
    no_cache, no_slots = key.new_empty(0, key.shape[1], 1, 2 * key.shape[2]), key.new_empty(0, dtype=torch.int64)
    query, key = kernels.rope_and_cache_kv(query, key, value, no_cache, no_slots, *rotation)
    if slots is not None:
        update(layer, key, value, cache, slots)
    return query, key


def _fake(query: Tensor, key: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


direct_register_custom_op(_FUSED.partition("::")[2], _before_attention, fake_impl=_fake, target_lib=_LIBRARY)


def _head_ops() -> HeadOps:
    rotary, theirs = ir.ops.rotary_embedding.torch_op, torch.ops.vllm
    return HeadOps(
        norm=ir.ops.rms_norm.torch_op,
        rotaries=(rotary, rotary.overloadpacket.maybe_inplace),
        write=theirs.unified_kv_cache_update,
        attention=theirs.unified_attention_with_output,
        fused=torch.ops.tilefit.before_attention.default,
    )


def _fuse(graph: torch.fx.GraphModule, splitting_ops: list[str]) -> Any:
    if _FUSED in splitting_ops:
        fuse_rope(graph.graph, _head_ops())
        graph.recompile()
    return NotImplemented  # vLLM then cuts it into pieces.


def _ask_for_fusion() -> None:
    """Our call takes the place of vLLM's write between the compiled pieces. The list is in the compile cache's key."""
    config = get_current_vllm_config().compilation_config
    splitting_ops = config.splitting_ops or []
    is_cut_out = {"vllm::unified_kv_cache_update", "vllm::unified_attention_with_output"} <= {*splitting_ops}
    if is_cut_out and not config.use_inductor_graph_partition and _FUSED not in splitting_ops:
        config.splitting_ops = [*splitting_ops, _FUSED]


def _attach(layer: Attention) -> None:
    theirs: Any = getattr(layer.impl, "do_kv_cache_update", None)
    if getattr(theirs, "__qualname__", "") == _THEIRS and layer.impl.attn_type == AttentionType.DECODER:
        ours = functools.partial(_update, theirs)
        is_known = list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
        if is_known and layer.kv_cache_torch_dtype in HALF and takes_heads():
            layer.impl.do_kv_cache_update = ours
            _ask_for_fusion()


def check() -> None:
    for attribute in "impl", "kv_cache_torch_dtype":
        check_init_sets(Attention, attribute)
    around(backends.split_graph, _fuse)
    ops = _head_ops()
    check_takes(ops.norm, "x weight epsilon variance_size")
    for rotary in ops.rotaries:
        check_takes(rotary, "positions query key head_size cos_sin_cache is_neox")
    check_takes(ops.write.default, "key value layer_name")
    check_takes(
        ops.attention.default, "query key value output layer_name output_scale output_block_scale kv_cache_dummy_dep"
    )


def register() -> None:
    after_init(Attention, _attach)
    backends.split_graph = functools.partial(around(backends.split_graph, _fuse), backends.split_graph)
