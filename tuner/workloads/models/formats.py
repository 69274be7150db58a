"""The number formats that a module may be in, and their names for `--quant`."""

from typing import Literal, NamedTuple

from tilefit.kernels.formats.fp8 import BLOCK

from ...parsing.values import shown


class Format(NamedTuple):
    kind: Literal["none", "fp8", "fp8-block", "int8", "awq", "gptq", "qserve", "nvfp4", "mxfp4", "mxfp8"]
    group: int = 0
    """How many inputs share a weight scale; 0 for all of them."""
    bits: int = 8
    act_order: bool = False
    static: bool = False
    """Whether activations have a stored scale, which needs none of our quantization operators."""
    per_tensor: bool = False
    """Whether an 8-bit weight has one scale, rather than one for each output."""
    symmetric: bool = True
    """Whether a GPTQ checkpoint says `sym`."""
    zeros: bool = False
    """Whether integer weights have zero points of their own."""

    @property
    def has_operators(self) -> bool:
        return self != MXFP8

    @property
    def is_fp4(self) -> bool:
        return self in (NVFP4, MXFP4)


NONE = Format("none")
FP8_BLOCK = Format("fp8-block", BLOCK)
STATIC_FP8 = Format("fp8", static=True, per_tensor=True)
NVFP4, MXFP4, MXFP8 = Format("nvfp4", 16, 4), Format("mxfp4", 32, 4), Format("mxfp8", 32)
_NAMED = {
    "fp8": Format("fp8"),
    "fp8-block": FP8_BLOCK,
    "fp8-tensor": Format("fp8", per_tensor=True),
    "int8": Format("int8"),
    "awq": Format("awq", 128, 4, zeros=True),
    "gptq": Format("gptq", 128, 4),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "qserve": Format("qserve", 128, 4),
    "qserve-channel": Format("qserve", 0, 4),
    "none": NONE,
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("fp8-blockwise", "blockwise-fp8", "block-fp8", "blockwise"), "fp8-block"),
    **dict.fromkeys(("fp8-dynamic", "fp8-channel", "w8a8-fp8"), "fp8"),
    **dict.fromkeys(("w8a8", "w8a8-int8"), "int8"),
    **dict.fromkeys(("int4", "4bit", "4-bit", "w4a16"), "gptq"),
    **dict.fromkeys(("qoq", "w4a8"), "qserve"),
    "bf16": "none",
}


def named_format(quant: str) -> Format:
    name = str(quant).strip().lower().replace("_", "-")
    if (name := _OTHER_SPELLINGS.get(name, name)) not in _NAMED:
        raise ValueError(f"--quant must be one of {', '.join(_NAMED)}; got {shown(quant)}")
    return _NAMED[name]
