import pytest
import torch
from calls.movement import mla

from tilefit.kernels import concat_and_cache_mla
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FLOATS, FP8
from tilefit.kernels.core.tolerance import bits

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(
    ("name", "dtype", "stored"),
    [
        ("fp8", torch.uint8, [0x40, 0xCC, 0x7E, 0xFE]),
        ("fp8_e4m3", FP8, [0x40, 0xCC, 0x7E, 0xFE]),
        ("fp8_e5m2", torch.uint8, [0x40, 0xC6, 0x61, 0xFB]),
        ("fp8_e5m2", torch.float8_e5m2, [0x40, 0xC6, 0x61, 0xFB]),
    ],
)
def test_worked_example_and_saturation(name, dtype, stored, device):
    values = torch.tensor([[1, -3, 300, -60000]], dtype=torch.float16, device=device)
    cache = torch.zeros(2, 2, 4, dtype=dtype, device=device)
    slots, scale = torch.tensor([3], device=device), torch.tensor(0.5, device=device)
    concat_and_cache_mla(values[:, :2], values[:, 2:], cache, slots, name, scale)
    assert bits(cache).flatten().tolist() == [0] * 12 + stored


@pytest.mark.parametrize("dtype", FLOATS)
def test_auto_copies_bits_to_the_slots_alone(dtype, device):
    values = Draw(device).integers((6, 576 * dtype.itemsize), torch.uint8, 0, 256).view(dtype)
    pool = torch.zeros(3, 4, 640, dtype=dtype, device=device)
    want = bits(pool).clone()
    slots = [7, -1, 0, 4]
    for token, slot in enumerate(slots):
        if slot >= 0:
            want[slot // 3, slot % 3, :576] = bits(values)[token]
    kv_c, k_pe = values.split([512, 64], dim=1)
    concat_and_cache_mla(kv_c, k_pe, pool[:, :3, :576], torch.tensor(slots, device=device), "auto", torch.zeros(()))
    assert torch.equal(bits(pool), want)


def test_bad_arguments(device):
    arguments = mla(Draw(device), 4, "fp8")
    with pytest.raises(ValueError, match=r"kv_cache_dtype must be .* got 'fp8_ds_mla'"):
        concat_and_cache_mla(**arguments | {"kv_cache_dtype": "fp8_ds_mla"})
    with pytest.raises(TypeError, match=r"kv_cache must have dtype torch\.bfloat16, got torch\.uint8"):
        concat_and_cache_mla(**arguments | {"kv_cache_dtype": "auto"})
    with pytest.raises(ValueError, match="k_pe must have a row for each of slot_mapping's 4 entries, got 3"):
        concat_and_cache_mla(**arguments | {"k_pe": arguments["k_pe"][:3]})


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    values = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device=device)
    values[-128:].normal_()
    cache = torch.empty_like(values).view(-1, 64, 4096)
    slots = torch.arange(len(values), device=device)
    concat_and_cache_mla(*values.split([4032, 64], dim=1), cache, slots, "auto", torch.ones(1, device=device))
    assert torch.equal(cache[-2:].flatten(0, 1), values[-128:])


def test_a_part_of_one_column_compiles(python):
    # The interpreter takes an fp8 cast of any size, so only the compiler can show this.
    script = """
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of
from tilefit.kernels.movement.mla_cache import MLA_CACHE, MlaCache

card, (variant,) = Device("h100", 90, 132), MLA_CACHE.variants
for rope in 1, 512:
    problem = MlaCache(1, 513, rope, "fp8")
    config = {"variant": variant.name, **variant.heuristic(problem, card)}
    print("e4m3x2" in binaries_of(MLA_CACHE, problem, config, card)[0].compile().asm["ptx"])
"""
    assert python("-c", script, TRITON_INTERPRET=None).split() == ["True", "True"]
