"""The public group quantization operators."""

import math
from numbers import Real

import torch

from ..core import checks
from ..core.dtypes import FLOATS, FP8, HALF, NAMES
from ..core.operator import Binding, Operator
from ..formats.scaling import LIMITS
from .group_kernel import GroupArgs, GroupQuant
from .group_spec import GROUP_QUANT
from .rules import count_groups, count_words, likely_rows

_V2_GROUPS = (16, 32, 64, 128)


def _stacked(name: str, tensor: torch.Tensor, matrices: int, rows: int) -> torch.Tensor:
    try:
        return tensor.view(matrices, rows, tensor.shape[-1])
    except (RuntimeError, ValueError):
        raise ValueError(
            f"{name} must have leading axes that flatten without a copy, "
            f"got shape {list(tensor.shape)} with strides {tensor.stride()}"
        ) from None


def _check_output(name: str, tensor: torch.Tensor, leading: list[int], width: int) -> None:
    """An output keeps the input's leading axes, or has them flattened into one."""
    checks.tensor(name, tensor, None, (math.prod(leading), width) if tensor.dim() == 2 else (*leading, width))


def _check_limits(eps: float, fp8_min: float, fp8_max: float) -> None:
    for name, value in ("eps", eps), ("fp8_min", fp8_min), ("fp8_max", fp8_max):
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, got {eps}")
    if not 0 < fp8_max < math.inf:
        raise ValueError(f"fp8_max must be finite and above 0, got {fp8_max}")
    if not fp8_min <= 0:
        raise ValueError(f"fp8_min must be at most 0, got {fp8_min}")


def _bind_group_quant(
    call: Binding,
    input: torch.Tensor,
    output_q: torch.Tensor,
    output_s: torch.Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
    fuse_silu_and_mul: bool,
    masked_m: torch.Tensor | None,
    enable_v2: bool | None,
    expected_rows: int | None,
) -> None:
    fused, masked = bool(fuse_silu_and_mul), masked_m is not None
    shape = checks.tensor("input", input, HALF if fused else FLOATS, ("E", "T", "H") if masked else None)
    if not shape or (fused and shape[-1] % 2):
        raise ValueError(f"input must have shape [..., {'2H' if fused else 'H'}], got {list(shape)}")
    *leading, width = shape
    k = width // (1 + fused)
    groups = count_groups("input", k, group_size)
    v2 = group_size in _V2_GROUPS if enable_v2 is None else enable_v2
    if not v2 and (fused or masked):
        raise ValueError(
            f"{'fuse_silu_and_mul' if fused else 'masked_m'} needs v2, but enable_v2={enable_v2} with "
            f"group_size={group_size} selects v1; pass enable_v2=True"
        )
    _check_limits(eps, fp8_min, fp8_max)
    checks.tensor("output_q", output_q, tuple(LIMITS))
    checks.tensor("output_s", output_s, (torch.float32, torch.int32))
    packed = output_s.dtype == torch.int32
    if packed and not scale_ue8m0:
        raise ValueError("output_s must have dtype torch.float32 unless scale_ue8m0 is set, got torch.int32")
    _check_output("output_q", output_q, leading, k)
    _check_output("output_s", output_s, leading, (groups + 3) // 4 if packed else groups)
    if masked:
        checks.tensor("masked_m", masked_m, torch.int32, leading[:1])

    matrices, rows = math.prod(leading[:-1]), math.prod(leading[-1:])
    named = ("input", input), ("output_q", output_q), ("output_s", output_s)
    x, q, s = (_stacked(name, tensor, matrices, rows) for name, tensor in named)
    by_row, by_column = ("packed_row", "packed") if packed else ("row", "column")
    problem = GroupQuant(
        m=likely_rows(expected_rows if masked else None, matrices * rows),
        k=k,
        group=group_size,
        fused=fused,
        masked=masked,
        experts=matrices if masked else 1,
        dtype=NAMES[input.dtype],
        quant=NAMES[output_q.dtype],
        scales=by_row if output_s.stride(-1) == 1 else by_column,
        ue8m0=bool(scale_ue8m0),
        version=2 if v2 else 1,
    )
    call.run(GROUP_QUANT, problem, GroupArgs(x, q, s, masked_m, float(eps), float(fp8_min), float(fp8_max)))


_group_quant = Operator(
    "sgl_per_token_group_quant_8bit",
    "(Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, int group_size, float eps, float fp8_min, float fp8_max, "
    "bool scale_ue8m0, bool fuse_silu_and_mul, Tensor? masked_m, bool? enable_v2, SymInt? expected_rows) -> ()",
    _bind_group_quant,
)


def sgl_per_token_group_quant_8bit(
    input: torch.Tensor,
    output_q: torch.Tensor,
    output_s: torch.Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: torch.Tensor | None = None,
    enable_v2: bool | None = None,
    *,
    expected_rows: int | None = None,
) -> None:
    """Quantizes each run of `group_size` columns with a scale of its own, into `output_q` and `output_s`.

    With `amax = max(eps, max |x|)` over a group, v2 stores the scale `amax · (1 / fp8_max)` and the codes of
    `x · (fp8_max / amax)`; v1 stores `s = amax / fp8_max` and the codes of `x / s`. Values are clamped to the limits.
    fp8 then rounds to nearest even, and int8 truncates toward zero.

    Args:
        input: fp16, bf16 or fp32 `[..., H]`; half `[..., 2H]` if fused; `[E, T, ·]` with a mask.
        output_q: fp8 or int8 `[..., H]`. Its dtype picks the format.
        output_s: fp32 `[..., G]` with `G = H / group_size`, in any layout. With `scale_ue8m0` it may be int32
            `[..., ceil(G / 4)]`: group `j` is then byte `j % 4` of word `j // 4`, and spare bytes become 0.
        group_size: Any divisor of `H`.
        eps: The least `amax`, usually 1e-10.
        fp8_min: The least code, usually −448 or −128.
        fp8_max: The greatest code, usually 448 or 127.
        scale_ue8m0: Rounds `amax / fp8_max` (in v1, at least 1e-10) up to a power of two `2^(e − 127)`, which is
            stored as the byte `e` or as a float.
        fuse_silu_and_mul: Quantizes `silu(input[..., :H]) · input[..., H:]`, rounding both the SiLU and the product
            to the input's dtype. Needs v2.
        masked_m: int32 `[E]`. Rows from `masked_m[e]` on are left untouched in both outputs. Needs v2.
        enable_v2: None selects v2 for group sizes 16, 32, 64 and 128, and v1 otherwise.
        expected_rows: About what `masked_m` sums to. It affects only speed.
    """
    _group_quant(
        input,
        output_q,
        output_s,
        group_size,
        eps,
        fp8_min,
        fp8_max,
        scale_ue8m0,
        fuse_silu_and_mul,
        masked_m,
        enable_v2,
        expected_rows,
    )


sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_8bit
sgl_per_token_group_quant_int8 = sgl_per_token_group_quant_8bit


def _bind_ue8m0(call: Binding, x: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    m, k = checks.tensor("x", x, torch.bfloat16, ("T", "H"))
    words = count_words("x", k, group_size)
    q, s = call.empty((m, k), FP8), call.empty((m, words), torch.int32)
    problem = GroupQuant(m, k, group_size, scales="packed_row", ue8m0=True)
    call.run(GROUP_QUANT, problem, GroupArgs(x[None], q[None], s[None]))
    return q, s


_ue8m0 = Operator("per_token_quant_fp8_ue8m0", "(Tensor x, int group_size) -> (Tensor, Tensor)", _bind_ue8m0)


def per_token_quant_fp8_ue8m0(x: torch.Tensor, group_size: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantizes each run of `group_size` columns to fp8 with a power-of-two scale. The result is bit-exact.

    With `amax = max(1e-10, max |x|)` over a group, `e = ceil(log2(amax / 448)) + 127`, and the codes are those of
    `x · 2^(127 − e)`, rounded to nearest even.

    Args:
        x: bf16 `[T, H]`.
        group_size: `G = H / group_size` must be a multiple of 4.

    Returns:
        The codes, fp8 `[T, H]`, and the scales, row-major int32 `[T, G / 4]`, in which group `j` is byte `j % 4` of
        word `j // 4`.
    """
    return _ue8m0(x, group_size)
