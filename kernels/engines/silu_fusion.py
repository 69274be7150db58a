"""Inductor patterns for SiLU-and-multiply: into the quantizer of the layer that reads it, or a launch of ours."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import Match, PatternMatcherPass, fwd_only, register_replacement
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Node

from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.movement import silu

from .quantized_linear import blockwise_linear, per_token_linear


def _blockwise(x: Tensor, weight: Tensor, scales: Tensor, *, gated: bool) -> Tensor:
    return blockwise_linear.op(x, weight, scales, gated)


def _per_token(x: Tensor, weight: Tensor, scales: Tensor, *, gated: bool) -> Tensor:
    return per_token_linear.op(x, weight, scales, None, gated)


def _per_token_with_bias(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, *, gated: bool) -> Tensor:
    return per_token_linear.op(x, weight, scales, bias, gated)


@functools.cache
def patterns() -> PatternMatcherPass:
    """Inductor traces each candidate again with its real tensors, so the examples' sizes and dtypes do not matter."""
    found = PatternMatcherPass("tilefit_silu_fusion")
    with _tracing_examples():
        x, weight = torch.empty(4, 2 * BLOCK, dtype=torch.bfloat16), torch.empty(BLOCK, BLOCK, dtype=FP8)
        _register(found, _blockwise, [x, weight, torch.empty(1, 1)])
        _register(found, _per_token, [x, weight, torch.empty(BLOCK, 1)])
        _register(found, _per_token_with_bias, [x, weight, torch.empty(BLOCK, 1), x.new_empty(BLOCK)])
    return found


@functools.cache
def unquantized_pattern(is_ours: Callable[[Node], bool]) -> PatternMatcherPass:
    def fits(match: Match) -> bool:
        x = match.kwargs["x"].meta["val"]
        return (x.dim() == 2 or x.is_contiguous()) and x.dtype in HALF and is_ours(match.output_node())

    def ours(x: Tensor) -> Tensor:
        return silu.OPERATOR.op(x)

    found = PatternMatcherPass("tilefit_silu")
    with _tracing_examples():
        x = torch.empty(4, 2 * BLOCK, dtype=torch.bfloat16)
        register_replacement(_silu_and_mul, ours, [x], fwd_only, found, fits)  # type: ignore[arg-type]
    return found


@contextlib.contextmanager
def _tracing_examples() -> Iterator[None]:
    with torch._guards.tracing(None), unset_fake_temporarily(), FakeTensorMode():
        yield


def _silu_and_mul(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.nn.functional.silu(x[..., :half]) * x[..., half:]


def _register(found: PatternMatcherPass, linear: Callable[..., Tensor], examples: list[Tensor]) -> None:
    def apart(x: Tensor, *operands: Tensor) -> Tensor:
        return linear(_silu_and_mul(x), *operands, gated=False)

    def fused(x: Tensor, *operands: Tensor) -> Tensor:
        return linear(x, *operands, gated=True)

    # Inductor names a pattern's inputs after its function's parameters.
    tensors = list(inspect.signature(linear).parameters.values())[:-1]
    apart.__signature__ = inspect.Signature(tensors)  # type: ignore[attr-defined]
    register_replacement(apart, fused, examples, fwd_only, found)  # type: ignore[arg-type]
