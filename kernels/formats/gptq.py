"""GPTQ's layout in plain PyTorch: each column is a bit stream of 2, 3, 4 or 8-bit codes in int32 words."""

import torch

from ..core import checks
from ..core.draw import Draw
from .rounding import checked_weight, in_groups, quantize_groups

WIDTHS = (2, 3, 4, 8)
WORD_BITS = 32


def draw_words(draw: Draw, shape: tuple[int, int]) -> torch.Tensor:
    return draw.integers(shape, torch.int32, -(2**31), 2**31)


def _places(bits: int, shuffled: bool) -> list[list[tuple[int, int, int]]]:
    """For each of 32 values, its runs of bits: where each starts in the value, where in the stream, and its length."""
    if not shuffled or bits == 8:
        cuts = [min(bits, WORD_BITS - i * bits % WORD_BITS) for i in range(32)]
        runs = [[(0, i * bits, cut), (cut, i * bits + cut, bits - cut)] for i, cut in enumerate(cuts)]
        return [[run for run in value if run[2]] for value in runs]
    per_word = 16 // bits * 2
    starts = [WORD_BITS * (i // per_word) + bits * (i % per_word // 2) + 16 * (i % 2) for i in range(per_word * bits)]
    leftovers = [[(t, WORD_BITS * t + spare, 1) for t in range(3)] for spare in (15, 31)] if bits == 3 else []
    return [[(0, start, bits)] for start in starts] + leftovers


def unpack_rows(words: torch.Tensor, bits: int, shuffled: bool = False) -> torch.Tensor:
    """GPTQ's `[K·bits/32, N]` to codes `[K, N]`."""
    units = words.unflatten(0, (words.shape[0] // bits, bits))
    codes = words.new_zeros(units.shape[0], 32, words.shape[1])
    for i, runs in enumerate(_places(bits, shuffled)):
        for low, start, length in runs:
            codes[:, i] |= (units[:, start // WORD_BITS] >> start % WORD_BITS & (1 << length) - 1) << low
    return codes.flatten(0, 1)


def pack_rows(codes: torch.Tensor, bits: int, shuffled: bool = False) -> torch.Tensor:
    units = codes.unflatten(0, (codes.shape[0] // 32, 32))
    words = codes.new_zeros(units.shape[0], bits, codes.shape[1])
    for i, runs in enumerate(_places(bits, shuffled)):
        for low, start, length in runs:
            words[:, start // WORD_BITS] |= (units[:, i] >> low & (1 << length) - 1) << start % WORD_BITS
    return words.flatten(0, 1)


def _pad_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, -tensor.shape[0] % multiple))


def unpack_columns(words: torch.Tensor, bits: int) -> torch.Tensor:
    """GPTQ's zeros, `[G, N·bits/32]`, to codes `[G, N]`."""
    return unpack_rows(_pad_rows(words.T, bits), bits)[: words.shape[1] * WORD_BITS // bits].T


def pack_columns(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_rows(_pad_rows(codes.T, 32), bits)[: codes.shape[1] * bits // WORD_BITS].T.contiguous()


def group_size(name: str, groups: int, k: int, equal: bool = True) -> int:
    """The size of the `groups` that `name` has rows for, rounded up unless they must be `equal`."""
    if (k and not groups) or (equal and groups and k % groups):
        raise ValueError(f"{name} must have a row count that divides K = {k}, one row a group, got {groups}")
    return max(1, -(-k // max(groups, 1)))


def gptq_pack(
    weight: torch.Tensor, bit: int = 4, group_size: int = 128, g_idx: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes a float `[N, K]` weight to GPTQ's unshuffled `(qweight, qzeros, scales)`, as `gptq_gemm` takes them.

    `group_size` divides `K`, or is -1 for one group. For act-order, `g_idx [K]` gives the group of each input, and puts
    `group_size` inputs in every group.
    """
    checks.one_of("bit", bit, WIDTHS)
    weight = checked_weight(weight, 32 if bit == 3 else 32 // bit, 32)
    k = weight.shape[1]
    order = in_order = torch.arange(k, device=weight.device)
    size = in_groups(weight, group_size).shape[2]
    if g_idx is not None:
        checks.tensor("g_idx", g_idx, (torch.int32, torch.int64), (k,))
        groups, order = g_idx.to(weight.device).sort(stable=True)
        if (groups != in_order // size).any():
            raise ValueError(f"g_idx must hold each group from 0 to {k // size - 1} exactly {size} times")
    # The format stores the zero less one, so it has no zero of 0.
    codes, scales, zeros = quantize_groups(in_groups(weight[:, order], size), bit, torch.float16, least_zero=1)
    qweight = pack_rows(codes.T[order.argsort()], bit)
    return qweight, pack_columns(zeros.T - 1, bit), scales.T.contiguous()
