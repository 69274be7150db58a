"""bf16 and fp16 linear layers, which are ours only at few tokens: with many, cuBLAS is at the tensor cores' limit.

An engine traces one graph for all batch sizes, so the choice is made inside an operator.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefit.kernels.core.dtypes import HALF
from tilefit.kernels.core.layouts import Key
from tilefit.kernels.core.operator import Binding, Operator, bind_within
from tilefit.kernels.core.plan import ALIGNMENT


def most_tokens(n: int) -> int:
    """For a layer of `n` outputs. With more, cuBLAS was up to a fifth faster on an H200, except on narrow routers."""
    return 256 if n <= 512 else 64


class _FewTokensOnly(Operator):
    def _run_keyed(self, key: Key, args: tuple[Any, ...], tensors: list[Tensor], addresses: list[int]) -> Any:
        if args[0].shape[0] > most_tokens(args[1].shape[0]):
            return F.linear(*args)
        return super()._run_keyed(key, args, tensors, addresses)


def _bind(binding: Binding, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return bind_within(binding, "linear", x, weight, bias)


few_tokens_linear = _FewTokensOnly("few_tokens_linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _bind)


def takes_width(k: int) -> bool:
    """The fast variants need rows that start on 16 bytes."""
    return k > 0 and k * torch.float16.itemsize % ALIGNMENT == 0


def takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A subclass of Tensor, such as torchao's, has a product of its own."""
    is_plain = type(weight.data) is Tensor and weight.dim() == 2 and takes_width(weight.shape[1])
    return is_plain and x.dtype in HALF and weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return few_tokens_linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], weight.shape[0])
