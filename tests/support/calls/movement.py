from functools import partial

import torch

from calls import Call
from tilefit.kernels.core.tolerance import Close, exact


def mla(draw, rows, kv_cache_dtype):
    cache_dtype = torch.bfloat16 if kv_cache_dtype == "auto" else torch.uint8
    return {
        "kv_c": draw.normal((rows + 2, 96), torch.bfloat16),
        "k_pe": draw.normal((rows + 2, 16), torch.bfloat16),
        "kv_cache": draw.empty((6, 4, 112), cache_dtype).fill_(3),
        "slot_mapping": draw.permutation(24, torch.int64)[:rows] - 4,
        "kv_cache_dtype": kv_cache_dtype,
        "scale": None if kv_cache_dtype == "auto" else draw.uniform((), torch.float32, 0.005, 0.02),
    }


def kv(draw, rows):
    return {
        "key": draw.normal((rows + 2, 3, 32), torch.bfloat16),
        "value": draw.normal((rows + 2, 3, 32), torch.bfloat16),
        "kv_cache": draw.empty((6, 3, 4, 64), torch.bfloat16).fill_(3),
        "slot_mapping": draw.permutation(24, torch.int64)[:rows] - 4,
    }


def rope(draw, rows):
    return {
        "query": draw.normal((rows, 4 * 48), torch.bfloat16),
        "key": draw.normal((rows, 2 * 48), torch.bfloat16),
        "q_weight": draw.uniform((48,), torch.bfloat16, 0.5, 1.5),
        "k_weight": draw.uniform((48,), torch.bfloat16, 0.5, 1.5),
        "eps": 0.25,
        "positions": draw.integers((rows + 1,), torch.int64, -1, 31),
        "cos_sin_cache": draw.uniform((30, 32), torch.float32, -1, 1),
    }


def cached_rope(draw, rows, norm):
    arguments = rope(draw, rows)
    arguments |= {name: arguments[name].unflatten(1, (-1, 48)) for name in ("query", "key")}
    if not norm:
        table = draw.uniform((rows, 48), torch.bfloat16, -1, 1)
        arguments |= {"q_weight": None, "k_weight": None, "positions": None, "cos_sin_cache": table}
    return arguments | {
        "value": draw.normal((rows, 2, 48), torch.bfloat16),
        "kv_cache": draw.empty((6, 2, 4, 96), torch.bfloat16).fill_(0.5),
        "slot_mapping": draw.permutation(24, torch.int64)[: max(rows - 1, 0)] - 4,
    }


def silu(draw, rows):
    return {"input": draw.normal((rows, 2 * 136), torch.bfloat16)}


def shuffle(draw, rows):
    return {
        "input_tensor": draw.normal((rows, 256), torch.bfloat16),
        "dst2src_map": draw.integers((2 * rows + 1,), torch.int32, -1, rows),
        "output_tensor_shape": (2 * rows, 256),
    }


CALLS = [
    *(
        Call("concat_and_cache_mla", name, partial(mla, kv_cache_dtype=name), ("kv_cache",), (exact,))
        for name in ("auto", "fp8")
    ),
    Call("concat_and_cache_kv", "bf16", kv, ("kv_cache",), (exact,)),
    Call("qk_norm_rope", "partial", rope, tolerances=(Close(3e-3, 1e-2),) * 2),
    *(
        Call("rope_and_cache_kv", label, partial(cached_rope, norm=norm), ("kv_cache",), (Close(3e-3, 1e-2),) * 3)
        for label, norm in (("normed", True), ("by-token", False))
    ),
    Call("silu_and_mul", "bf16", silu, tolerances=(Close(2e-3, 8e-3),)),
    Call("shuffle_rows", "bf16", shuffle, tolerances=(exact,)),
]
