"""Caches of a float8 dtype, which names their format: ``real = code * scale``."""

import torch

FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
SCALE_TENSORS = ("k_scale", "v_scale")


def is_float8(x: torch.Tensor) -> bool:
    return x.dtype in FLOAT8_DTYPES
