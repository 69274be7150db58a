"""The packed weight formats in plain PyTorch, which the references and the packers share. Codes are int32."""

import torch

from ..core.draw import Draw

WIDTHS = (2, 3, 4, 8)
WORD_BITS = 32
QSERVE_TILE = 32
QSERVE_GROUP = 128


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


def _awq_shifts(like: torch.Tensor) -> torch.Tensor:
    column = torch.arange(8, dtype=torch.int32, device=like.device)
    return column // 2 * 4 + column % 2 * 16


def unpack_awq(words: torch.Tensor) -> torch.Tensor:
    """`[rows, N/8]` to codes `[rows, N]`."""
    return (words[..., None] >> _awq_shifts(words) & 15).flatten(1)


def pack_awq(codes: torch.Tensor) -> torch.Tensor:
    return (codes.unflatten(1, (codes.shape[1] // 8, 8)) << _awq_shifts(codes)).sum(2, dtype=torch.int32)


def unpack_qserve(kernel: torch.Tensor) -> torch.Tensor:
    """QServe's `[N, K/2]` to codes `[N, K]`."""
    n, k = kernel.shape[0], kernel.shape[1] * 2
    # The axes are n // 32, k // 32, n % 8, k % 16 // 4, k % 32 // 16, n % 16 // 8 and k % 4.
    tiles = kernel.reshape(n // QSERVE_TILE, k // QSERVE_TILE, 8, 4, 2, 2, 4)
    return (torch.stack([tiles, tiles >> 4]) & 15).permute(1, 0, 6, 3, 2, 5, 4, 7).reshape(n, k).int()


def pack_qserve(codes: torch.Tensor) -> torch.Tensor:
    n, k = codes.shape
    low, high = codes.reshape(n // QSERVE_TILE, 2, 2, 8, k // QSERVE_TILE, 2, 4, 4).permute(1, 0, 4, 3, 6, 5, 2, 7)
    return (low | high << 4).to(torch.int8).reshape(n, k // 2)


def transpose_runs(columns: torch.Tensor, height: int) -> torch.Tensor:
    """Transposes each run of 32 columns as a matrix of `height` rows: 4 gives QServe's order, and 8 undoes it."""
    rows, n = columns.shape
    return columns.reshape(rows, n // QSERVE_TILE, height, QSERVE_TILE // height).mT.reshape(rows, n)
