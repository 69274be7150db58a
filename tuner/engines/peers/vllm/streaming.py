"""vLLM's quantizers, its MLA cache write and its gather of rows."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from tilefit.kernels.core.spec import Args, Problem
from tilefit.kernels.core.tolerance import Close, Codes, Tolerance, exact

from ..spec import Outputs, Packed, Peer, writing

# Dividing by a scale and multiplying by its reciprocal break ties differently.
_CODES, _SCALES = Codes(0.02), Close(1e-5, 1e-5)
# Our reference rounds SiLU and the product to the input's dtype, and vLLM's fused quantizer rounds neither.
_FUSED: Mapping[str, Tolerance] = {"q": Codes(0.15), "s": Close(1e-2, 1e-2)}
_CACHE_FORMATS = {"auto": "auto", "fp8": "fp8_e4m3", "e5m2": "fp8_e5m2"}


def _rows(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import scaled_fp8_quant, scaled_int8_quant

    if problem.quant == "int8":
        return lambda: scaled_int8_quant(args.x)[:2]
    return partial(scaled_fp8_quant, args.x, use_per_token_if_dynamic=True)


def _has_groups(problem: Problem) -> bool:
    """Whether vLLM has a quantizer for these options that also lays its scales out as ours does."""
    if problem.masked or problem.group not in (64, 128) or problem.scales == "packed_row":
        return False
    if problem.quant == "int8":
        return problem.scales == "row" and not (problem.fused or problem.ue8m0)
    return not (problem.fused and problem.ue8m0)


def _groups(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import silu_and_mul_per_block_quant
    from vllm.model_executor.layers.quantization.utils import fp8_utils, int8_utils

    x, group, by_column = args.x[0], problem.group, problem.scales == "column"
    if problem.fused:
        return partial(silu_and_mul_per_block_quant, x, group, args.q.dtype, is_scale_transposed=by_column)
    if problem.quant == "int8":
        return partial(int8_utils.per_token_group_quant_int8, x, group, args.eps)
    if problem.scales == "packed":
        return partial(fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm, x, group, args.eps, use_ue8m0=True)
    layout = {"column_major_scales": by_column, "tma_aligned_scales": by_column}
    return partial(fp8_utils.per_token_group_quant_fp8, x, group, args.eps, use_ue8m0=problem.ue8m0, **layout)


def _group_tolerances(problem: Problem) -> Mapping[str, Tolerance]:
    return _FUSED if problem.fused else {"q": _CODES, "s": exact if problem.scales == "packed" else _SCALES}


def _mla_cache(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import concat_and_cache_mla

    copies = problem.cache == "auto"
    cache = args.cache if copies else args.cache.view(torch.uint8)
    scale = torch.ones(1, device=cache.device) if copies else args.scale
    cache_format = _CACHE_FORMATS[problem.cache]
    return writing(args.cache, concat_and_cache_mla, args.kv_c, args.k_pe, cache, args.slots, cache_format, scale)


def drop_negative_sources(problem: Problem, args: Args) -> None:
    """Where ours writes a row of zeros, vLLM's gather would read out of bounds."""
    args.sources.clamp_(min=0)


def _shuffle_rows(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import shuffle_rows

    return partial(shuffle_rows, args.x, args.sources)


PEERS = (
    Peer(
        name="vLLM per-token quantizer",
        kernel="token_quant",
        applies=lambda problem: not problem.fused,
        bind=_rows,
        tolerances=lambda problem: {"q": _CODES, "s": _SCALES},
    ),
    Peer(
        name="vLLM group quantizer",
        kernel="group_quant",
        applies=_has_groups,
        bind=_groups,
        tolerances=_group_tolerances,
    ),
    Peer(
        name="vLLM concat_and_cache_mla",
        kernel="mla_cache",
        bind=_mla_cache,
        tolerances=lambda problem: {"cache": exact if problem.cache == "auto" else _CODES},
    ),
    Peer(
        name="vLLM shuffle_rows",
        kernel="shuffle_rows",
        bind=_shuffle_rows,
        tolerances=lambda problem: {"out": exact},
    ),
)
