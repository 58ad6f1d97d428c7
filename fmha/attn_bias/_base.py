"""The base class of biases, and the helpers that state a visibility rule."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from fmha._spec.addressing import unexpanded
from fmha._spec.mask import Band, Layout
from fmha.attn_bias._broadcast import widened
from fmha.attn_bias._positions import as_host_integer, as_integer

Device = torch.device | str | int

# What ``&`` and ``|`` do. That takes every class to say, so the package fills this in.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {}


class AttentionBias:
    """Says which keys each query sees, without storing a queries-by-keys matrix.

    A subclass that defines `materialize` runs as the dense bias which that method returns.
    """

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> torch.Tensor:
        """The additive bias of ``shape = (..., queries, keys)``: ``-inf`` where a key is hidden.

        Where the bias holds a tensor with more or larger leading axes, so does the result.
        """
        if len(shape) < 2:
            raise ValueError(f"shape is {tuple(shape)}; it must end with (queries, keys)")
        return self._additive(shape, dtype, device)

    def _additive(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
        visible = self._visible(shape[-2], shape[-1], torch.device(device))
        added = self._tensor()
        if added is not None:
            shape = widened("bias", added.shape, shape)
        if added is not None and added.dtype == torch.bool:
            visible, added = visible & added.to(device), None
        if added is None:
            added = torch.zeros((), dtype=dtype, device=device)
        bias = torch.where(visible, added.to(device, dtype), -torch.inf)
        return bias.expand(*shape[:-1], visible.shape[-1])

    def __and__(self, other: "AttentionBias | torch.Tensor") -> "AttentionBias":
        """The keys that both show. A tensor is a mask: boolean or integer."""
        return OPERATORS["&"](self, other)

    def __or__(self, other: "AttentionBias | torch.Tensor") -> "AttentionBias":
        """The keys that either shows."""
        return OPERATORS["|"](self, other)

    __rand__, __ror__ = __and__, __or__

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """The same bias with its tensors on `device`. A copy to the CPU always waits."""
        # A subclass's own `to` may take only the device.
        options = {"non_blocking": True} if non_blocking and not is_host(device) else {}
        return self._with_each_part(lambda x: x.to(device, **options))

    def pin_memory(self) -> Self:
        """The same bias in pinned memory, as ``DataLoader(pin_memory=True)`` asks of a batch."""
        return self._with_each_part(pinned)

    def _with_each_part(self, change: Callable[[Any], Any]) -> Self:
        moved: dict[int, Any] = {}  # By identity, so that fields which shared an object still do.
        result = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor | Movable | AttentionBias):
                if id(value) not in moved:
                    moved[id(value)] = change(value)
                setattr(result, name, moved[id(value)])
        return result if moved else self

    def _check_window(self) -> None:
        """Checks a window, and stores Python integers: torch.compile takes NumPy's for tensors."""
        self._band()
        for name in "_window_size", "window_left", "window_right":
            if hasattr(self, name):
                setattr(self, name, as_integer(name, getattr(self, name), 0))

    def _check_derivable(self, method: str) -> None:
        if type(self).materialize is not AttentionBias.materialize:
            raise ValueError(
                f"{type(self).__name__} has its own materialize(), whose rule the result of "
                f"{method}() could not keep; build the mask that you want directly"
            )

    # A bias of xFormers' is the product of the three parts below.

    def _band(self) -> Band | None:
        return None

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout | None:
        """Where the sequences lie, checked against the rows that the tensors have."""
        return None

    def _tensor(self) -> torch.Tensor | None:
        return None

    def _visible(self, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        """Bool ``[queries, key rows]``."""
        raise NotImplementedError(f"{type(self).__name__} must define materialize()")


Bias = torch.Tensor | AttentionBias | None  # What a call takes as ``attn_bias``.


class Movable:
    """A field of a bias that `AttentionBias.to` carries along."""

    def to(self, device: Device, non_blocking: bool = False) -> Any:
        raise NotImplementedError

    def pin_memory(self) -> Any:
        raise NotImplementedError


def is_host(device: Device) -> bool:
    """A mask there is read as soon as it is used, so its values must have arrived."""
    return torch.device(device).type == "cpu"


def pinned(part: Any) -> Any:
    if isinstance(part, torch.Tensor) and 0 in part.stride() and part.numel():
        return unexpanded(part).pin_memory().expand(part.shape)
    return part.pin_memory()


def band_matrix(band: Band | None, queries: int, keys: int, device: torch.device) -> torch.Tensor:
    """Bool ``[queries, keys]``: what one sequence sees."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if band is None:
        return visible
    diagonal = keys - queries if band.bottom_right else 0
    if band.right is not None:
        visible = visible.tril(diagonal + band.right)
    if band.left is not None:
        visible = visible.triu(diagonal - band.left)
    return visible


# Kernels add a reach to a position in 32 bits. No sequence is long enough to notice this cap,
# and callers do pass sys.maxsize for "no limit".
_LONGEST_REACH = 2**30


def causal_window(window_size: int, *, bottom_right: bool) -> Band:
    """The band of a query's own position and the ``window_size - 1`` before it."""
    return Band(_reach("window_size", window_size, 1) - 1, 0, bottom_right)


def two_sided_window(window_left: int, window_right: int) -> Band:
    return Band(
        _reach("window_left", window_left, 0), _reach("window_right", window_right, 0), True
    )


def _reach(name: str, value: int, least: int) -> int:
    return min(as_integer(name, value, least), _LONGEST_REACH)


def narrowed_reach(name: str, reach: int | None, own: int | None) -> int | None:
    """The shorter of a caller's `reach` and a mask's `own`. None is no limit."""
    if reach is None:
        return own
    reach = as_host_integer(name, reach, -(2**63))
    if reach < 0:
        raise ValueError(f"{name} is {reach}; it must be at least 0, or None for no limit")
    return own if reach >= _LONGEST_REACH else narrower(reach, own)


def narrower(reach: int, other: int | None) -> int:
    return reach if other is None else min(reach, other)


def narrowed_window(window_size: int, band: Band | None) -> int:
    """The size of a causal window that shows nothing which `band` hides."""
    left = as_integer("window_size", window_size, 1) - 1
    return narrower(left, None if band is None else band.left) + 1


CAUSAL = Band(None, 0, bottom_right=False)
CAUSAL_FROM_BOTTOM_RIGHT = Band(None, 0, bottom_right=True)
