"""Launches that are prepared once for a signature, and then take the caller's own tensors.

On small inputs, viewing tensors as a `Problem` and looking a plan up take longer than the launch.
An op avoids both by offering `_bind` beside `run`. It is asked only where the lowered tensors start
at the addresses of the caller's, and only for a mask without tensors of its own, and without sinks,
slopes or a quantized cache. Shapes, strides, dtypes and options are the same in every later call,
the tensors' device is current, and only addresses change.

Results are contiguous, in the shapes of the `Geometry`. A bound launch that meets an address which
it cannot read returns None, and that call goes to `run`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fmha._core.mask import Layout

Tensor = torch.Tensor
# (query, key, value, layout, seed) -> (out, lse)
BoundForward = Callable[
    [Tensor, Tensor, Tensor, Layout | None, Tensor | None], tuple[Tensor, Tensor] | None
]
# (query, key, value, out, lse, grad_out, layout, seed) -> (dq, dk, dv). The LSE is contiguous.
BoundBackward = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Layout | None, Tensor | None],
    tuple[Tensor, Tensor, Tensor] | None,
]


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes uninitialised contiguous tensors. `device` must be current when it is called."""
    # What torch.compile's own graphs allocate with: it skips the dispatcher and keeps the GIL.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if direct is None:
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(direct, tuple(shape), strides, dtype)
