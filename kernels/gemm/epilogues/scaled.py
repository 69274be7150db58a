"""A scale for each row and for each channel, then a bias and an activation. Any of them may be missing."""

import torch
import triton
import triton.language as tl

from ..epilogue import Epilogue, by_channel, by_row


@triton.jit
def _apply(total: tl.tensor, rows: tl.tensor, channels: tl.tensor, bias: tl.tensor = None) -> tl.tensor:
    if bias is None:
        out = total.to(tl.float32) * rows * channels
    elif bias.dtype == tl.int32:
        out = (total + bias).to(tl.float32) * rows * channels
    else:
        out = total.to(tl.float32) * rows * channels + bias
    return out


def scaled(
    rows: torch.Tensor | None = None,
    channels: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str = "none",
) -> Epilogue:
    """An int32 bias is added before the scales."""
    biases = () if bias is None else (by_channel(bias),)
    return Epilogue((by_row(rows), by_channel(channels), *biases), _apply, activation)
