"""Keeps what the host knows of some sequences in step with the tensors that define them."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from typing_extensions import Self

from fmha._spec.memory import is_intercepted
from fmha.attn_bias import _positions
from fmha.attn_bias._base import Movable
from fmha.attn_bias._positions import INT32_MAX, SIZE_OFFSET, Device, larger, smaller, vary_sizes

Tensor = torch.Tensor
_FEWEST_PADDED_STARTS = 16
# What a compiled function needs of a `Mirror`. torch 2.11 cannot trace a walk over `vars`.
_STATE = (
    *("_seqstart", "_seqstart_py", "_seqlen", "_seqlen_py", "_max_seqlen", "_min_seqlen"),
    *("padding", "_extent_sizes", "_is_lent", "_padded", "_is_stated", "_bound"),
)


class Reading(NamedTuple):
    """The values of the tensors at one moment, and their extremes."""

    values: list[list[int]]  # In the order of `Mirror._TENSORS`.
    lowest: int  # Of all starts and lengths.
    longest: int
    furthest: int  # End of a sequence.


class Mirror(Movable):
    """Tensors, which are the truth, and the lists and bounds that are derived from them.

    Tensors on a CPU are read whenever their values matter. Reading a GPU's would stall it, so there
    the host's numbers stand until a tensor is replaced or its version moves. From then on they are
    never trusted again, as a CUDA graph may repeat the update unseen: attention takes bounds that
    always hold, and the lists are read back when asked for.

    A `_stated` descriptor starts out that way, with a bound from the caller that no update undoes.
    """

    _TENSORS: ClassVar[tuple[str, ...]] = ("seqstart",)

    _seqstart: Tensor
    _seqlen: Tensor  # Only where `_TENSORS` has it.
    # With these defaults, the tensors alone make a descriptor: one of which the host knows nothing.
    _seqstart_py: list[int] = [0]  # noqa: RUF012 (the lists are replaced, never changed)
    _seqlen_py: list[int] = []  # noqa: RUF012
    _max_seqlen = _min_seqlen = 0
    _stamps: Sequence[int | None] = ()
    _knows_starts = _knows_lengths = False
    _is_lent = False  # Someone has asked for a tensor, and could write to it leaving no trace.
    _reading: Reading | None = None
    _padded: Tensor | None = None  # See `_pad`.
    _memo: Any = None  # See `VarlenBias._remembered_layout`.
    _extent_sizes: Any = None  # See `_watch`.
    _is_stated = False
    _bound = INT32_MAX  # The stated one.

    @classmethod
    def _stated(
        cls, seqstart: Tensor, seqlen: Tensor | None = None, bound: int | None = None
    ) -> Self:
        """Of the caller's own tensors, which are neither read nor marked."""
        mirror = object.__new__(cls)
        mirror._seqstart, mirror._is_stated, mirror._extent_sizes = seqstart, True, None
        if seqlen is not None:
            mirror._seqlen = seqlen
        if bound is not None:
            mirror._state_bound(bound)
        return mirror

    def _state_bound(self, bound: int) -> None:
        """0 counts as 1, so that no kernel's grid is empty."""
        self._bound, self._extent_sizes = larger(bound, 1), None
        if not torch.compiler.is_compiling() and not is_intercepted():
            self._bound = min(self._bound, INT32_MAX)
            self._publish_extent()

    def __post_init__(self) -> None:
        self._knows_starts = self._knows_lengths = True
        self._watch()

    def _spans(self, values: list[list[int]]) -> tuple[list[int], list[int]]:
        """The starts and the ends of the sequences that the tensors' `values` describe."""
        raise NotImplementedError

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, f"_{name}") for name in self._TENSORS]

    def _state(self) -> tuple[object, ...]:
        """Changes whenever anything does that `_extent` or `_count` would look at."""
        starts = self._seqstart
        lengths = self._seqlen if len(self._TENSORS) > 1 else starts
        # Once the host has lost track of a tensor, updates to it change nothing here.
        return (
            *(id(starts), starts.shape, self._knows_starts),
            *(id(lengths), lengths.shape, self._knows_lengths),
            self._knows_starts and not starts.is_inference() and starts._version,
            self._knows_lengths and not lengths.is_inference() and lengths._version,
            *(self._max_seqlen, self._seqstart_py[-1], getattr(self, "padding", None)),
            self._bound,
        )

    def _watch(self) -> None:
        """Notes the tensors' state, and mirrors `_extent` in the sizes of an empty tensor.

        torch.compile bakes the Python integers and list lengths that it reads into its graph,
        but lets sizes vary.
        """
        tensors = [vary_sizes(x) for x in self._tensors()]
        if torch.compiler.is_compiling():
            self._stamps = [None] * len(tensors)
        else:
            self._stamps = [_positions.stamp(x) for x in tensors]
        self._publish_extent()

    def _pad(self) -> None:
        """Makes the starts the end of a longer tensor, which begins with empty sequences.

        A CUDA graph of torch.compile's is recorded anew for each size of an input. The longer
        tensor has one of few sizes. Only starts that nobody else holds may be moved like this.
        """
        starts = self._seqstart
        if starts.is_cpu or self._is_lent or not self._knows_starts or is_intercepted():
            return
        size = max(1 << (len(starts) + SIZE_OFFSET - 1).bit_length(), _FEWEST_PADDED_STARTS)
        with _positions.with_version_counters():
            self._padded = vary_sizes(torch.nn.functional.pad(starts, (size - len(starts), 0)))
            self._seqstart = self._padded[size - len(starts) :].detach()
        self._watch()

    def _publish_extent(self) -> None:
        total, longest = max(self._seqstart_py[-1], 0), self._max_seqlen
        if self._is_stated:
            total, longest = 0, self._bound
            if longest == INT32_MAX:  # None was stated.
                self._extent_sizes = None
                return
        sizes = (total + SIZE_OFFSET, longest + SIZE_OFFSET, 0)
        self._extent_sizes = vary_sizes(torch.empty(sizes, device=self._seqstart.device))

    def _notice_updates(self) -> None:
        """Looks at the tensors' versions, and not at their values."""
        if torch.compiler.is_compiling():
            return
        if self._knows_starts and not _is_unchanged(self._seqstart, self._stamps[0]):
            self._knows_starts = self._knows_lengths = False
        if self._knows_lengths and len(self._stamps) > 1:
            self._knows_lengths = _is_unchanged(self._seqlen, self._stamps[1])

    def _read(self) -> Reading | None:
        """Brings the lists and bounds up to date, waiting for a GPU. None if that cannot be."""
        values = []
        for tensor in self._tensors():
            if (found := _positions.read(tensor)) is None:
                return None
            values.append(found)
        if self._reading is not None and values == self._reading.values:
            self._max_seqlen = max(self._max_seqlen, self._reading.longest)
            return self._reading
        self._count()
        for name, found in zip(self._TENSORS, values, strict=True):
            if found != getattr(self, f"_{name}_py"):
                setattr(self, f"_{name}_py", list(found))
                self._knows_lengths = False
                self._knows_starts &= name != "seqstart"
        starts, ends = self._spans(values)
        lengths = list(map(operator.sub, ends, starts)) or [0]
        shortest, longest = min(lengths), max(lengths)
        self._reading = Reading(values, min(shortest, *starts, 0), longest, max(ends, default=0))
        # They only widen: a captured graph may rely on the maximum that the mask was built with.
        self._min_seqlen = min(vars(self).get("_min_seqlen", shortest), shortest)
        self._max_seqlen = max(self._max_seqlen, longest)
        if not is_intercepted():  # The tensor that it makes could be a placeholder.
            self._publish_extent()
        return self._reading

    def _refresh(self, *, if_lent: bool = False) -> Reading | None:
        """`_read`, unless that would wait for tensors that are not known to have changed."""
        self._notice_updates()
        is_due = self._seqstart.is_cpu or not self._knows_lengths or (if_lent and self._is_lent)
        return self._read() if is_due else None

    def _current_maximum(self) -> int:
        if self._bound < INT32_MAX:
            return self._bound
        self._refresh()
        return self._max_seqlen

    def _values(self) -> list[list[int]]:
        """The tensors' values, however they were changed."""
        reading = self._refresh(if_lent=True)
        return reading.values if reading else [getattr(self, f"_{x}_py") for x in self._TENSORS]

    def _extent(self, rows: int) -> tuple[int | None, int]:
        """The last start, if known, and a bound on the lengths in `rows`. It reads no tensor."""
        if self._is_stated:
            sizes = self._extent_sizes if torch.compiler.is_dynamo_compiling() else None
            bound = self._bound if sizes is None else sizes.shape[1] - SIZE_OFFSET
            return None, smaller(bound, rows)
        if not self._knows_starts:
            return None, rows
        if torch.compiler.is_compiling():  # Which cannot look at versions.
            total, longest = (size - SIZE_OFFSET for size in self._extent_sizes.shape[:2])
            is_bound = self._knows_lengths and not self._is_lent
        else:
            self._notice_updates()
            total, longest, is_bound = self._seqstart_py[-1], self._max_seqlen, self._knows_lengths
        return total if self._knows_starts else None, longest if is_bound else rows

    def _count(self) -> int:
        """The number of sequences, on which the tensors must agree."""
        starts = self._seqstart
        if starts.dtype != torch.int32:
            _positions.check_integers("seqstart", starts)
        shape = starts.shape
        if len(shape) != 1 or shape[0] == 0:
            raise ValueError(f"seqstart is {list(shape)}; it must be [sequences + 1]")
        if len(self._TENSORS) > 1:
            lengths = self._seqlen
            if lengths.dtype != torch.int32:
                _positions.check_integers("seqlen", lengths)
            if lengths.shape != (shape[0] - 1,):
                raise ValueError(
                    f"seqlen is {list(lengths.shape)}, but seqstart has {shape[0] - 1} sequences; "
                    "give each one length"
                )
        return shape[0] - 1

    def _overwrite(self, name: str, values: list[int]) -> None:
        self._notice_updates()
        source = _positions.int32_tensor(values, torch.device("cpu"))
        getattr(self, f"_{name}").copy_(source, non_blocking=True)
        setattr(self, f"_{name}_py", values)
        self._reading = None
        self._watch()

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """A descriptor on `device`: this one if it is already there."""
        return self._with_each(lambda x: x.to(device, non_blocking=non_blocking and x.is_cpu))

    def pin_memory(self) -> Self:
        return self._with_each(Tensor.pin_memory)

    def _with_each(self, move: Callable[[Tensor], Tensor]) -> Self:
        with _positions.with_version_counters():
            tensors = [move(x) for x in self._tensors()]
        if all(new is old for new, old in zip(tensors, self._tensors(), strict=True)):
            return self
        is_read = not self._is_stated and self._refresh(if_lent=True) is not None
        moved = self._sharing_tensors()
        moved._padded = None
        for name, tensor in zip(self._TENSORS, tensors, strict=True):
            setattr(moved, f"_{name}", tensor)
            setattr(moved, f"_{name}_py", list(getattr(self, f"_{name}_py")))
        if is_read and all(
            new is not old for new, old in zip(tensors, self._tensors(), strict=True)
        ):
            moved._knows_starts = moved._knows_lengths = True
            moved._is_lent = False
        moved._watch()
        return moved

    def _sharing_tensors(self) -> Self:
        """A shallow copy that reads nothing, and that torch.compile can trace."""
        duplicate = object.__new__(type(self))
        for name in _STATE if torch.compiler.is_compiling() else vars(self):
            if hasattr(self, name):
                setattr(duplicate, name, getattr(self, name))
        return duplicate

    __copy__ = _sharing_tensors

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_stated:
            self._refresh(if_lent=True)
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        stored = {x.name: getattr(self, f"_{x.name}", vars(self).get(x.name)) for x in fields}
        if self._is_stated:
            return stored | {"_is_stated": True, "_bound": self._bound}
        return stored | {"_knows_starts": True, "_knows_lengths": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A state that does not vouch for its lists is loaded as one whose tensors have changed."""
        for name, value in state.items():
            is_mirrored = isinstance(getattr(type(self), name, None), Field)
            setattr(self, f"_{name}" if is_mirrored else name, value)
        self._watch()


def _is_unchanged(tensor: Tensor, stamp: int | None) -> bool:
    return stamp is not None and stamp == tensor._version


class Field:
    """A public field of a `Mirror`, stored under the same name with an underscore.

    These are no properties, whose setters torch.compile skips in torch 2.11.
    """

    def __init__(self, name: str) -> None:
        self.name, self.stored = name, f"_{name}"


class TensorField(Field):
    def __get__(self, mirror: Mirror | None, owner: type | None = None) -> Any:
        if mirror is None:
            return self
        mirror._is_lent = True
        return getattr(mirror, self.stored)

    def __set__(self, mirror: Mirror, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.name} must be a tensor, not {type(tensor).__name__}")
        setattr(mirror, self.stored, vary_sizes(tensor))
        mirror._knows_lengths = False
        if self.name == "seqstart":
            mirror._knows_starts = False


class DerivedField(Field):
    def __get__(self, mirror: Mirror | None, owner: type | None = None) -> Any:
        if mirror is None:
            return self
        if self.name == "max_seqlen":
            return mirror._current_maximum()
        mirror._refresh()
        return getattr(mirror, self.stored)

    def __set__(self, mirror: Mirror, value: Any) -> None:
        """A list stands until its tensor next changes. A maximum may be raised, to make room."""
        if self.name == "max_seqlen":
            value = _positions.as_integer(self.name, value, 0)
            if mirror._is_stated:
                mirror._state_bound(value)
                return
        if not mirror._stamps:  # Still in the constructor.
            setattr(mirror, self.stored, value)
            return
        if self.name == "max_seqlen" and value < mirror._max_seqlen:
            mirror._knows_lengths = False
        elif self.name.endswith("_py"):
            with contextlib.suppress(ValueError):  # One tensor may be replaced, the other not yet.
                mirror._refresh()
        setattr(mirror, self.stored, value)
        mirror._publish_extent()
