"""The PyTorch side of the formats, on which every reference rests, against their definitions bit by bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels import awq_pack, awq_repack, gptq_pack, qserve_pack_per_chn, qserve_pack_per_group
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.formats import awq, gptq, qserve

seeds = st.integers(0, 2**16)
widths = st.sampled_from(gptq.WIDTHS)


def stream_values(words, bits):
    stream = sum((word & 0xFFFFFFFF) << 32 * i for i, word in enumerate(words.tolist()))
    return [stream >> start & (1 << bits) - 1 for start in range(0, 32 * len(words), bits)]


@given(bits=widths, units=st.integers(1, 3), seed=seeds)
def test_gptq_columns_are_bit_streams(bits, units, seed):
    words = gptq.draw_words(Draw("cpu", seed), (units * bits, 3))
    assert gptq.unpack_rows(words, bits).T.tolist() == [stream_values(column, bits) for column in words.T]


@given(bits=widths, count=st.integers(1, 5), seed=seeds)
def test_gptq_zeros_are_bit_streams_of_any_whole_length(bits, count, seed):
    words = gptq.draw_words(Draw("cpu", seed), (2, count * (3 if bits == 3 else 1)))
    zeros = gptq.unpack_columns(words, bits)
    assert zeros.tolist() == [stream_values(row, bits) for row in words]
    assert torch.equal(gptq.pack_columns(zeros, bits), words)


@given(bits=widths, shuffled=st.booleans(), seed=seeds)
def test_packing_undoes_unpacking(bits, shuffled, seed):
    words = gptq.draw_words(Draw("cpu", seed), (2 * bits, 5))
    assert torch.equal(gptq.pack_rows(gptq.unpack_rows(words, bits, shuffled), bits, shuffled), words)
    assert torch.equal(awq.pack_awq(awq.unpack_awq(words)), words)


def test_qserve_nibbles_are_where_the_tile_formula_says():
    codes = Draw("cpu").integers((64, 96), torch.int32, 0, 16)
    kernel = qserve.pack_qserve(codes)
    n, k = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    byte = 512 * (n // 32 * 3 + k // 32) + 64 * (n % 8) + 16 * (k % 16 // 4) + 8 * (k % 32 // 16)
    byte += 4 * (n % 16 // 8) + k % 4
    assert torch.equal(kernel.flatten()[byte] >> n % 32 // 16 * 4 & 15, codes)
    assert torch.equal(qserve.unpack_qserve(kernel), codes)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda: awq_pack(torch.ones(12, 128)), r"weight must be \[N, K\] with N a multiple of 8.*\[12, 128\]"),
        (lambda: awq_pack(torch.ones(8, 100)), "group_size must divide K = 100"),
        (lambda: awq_pack(torch.ones(8, 128), 0), "group_size must divide"),
        (lambda: awq_pack(torch.ones(8, 128), dtype=torch.float32), "dtype must be"),
        (lambda: awq_pack(torch.full((8, 128), torch.nan)), "weight must be finite"),
        (lambda: awq_pack(torch.full((8, 128), 1e9)), "scales that fit torch.float16"),
        (lambda: awq_repack(torch.zeros(40, 2, dtype=torch.int32)), "multiple of 32 rows, got 40"),
        (lambda: gptq_pack(torch.ones(32, 128), 5), "bit must be 2, 3, 4 or 8, got 5"),
        (lambda: gptq_pack(torch.ones(16, 128), 3), "N a multiple of 32"),
        (lambda: gptq_pack(torch.ones(8, 64), 4, 32, torch.zeros(64, dtype=torch.int32)), "g_idx must hold each"),
        (lambda: qserve_pack_per_chn(torch.ones(32, 0)), "positive multiple of 32"),
        (lambda: qserve_pack_per_group(torch.ones(32, 96)), "positive multiple of 128"),
    ],
)
def test_packers_name_what_is_wrong(pack, message):
    with pytest.raises(ValueError, match=message):
        pack()
