import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels import shuffle_rows
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FLOATS, FP8
from tilefit.kernels.core.tolerance import bits

pytestmark = pytest.mark.kernel


@given(
    dtype=st.sampled_from([*FLOATS, FP8, torch.uint8]),
    columns=st.sampled_from([56, 1, 7, 1030]),
    sources=st.lists(st.integers(-2, 4), max_size=9),
)
def test_rows_are_copied_bit_for_bit_and_negative_indices_give_zeros(dtype, columns, sources, device):
    x = Draw(device).integers((5, columns * dtype.itemsize), torch.uint8, 0, 256).view(dtype)
    longer_map = torch.tensor([*sources, 10**9], dtype=torch.int32, device=device)
    out = shuffle_rows(x, longer_map, torch.Size([len(sources), columns]))
    assert out.dtype == dtype
    assert bits(out).tolist() == [bits(x)[source].tolist() if source >= 0 else [0] * columns for source in sources]


def test_an_empty_input_can_be_padded(device):
    padding = torch.tensor([-1, -1], dtype=torch.int32, device=device)
    assert shuffle_rows(torch.empty(0, 3, device=device), padding, [2, 3]).tolist() == [[0, 0, 0]] * 2


def test_a_map_by_token_and_choice_is_read_flat(device):
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    by_token = torch.tensor([[2, 0], [-1, 1]], dtype=torch.int32, device=device)
    assert shuffle_rows(x, by_token, (4, 1)).tolist() == [[3], [1], [0], [2]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 9), r"output_tensor_shape must be \[D, 8\]"),
        ((-1, 8), r"output_tensor_shape must be \[D, 8\]"),
        ((16,), r"output_tensor_shape must be \[D, C\]"),
        ((3, 8), "dst2src_map must have at least 3 entries"),
    ],
)
def test_bad_shapes(shape, message, device):
    with pytest.raises(ValueError, match=message):
        shuffle_rows(torch.ones(2, 8, device=device), torch.zeros(2, dtype=torch.int32, device=device), shape)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.zeros(524_416, 4096, dtype=torch.uint8, device=device)
    x[-128:].random_()
    out = shuffle_rows(x, torch.arange(len(x), dtype=torch.int32, device=device), x.shape)
    assert torch.equal(out[-128:], x[-128:])
