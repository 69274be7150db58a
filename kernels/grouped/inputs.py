"""Inputs for tuning grouped products: uneven loads on the experts, and weights that are cheap to make."""

import math

import torch

from ..core.draw import Draw

SKEW = 3.0
"""How many times as often the busiest expert is chosen as the idlest."""

_WINDOW_SHIFT = 7


def _popularity(experts: int) -> list[float]:
    weights = [SKEW ** (rank / max(experts - 1, 1)) for rank in range(experts)]
    total = sum(weights)
    return [weight / total for weight in weights]


def touched_experts(tokens: int, experts: int, topk: int = 1) -> float:
    """How many of the experts get at least one row, on average."""
    return sum(1 - (1 - min(1.0, topk * share)) ** tokens for share in _popularity(experts))


def draw_choices(draw: Draw, tokens: int, experts: int, topk: int) -> torch.Tensor:
    """int32 `[tokens, topk]`: distinct experts for each token."""

    def choices() -> torch.Tensor:
        shares = torch.tensor(_popularity(experts), device=draw.device)[draw.permutation(experts, torch.int64)]
        waits = draw.empty((tokens, experts), torch.float32).exponential_(generator=draw.generator) / shares
        return waits.topk(topk, largest=False).indices

    return draw.computed((tokens, topk), torch.int32, choices)


def draw_counts(draw: Draw, rows: int, experts: int) -> torch.Tensor:
    """int32 `[experts]`, adding up to `rows`."""
    choices = draw_choices(draw, rows, experts, 1)
    return draw.computed((experts,), torch.int32, lambda: choices.flatten().bincount(minlength=experts))


def draw_ends(draw: Draw, rows: int, experts: int) -> torch.Tensor:
    counts = draw_counts(draw, rows, experts)
    return draw.computed((experts,), torch.int32, lambda: counts.cumsum(0))


def draw_matrices(draw: Draw, shape: tuple[int, int, int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
    """Each matrix is another window on one random run, so gigabytes take one copy and no temporary."""
    count, size = shape[0], math.prod(shape[1:])
    run = draw.normal((size + count * _WINDOW_SHIFT,), dtype, std)
    return draw.computed(shape, dtype, lambda: run.as_strided(shape, (_WINDOW_SHIFT, shape[2], 1)))
