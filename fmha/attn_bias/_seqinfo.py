"""Descriptors of where sequences lie along an axis, held on both the host and the device."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fmha.attn_bias._base import Device, Movable

_InfoT = TypeVar("_InfoT", bound="_SeqLenInfo")
_INT32_MAX = 2**31 - 1
# torch.compile specialises on sizes 0 and 1, so a number kept as a size is stored this much larger.
_SIZE_OFFSET = 2


def default_device(device: Device | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    # A forked data-loader worker cannot start CUDA.
    in_worker = not torch.compiler.is_compiling() and torch.utils.data.get_worker_info() is not None
    return torch.device("cuda" if torch.cuda.is_available() and not in_worker else "cpu")


def as_lengths(name: str, values: Iterable[int]) -> list[int]:
    """`values` as a new list of non-negative integers."""
    if isinstance(values, torch.Tensor):
        raise ValueError(f"{name} is a tensor; pass a list of integers: {name}.tolist()")
    try:
        lengths = [value if isinstance(value, int) else operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"{name} is {values!r}; it must be a list of integers") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"{name} holds {min(lengths)}; no entry may be negative")
    return lengths


def vary_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """Tells torch.compile to expect other sizes, so that its first graph already serves them."""
    if not torch.compiler.is_compiling():
        # What torch._dynamo.maybe_mark_dynamic records. Importing that module takes seconds.
        vars(tensor)["_dynamo_weak_dynamic_indices"] = set(range(tensor.ndim))
    return tensor


def _int32(values: list[int], device: torch.device) -> torch.Tensor:
    if values and max(values) > _INT32_MAX:
        raise ValueError(f"the sequences reach row {max(values)}; the limit is {_INT32_MAX}")
    # Built on the host and sent without waiting for the work already queued on the device.
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@dataclass(eq=False)
class _SeqLenInfo(Movable):
    """Sequences end to end: number ``s`` is rows ``seqstart[s]:seqstart[s + 1]``."""

    seqstart: torch.Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    def __post_init__(self) -> None:
        self._publish_extent()

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name in ("seqstart", "max_seqlen", "seqstart_py") and hasattr(self, "_extent_sizes"):
            self._publish_extent()

    def _publish_extent(self) -> None:
        """Mirrors `_extent` in the sizes of an empty tensor.

        torch.compile bakes the Python integers and list lengths that it reads into its graph,
        but lets sizes vary.
        """
        total = max(self.seqstart_py[-1], 0)
        sizes = (total + _SIZE_OFFSET, self.max_seqlen + _SIZE_OFFSET, 0)
        self._extent_sizes = vary_sizes(vary_sizes(self.seqstart).new_empty(sizes))

    def _extent(self) -> tuple[int, int]:
        """The rows that the descriptor spans, and a bound on the longest sequence."""
        if torch.compiler.is_compiling():
            total, longest, _ = self._extent_sizes.shape
            return total - _SIZE_OFFSET, longest - _SIZE_OFFSET
        return self.seqstart_py[-1], self.max_seqlen

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        lengths = as_lengths("seqlens", seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        seqstart = _int32(starts, default_device(device))
        return cls(seqstart, max(lengths or [0]), min(lengths or [0]), starts)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """Overwrites the lengths where they are stored, for the next replay of a CUDA graph."""
        starts = [0, *itertools.accumulate(self._replacement_lengths(seqlens))]
        self.seqstart.copy_(_int32(starts, torch.device("cpu")), non_blocking=True)
        self.seqstart_py[:] = starts
        self._publish_extent()

    def _replacement_lengths(self, seqlens: Iterable[int]) -> list[int]:
        lengths = as_lengths("seqlens", seqlens)
        count = len(self.seqstart_py) - 1
        if len(lengths) != count:
            raise ValueError(f"seqlens has {len(lengths)} entries; an update must keep all {count}")
        if lengths and max(lengths) > self.max_seqlen:
            raise ValueError(
                f"seqlens holds {max(lengths)}, above max_seqlen={self.max_seqlen}; "
                "first build the mask with the longest length it will ever hold"
            )
        return lengths

    def to(self: _InfoT, device: Device) -> _InfoT:
        """A descriptor on `device`: this one if it is already there."""
        if self.seqstart.to(device) is self.seqstart:
            return self
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(moved, name, vary_sizes(value.to(device)))
            elif isinstance(value, list):
                setattr(moved, name, list(value))
        return moved

    def intervals(self) -> Iterator[tuple[int, int]]:
        """``(start, end)`` of each sequence."""
        return itertools.pairwise(self.seqstart_py)

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        """``[1, total, ...]`` as ``[batch size, length, ...]`` pieces; batch sizes default to 1."""
        starts = self.seqstart_py
        if x.ndim < 2 or x.shape[0] != 1 or x.shape[1] != starts[-1]:
            raise ValueError(f"the tensor is {list(x.shape)}; it must be [1, {starts[-1]}, ...]")
        count = len(starts) - 1
        sizes = [1] * count if batch_sizes is None else list(batch_sizes)
        if sum(sizes) != count:
            raise ValueError(f"batch_sizes add up to {sum(sizes)}, but there are {count} sequences")
        edges = [starts[index] for index in [0, *itertools.accumulate(sizes)]]
        pieces = x.split([end - start for start, end in itertools.pairwise(edges)], dim=1)
        return [
            piece.reshape(size, piece.shape[1] // max(size, 1), *x.shape[2:])
            for piece, size in zip(pieces, sizes, strict=False)
        ]


@dataclass(eq=False)
class _PaddedSeqLenInfo(_SeqLenInfo):
    """Sequences in slots of `padding` rows, of which the first ``seqlen[s]`` are used."""

    seqlen: torch.Tensor
    seqlen_py: list[int]
    padding: int

    def __post_init__(self) -> None:
        if self.seqlen_py and max(self.seqlen_py) > self.padding:
            raise ValueError(
                f"a sequence has {max(self.seqlen_py)} keys, but its slot holds {self.padding}; "
                "raise kv_padding, or give block_tables more pages"
            )
        vary_sizes(self.seqlen)
        super().__post_init__()

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        raise RuntimeError("padded sequences need their padding: call from_seqlens_padded")

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Iterable[int], padding: int, *, device: Device | None = None
    ) -> _PaddedSeqLenInfo:
        lengths = as_lengths("seqlens", seqlens)
        (padding,) = as_lengths("padding", [padding])
        starts = [index * padding for index in range(len(lengths) + 1)]
        device = default_device(device)
        return cls(
            seqstart=_int32(starts, device),
            max_seqlen=max(lengths or [0]),
            min_seqlen=min(lengths or [0]),
            seqstart_py=starts,
            seqlen=_int32(lengths, device),
            seqlen_py=lengths,
            padding=padding,
        )

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        raise RuntimeError("padded sequences keep their starts: call from_seqlens_padded_inplace")

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        """Overwrites the lengths where they are stored, for the next replay of a CUDA graph."""
        lengths = self._replacement_lengths(seqlens)
        self.seqlen.copy_(_int32(lengths, torch.device("cpu")), non_blocking=True)
        self.seqlen_py[:] = lengths

    def intervals(self) -> Iterator[tuple[int, int]]:
        for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False):
            yield start, start + length

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        raise NotImplementedError("padded sequences cannot be split: slice by intervals()")


@dataclass(eq=False)
class _GappySeqInfo(_SeqLenInfo):
    """Sequences that start anywhere, in any order, and may overlap.

    When paged, starts count within a sequence's own pages, the last start is -1, and `seqlen`
    holds end positions.
    """

    seqlen: torch.Tensor
    seqlen_py: list[int]

    def __post_init__(self) -> None:
        vary_sizes(self.seqlen)
        super().__post_init__()

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        raise NotImplementedError("gappy sequences need their starts: call from_seqlens_gappy")

    @classmethod
    def from_seqlens_gappy(
        cls,
        seqstarts: Iterable[int],
        seqlens: Iterable[int],
        paged: bool,
        *,
        device: Device | None = None,
    ) -> _GappySeqInfo:
        starts, lengths = as_lengths("seqstarts", seqstarts), as_lengths("seqlens", seqlens)
        if not lengths:
            raise ValueError("seqlens is empty; gappy keys need at least one sequence")
        if len(starts) != len(lengths) + (not paged):
            wanted = "one each" if paged else "one each, and then the number of key rows"
            raise ValueError(
                f"there are {len(starts)} key starts for {len(lengths)} sequences; give {wanted}"
            )
        ends = [start + length for start, length in zip(starts, lengths, strict=False)]
        if not paged and max(ends) > starts[-1]:
            raise ValueError(
                f"a sequence's keys end at row {max(ends)}, but the last key start, which is the "
                f"number of key rows, is {starts[-1]}"
            )
        device = default_device(device)
        starts, stored = ([*starts, -1], ends) if paged else (starts, lengths)
        seqstart, seqlen = _int32(starts, device), _int32(stored, device)
        return cls(seqstart, max(lengths), min(lengths), starts, seqlen, stored)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        raise NotImplementedError("gappy sequences have no in-place update: build a new mask")

    def intervals(self) -> Iterator[tuple[int, int]]:
        paged = self.seqstart_py[-1] < 0
        for start, stored in zip(self.seqstart_py, self.seqlen_py, strict=False):
            yield start, stored if paged else start + stored

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        raise NotImplementedError("gappy sequences cannot be split: slice by intervals()")
