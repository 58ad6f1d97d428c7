"""Tells whether tensors still hold what they did.

Only their bytes can: a write through ``.data``, by a kernel or by a CUDA graph advances no version.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fmha._spec.addressing import unexpanded

Tensor = torch.Tensor
_MOST_JOINED_BYTES = 2**22  # Smaller tensors are compared together, which takes fewer launches.


class Contents:
    """A copy of some tensors of one device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._forms, self._versions = _forms_of(tensors), _versions_of(tensors)
        self._parts = [x.clone() for x in _parts_of(tensors)]

    def seem_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """A guess that costs nothing."""
        return self._versions == _versions_of(tensors)

    def compare(self, tensors: Sequence[Tensor]) -> Callable[[], bool]:
        """Starts on it. The result waits for the answer, but not for what is queued after this."""
        if self._forms != _forms_of(tensors):
            return lambda: False
        self._versions = _versions_of(tensors)
        pairs = zip(_parts_of(tensors), self._parts, strict=True)
        is_equal, *others = [now.eq(then).all() for now, then in pairs]
        for other in others:
            is_equal &= other
        if not is_equal.is_cuda:
            return is_equal.__bool__
        on_host = is_equal.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(is_equal.device).record_event()

        def answer() -> bool:
            arrival.synchronize()
            return bool(on_host)

        return answer


def _forms_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _versions_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [(x.data_ptr(), x.is_inference() or x._version) for x in tensors]


def _parts_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    flat = [_bytes_of(x) for x in tensors]
    small = [x for x in flat if x.numel() <= _MOST_JOINED_BYTES]
    large = [x for x in flat if x.numel() > _MOST_JOINED_BYTES]
    return [torch.cat(small), *large] if small else large


def _bytes_of(x: Tensor) -> Tensor:
    """As numbers, a NaN would never equal its copy."""
    x = x if x.is_contiguous() else unexpanded(x).contiguous()
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
