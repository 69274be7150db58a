"""The names under which dtypes appear in problems."""

import torch

FP8 = torch.float8_e4m3fn
HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": FP8,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "int32": torch.int32,
    "int64": torch.int64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
