"""What MXFP4, NVFP4 and int4 bytes mean, by other projects' code."""

import pytest
import torch

from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import exact
from tilefit.kernels.formats import fp4, int4

EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
E4M3 = EVERY_BYTE[EVERY_BYTE % 128 != 127].view(FP8)  # All but NaN.


def every_code_under(scales, group):
    return EVERY_BYTE.repeat(len(scales), 1), scales[:, None].repeat(1, 512 // group)


def test_mxfp4_is_what_transformers_reads():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    codes, scales = every_code_under(EVERY_BYTE[:255], 32)
    theirs = mxfp4.convert_moe_packed_tensors(codes.view(1, 255, 16, 16), scales[None], dtype=torch.float64)
    assert exact(fp4.dequantized(codes, scales), theirs[0].T.float()) is None


def test_nvfp4_has_transformers_codes_under_pytorchs_scales():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    codes, scales = every_code_under(E4M3, 16)
    values = mxfp4.convert_moe_packed_tensors(EVERY_BYTE.view(1, 1, 16, 16), torch.full((1, 1, 16), 127))[0].T
    assert exact(fp4.dequantized(codes, scales), values.float() * E4M3.float()[:, None]) is None


def compressed_tensors_weight(format, state, **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **weights))
    return BaseCompressor.get_value_from_registry(format).decompress(state, scheme)["weight"]


@pytest.mark.parametrize("divisor", [2.0**-40, 1.0, 2.0**40])
def test_nvfp4_is_what_compressed_tensors_reads(divisor):
    codes, scales = every_code_under(E4M3, 16)
    scales = torch.cat([scales[:, :1], scales.view(torch.uint8).roll(9, 0)[:, 1:].view(FP8)], 1)
    state = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": torch.tensor([divisor])}
    theirs = compressed_tensors_weight(
        "nvfp4-pack-quantized", state, type="float", strategy="tensor_group", group_size=16
    )
    assert torch.equal(fp4.dequantized(codes, scales, torch.full((len(codes),), 1 / divisor)), theirs.float())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", int4.GROUPS)
def test_int4_is_what_compressed_tensors_reads(group, symmetric):
    sizes = torch.tensor([2.0**-133, 1e-20, 0.013, -0.7, 3.0, 1e30], dtype=torch.bfloat16)
    codes, scales = every_code_under(sizes.repeat_interleave(16), group)
    scales = scales * Draw("cpu").uniform(scales.shape, torch.bfloat16, 1, 2)
    state = {"weight_packed": codes.view(torch.int32), "weight_scale": scales, "weight_shape": torch.tensor([96, 512])}
    zeros = None
    if not symmetric:
        zeros = Draw("cpu").integers((48, 512 // group), torch.uint8, 0, 256)
        state["weight_zero_point"] = zeros.T.contiguous().view(torch.int32).T
    theirs = compressed_tensors_weight("pack-quantized", state, strategy="group", group_size=group, symmetric=symmetric)
    assert torch.equal(int4.dequantized(codes, scales, zeros), theirs)
