"""`npu_grouped_matmul`: Ascend's grouped product, with its lists, biases, int8 scales and activations."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core import checks
from ..core.dtypes import FLOATS
from .npu_launch import launch

Tensors = Sequence[torch.Tensor]

_ACTIVATIONS = {0: "none", 1: "relu", 2: "gelu_tanh", 4: "gelu_sigmoid", 5: "silu"}
_DTYPE_CODES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
    21: torch.bits8,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
}


class _Options(NamedTuple):
    """The arguments that every launch ends with."""

    counts: bool
    activation: str
    splits_k: bool
    dtype: torch.dtype


def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    *,
    bias: Tensors | None = None,
    scale: Tensors | None = None,
    offset: Tensors | None = None,
    per_token_scale: Tensors | None = None,
    group_list: torch.Tensor | Sequence[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    output_dtype: torch.dtype | int | None = None,
    **unsupported: Any,
) -> list[torch.Tensor]:
    """`torch_npu`'s grouped product. Every tensor argument but `group_list` is a list, and so is the result.

    | `group_type` | `x` | `weight` | Result |
    | --- | --- | --- | --- |
    | 0 | One `[M, K]` | One `[E, K, N]` | One `[M, N]` |
    | 0 | One `[M, K]`, or `E` of `[Me, K]` | `E` of `[K, N]` | `E` of `[Me, N]`, joined if `split_item` is 2 or 3 |
    | -1 | `E` of `[..., Ke]` | `E` of `[Ke, Ne]` | `E` of `[..., Ne]` |
    | 2 | One `[M, K]` | One `[K, N]` | One `[E, M, N]`, the groups sharing out K; floats only |

    None means 0 with a `group_list` and -1 without. `group_list` is an int64 `[E]` tensor or a list: the groups' ends
    for `group_list_type` 0, their counts for 1. Rows past the last group are unwritten. A tensor is read on the device,
    unless the result is `E` tensors, whose shapes the host must know. A list of weights takes a launch for each.

    `bias` and `scale` are one `[E, N]` or `E` of `[N]`, like `weight`; `per_token_scale` is one fp32 `[M]`. Floats give
    `x @ weight + bias`. int8 gives `(x @ weight + bias) · scale · per_token_scale` with an int32 bias, and adds a float
    bias after the scales. `act_type` comes last: 1 ReLU, 2 tanh GELU, 4 `v · sigmoid(1.702 v)`, 5 SiLU. The result is
    rounded once to `output_dtype`, a float dtype or its integer code, by default that of `x`.

    `offset`, `group_list_type` 2, int64 scales, integer results, 4-bit and fp8 operands and `torch_npu`'s further
    keywords raise NotImplementedError.
    """
    x, weight = _listed("x", x), _listed("weight", weight)
    bias, scale, per_token_scale = (
        None if value is None or (isinstance(value, list | tuple) and not value) else _listed(name, value)
        for name, value in (("bias", bias), ("scale", scale), ("per_token_scale", per_token_scale))
    )
    _refuse_unsupported(x[0], weight[0], scale, group_list_type, {"offset": offset, **unsupported})
    checks.tensor("x", x[0], (*FLOATS, torch.int8))
    dtype = _output_dtype(x[0].dtype if output_dtype is None else output_dtype)
    if group_type is None:
        group_type = -1 if group_list is None else 0
    checks.one_of("group_type", group_type, (-1, 0, 2))
    checks.one_of("split_item", split_item, (2, 3) if group_type == 2 else (0, 1, 2, 3))
    checks.one_of("group_list_type", group_list_type or 0, (0, 1))
    checks.one_of("act_type", act_type or 0, (*_ACTIVATIONS,))
    options = _Options(group_list_type == 1, _ACTIVATIONS[act_type or 0], group_type == 2, dtype)
    biases, scales = _one_each("bias", bias, len(weight)), _one_each("scale", scale, len(weight))

    if group_type == 2 or (group_type == 0 and len(weight) == 1 and weight[0].dim() == 3):
        (tokens,), (weights,) = _one_each("x", x, 1), _one_each("weight", weight, 1)
        m, k = checks.tensor("x", tokens, None, ("M", "K"))
        count, length = ("E", k) if options.splits_k else (weights.shape[0], m)
        sizes = _on_device(group_list, count, length, options.counts, tokens.device)
        (token_scales,) = _one_each("per_token_scale", per_token_scale, 1)
        return [launch(tokens, weights, sizes, *biases, *scales, token_scales, *options)]

    for name, vectors in (("bias", bias), ("scale", scale)):
        for vector in vectors or ():
            checks.tensor(name, vector, None, ("N",))
    for each in weight:
        checks.tensor("weight", each, None, ("K", "N") if group_type == -1 else weight[0].shape[-2:])
    groups = [
        [each if each is None else each[None] for each in group] for group in zip(weight, biases, scales, strict=True)
    ]
    if group_type == -1:
        if group_list is not None:
            raise ValueError("group_list must be None with group_type -1, got one")
        parts = [each.reshape(each.shape[:-1].numel(), *each.shape[-1:]) for each in _one_each("x", x, len(weight))]
        results = _separately(_launches(parts, groups, per_token_scale, options))
        return [result.view(*each.shape[:-1], result.shape[1]) for result, each in zip(results, x, strict=True)]
    return _split_rows(x, groups, per_token_scale, group_list, split_item >= 2, options)


def _split_rows(
    x: Tensors, groups: list[Any], per_token_scale: Tensors | None, group_list: Any, joined: bool, options: _Options
) -> list[torch.Tensor]:
    """`group_type` 0 with a list of weights."""
    heights = [checks.tensor("x", each, None, ("M", "K"))[0] for each in x]
    out = x[0].new_empty((sum(heights), groups[0][0].shape[-1]), dtype=options.dtype) if joined else None
    if len(x) == 1 and (group_list is not None or len(groups) > 1):
        (token_scales,) = _one_each("per_token_scale", per_token_scale, 1)
        if out is not None and isinstance(group_list, torch.Tensor):
            checks.tensor("group_list", group_list, None, (len(groups),))
            for end, (weight, bias, scale) in enumerate(groups, 1):
                launch(x[0], weight, group_list[:end], bias, scale, token_scales, *options, out=out)
            return [out]
        ends = _host_ends(group_list, len(groups), heights[0], options.counts)
        if token_scales is not None:
            checks.tensor("per_token_scale", token_scales, None, heights)
            per_token_scale = [token_scales[: ends[-1]]]
        x = [x[0][start:end] for start, end in itertools.pairwise([0, *ends])]
    launches = _launches(_one_each("x", x, len(groups)), groups, per_token_scale, options)
    if out is None:
        return _separately(launches)
    for arguments, rows in zip(launches, _cut(out, x), strict=True):
        launch(*arguments, out=rows)
    return [out]


def _launches(
    x: Tensors, groups: list[Any], per_token_scale: Tensors | None, options: _Options
) -> list[tuple[Any, ...]]:
    if per_token_scale is not None and len(per_token_scale) == 1:
        checks.tensor("per_token_scale", per_token_scale[0], None, (sum(each.shape[0] for each in x),))
        per_token_scale = _cut(per_token_scale[0], x)
    token_scales = _one_each("per_token_scale", per_token_scale, len(x))
    return [
        (rows, weight, None, bias, scale, token_scale, *options)
        for rows, (weight, bias, scale), token_scale in zip(x, groups, token_scales, strict=True)
    ]


def _separately(launches: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    return [launch(*arguments) for arguments in launches]


def _cut(whole: torch.Tensor, parts: Tensors) -> list[torch.Tensor]:
    """Consecutive runs of rows, as many in each as `parts` have."""
    pieces, start = [], 0
    for part in parts:
        pieces.append(whole.narrow(0, start, part.shape[0]))
        start += part.shape[0]
    return pieces


def _listed(name: str, value: Any) -> Tensors:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must hold at least one tensor, got an empty list")
    for each in value:
        checks.tensor(name, each, None)
    return value


def _one_each(name: str, tensors: Tensors | None, count: int) -> Sequence[Any]:
    if tensors is not None and len(tensors) != count:
        raise ValueError(f"{name} must be a list of length {count}, got one of length {len(tensors)}")
    return [None] * count if tensors is None else tensors


def _output_dtype(given: torch.dtype | int) -> torch.dtype:
    if not isinstance(given, torch.dtype):
        checks.one_of("output_dtype", given, (*_DTYPE_CODES,))
        given = _DTYPE_CODES[given]
    if given not in FLOATS:
        raise NotImplementedError(f"output_dtype, by default that of x, must be fp16, bf16 or fp32, got {given}")
    return given


def _refuse_unsupported(
    x: torch.Tensor, weight: torch.Tensor, scale: Tensors | None, group_list_type: int | None, keywords: dict[str, Any]
) -> None:
    for name, value in keywords.items():
        if value is not None and not (isinstance(value, list | tuple) and not value):
            raise NotImplementedError(f"{name} is not supported and must be None, got a {type(value).__name__}")
    if group_list_type == 2:
        raise NotImplementedError("group_list_type must be 0 or 1, got 2: index and count pairs are not supported")
    if scale is not None and scale[0].dtype in (torch.int64, torch.uint64):
        raise NotImplementedError(f"scale must be fp32 or bf16, got {scale[0].dtype}: encoded scales are not supported")
    for name, operand in (("x", x), ("weight", weight)):
        # Eight 4-bit values travel in an int32.
        if operand.dtype == torch.int32 or (operand.dtype.itemsize == 1 and operand.dtype != torch.int8):
            raise NotImplementedError(f"{name} must be fp16, bf16, fp32 or int8, got {operand.dtype}")


def _host_ends(group_list: Any, groups: int | str, length: int, counts: bool) -> list[int]:
    if isinstance(group_list, torch.Tensor):
        checks.tensor("group_list", group_list, (torch.int64, torch.int32), (groups,))
        group_list = group_list.tolist()
    if not isinstance(group_list, list | tuple) or not all(isinstance(each, int) for each in group_list):
        raise TypeError(f"group_list must be an int64 tensor or a list of ints, got {group_list!r}")
    if groups != "E" and len(group_list) != groups:
        raise ValueError(f"group_list must have {groups} entries, one for each weight, got {len(group_list)}")
    ends = list(itertools.accumulate(group_list) if counts else group_list)
    if any(start > end for start, end in itertools.pairwise([0, *ends, length])):
        raise ValueError(f"group_list must give ends that never fall, from 0 up to {length}, got {ends}")
    return ends


def _on_device(group_list: Any, groups: int | str, length: int, counts: bool, device: torch.device) -> torch.Tensor:
    if isinstance(group_list, torch.Tensor):
        checks.tensor("group_list", group_list, None, (groups,))
        return group_list
    _host_ends(group_list, groups, length, counts)
    return torch.tensor(group_list, dtype=torch.int64, device=device)
