"""Gluon's Hopper calls under one name on every supported Triton release, and the descriptors that they read."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from .plan import Descriptor

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier


def descriptor(tensor: torch.Tensor, *block: int, swizzled: bool = True) -> Descriptor:
    """A flat run of scales is never swizzled."""
    swizzle = min(block[-1] * tensor.element_size(), 128) if swizzled and len(block) > 1 else 0
    return Descriptor(tensor, block, gl.NVMMASharedLayout(swizzle, 8 * tensor.element_size(), rank=len(block)))
