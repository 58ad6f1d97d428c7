"""The numbers of a call: as users spell them, and as kernels, which work in float32, take them."""

from typing import Any

import torch

# GPUs flush anything smaller to zero, and ops treat a scale of zero as a case of its own.
_SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal
# These leave float32 room for a product of ordinary size, and for a factor of log2(e).
_LARGEST_SCALE = 1e35
_LARGEST_RATIO = 1e38


def is_numpy(x: object) -> bool:
    """Without importing NumPy. Dynamo shows one of its scalars as an array of rank 0."""
    if x is None or isinstance(x, (float, int, torch.Tensor)):
        return False
    return hasattr(x, "dtype") and getattr(x, "ndim", 1) == 0


def python_number(x: Any) -> Any:
    """A NumPy number as Python's, or anything else as it is.

    Dynamo knows the value of a float64 only. Other types stay, for the operator to read as it runs.
    """
    if not is_numpy(x):
        return x
    if not torch.compiler.is_compiling():
        return x.item()
    return float(x) if torch.as_tensor(x).dtype == torch.float64 else x


def kernel_scale(scale: float, dtype: torch.dtype) -> float:
    return scale if dtype == torch.float64 or abs(scale) >= _SMALLEST_NORMAL else 0.0


def kernel_softcap(softcap: float | None, scale: float, dtype: torch.dtype) -> float | None:
    """None too where ``scale / softcap`` vanishes in float32: no score comes near such a cap."""
    if softcap is None or (scale and not kernel_scale(scale / float(softcap), dtype)):
        return None
    return float(softcap)


def check_range(scale: float, softcap: float | None, dtype: torch.dtype) -> None:
    if dtype == torch.float64:
        return
    if abs(scale) > _LARGEST_SCALE:
        raise ValueError(
            f"scale is {scale:g}, which overflows the float32 in which scores are computed. Keep "
            f"its magnitude to {_LARGEST_SCALE:g}, or use float64 inputs."
        )
    if softcap is not None and abs(scale) / float(softcap) > _LARGEST_RATIO:
        raise ValueError(
            f"scale / softcap is {scale / float(softcap):g}, which overflows the float32 in which "
            f"scores are computed. Keep its magnitude to {_LARGEST_RATIO:g}, or use float64 inputs."
        )
