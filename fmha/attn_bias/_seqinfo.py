"""Descriptors of where sequences lie along an axis, held on both the host and the device."""

from __future__ import annotations

import itertools
import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fmha.attn_bias._mirror import DerivedField, Mirror, TensorField
from fmha.attn_bias._positions import (
    INT32_MAX,
    Device,
    as_host_integer,
    as_integer,
    as_lengths,
    check_lengths_tensor,
    default_device,
    int32_tensor,
    kernel_ready,
    with_version_counters,
)


@dataclass(eq=False, repr=False)
class _SeqLenInfo(Mirror):
    """Sequences end to end: number ``s`` is rows ``seqstart[s]:seqstart[s + 1]``.

    The tensors may be updated or replaced, and the other fields follow them.
    """

    seqstart: torch.Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    def __repr__(self) -> str:
        lengths = [end - start for start, end in self.intervals()]
        return f"{type(self).__name__}({len(lengths)} sequences, lengths {reprlib.repr(lengths)})"

    def _spans(self, values: list[list[int]]) -> tuple[list[int], list[int]]:
        return values[0][:-1], values[0][1:]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        lengths = as_lengths("seqlens", seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        seqstart = int32_tensor(starts, default_device(device))
        return cls(seqstart, max(lengths or [0]), min(lengths or [0]), starts)

    @staticmethod
    def _of_queries(cu_seqlens_q: torch.Tensor, max_seqlen_q: int) -> _SeqLenInfo:
        check_lengths_tensor("cu_seqlens_q", cu_seqlens_q, None)
        bound = as_host_integer("max_seqlen_q", max_seqlen_q, 0)
        return _SeqLenInfo._stated(cu_seqlens_q, None, bound)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """Overwrites the lengths where they are stored, for the next replay of a CUDA graph."""
        lengths = self._replacement_lengths(seqlens)
        bound = self._bound if self._is_stated else self._max_seqlen
        if lengths and max(lengths) > bound:
            raise ValueError(
                f"seqlens holds {max(lengths)}, above max_seqlen={bound}; "
                "first build the mask with the longest length it will ever hold"
            )
        self._min_seqlen = min([self._min_seqlen, *lengths])
        self._overwrite("seqstart", [0, *itertools.accumulate(lengths)])

    def _replacement_lengths(self, seqlens: Iterable[int]) -> list[int]:
        lengths = as_lengths("seqlens", seqlens)
        count = self._seqstart.shape[0] - 1
        if len(lengths) != count:
            raise ValueError(f"seqlens has {len(lengths)} entries; an update must keep all {count}")
        if self._seqstart.is_cpu:
            self._read()
        return lengths

    def intervals(self) -> Iterator[tuple[int, int]]:
        """``(start, end)`` of each sequence."""
        return zip(*self._spans(self._values()), strict=False)

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        """``[1, total, ...]`` as ``[batch size, length, ...]`` pieces; batch sizes default to 1."""
        starts = self._values()[0]
        if self._is_stated and x.ndim >= 2:
            x = x[:, : max(starts[-1], 0)]
        if x.ndim < 2 or x.shape[0] != 1 or x.shape[1] != starts[-1]:
            raise ValueError(f"the tensor is {list(x.shape)}; it must be [1, {starts[-1]}, ...]")
        count = len(starts) - 1
        sizes = [1] * count if batch_sizes is None else as_lengths("batch_sizes", batch_sizes)
        if sum(sizes) != count:
            raise ValueError(f"batch_sizes add up to {sum(sizes)}, but there are {count} sequences")
        lengths = list(map(operator.sub, starts[1:], starts))
        if starts[0] != 0 or min(lengths or [0]) < 0:
            raise ValueError(f"seqstart is {reprlib.repr(starts)}; it must rise from 0")
        firsts = [0, *itertools.accumulate(sizes)]
        for first, last in itertools.pairwise(firsts):
            if len(set(lengths[first:last])) > 1:
                raise ValueError(
                    f"sequences {first} to {last - 1} form one batch, but their lengths are "
                    f"{reprlib.repr(lengths[first:last])}; set the mask's _batch_sizes to None"
                )
        edges = [starts[index] for index in firsts]
        pieces = x.split([end - start for start, end in itertools.pairwise(edges)], dim=1)
        return [
            piece.reshape(size, piece.shape[1] // max(size, 1), *x.shape[2:])
            for piece, size in zip(pieces, sizes, strict=False)
        ]


@dataclass(eq=False, repr=False)
class _PaddedSeqLenInfo(_SeqLenInfo):
    """Sequences in slots of `padding` rows, of which the first ``seqlen[s]`` are used."""

    _TENSORS = ("seqstart", "seqlen")
    seqlen: torch.Tensor
    seqlen_py: list[int]
    padding: int

    def __post_init__(self) -> None:
        self.padding = as_integer("padding", self.padding, 0)
        self._check_fit(self._seqlen_py)
        super().__post_init__()

    def _check_fit(self, lengths: list[int]) -> None:
        if lengths and max(lengths) > self.padding:
            raise ValueError(
                f"a sequence has {max(lengths)} keys, but its slot holds {self.padding}; "
                "raise kv_padding, or give block_tables more pages"
            )

    def _spans(self, values: list[list[int]]) -> tuple[list[int], list[int]]:
        starts, lengths = values
        return starts[:-1], list(map(operator.add, starts, lengths))

    def _current_maximum(self) -> int:
        """The slot, where the longest length could be had only by waiting for a GPU."""
        if self._seqstart.is_cpu and self._read():
            return self._max_seqlen
        return self._extent(self.padding)[1]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        raise RuntimeError("padded sequences need their padding: call from_seqlens_padded")

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Iterable[int], padding: int, *, device: Device | None = None
    ) -> _PaddedSeqLenInfo:
        lengths = as_lengths("seqlens", seqlens)
        padding = as_integer("kv_padding", padding, 0)
        starts = [index * padding for index in range(len(lengths) + 1)]
        device = default_device(device)
        return cls(
            seqstart=int32_tensor(starts, device),
            max_seqlen=max(lengths or [0]),
            min_seqlen=min(lengths or [0]),
            seqstart_py=starts,
            seqlen=int32_tensor(lengths, device),
            seqlen_py=lengths,
            padding=padding,
        )

    @classmethod
    def _of_keys(cls, kv_seqlen: torch.Tensor, count: int, padding: int) -> _PaddedSeqLenInfo:
        """For `count` sequences. Only a paged mask, which never uses its starts, may need int64."""
        check_lengths_tensor("kv_seqlen", kv_seqlen, count)
        dtype = torch.int32 if count * padding < INT32_MAX else torch.int64
        like: dict[str, Any] = {"dtype": dtype, "device": kv_seqlen.device}
        with with_version_counters():
            if padding == 0 or torch.compiler.is_compiling():
                starts = torch.arange(count + 1, **like) * padding
            else:  # One launch.
                starts = torch.arange(0, count * padding + 1, padding, **like)
        info = cls._stated(starts, kv_seqlen)
        info.padding = padding
        return info

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        raise RuntimeError("padded sequences keep their starts: call from_seqlens_padded_inplace")

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        """Overwrites the lengths where they are stored, for the next replay of a CUDA graph."""
        lengths = self._replacement_lengths(seqlens)
        self._check_fit(lengths)
        self._min_seqlen = min([self._min_seqlen, *lengths])
        self._max_seqlen = max([self._max_seqlen, *lengths])
        self._overwrite("seqlen", lengths)

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        raise NotImplementedError("padded sequences cannot be split: slice by intervals()")


@dataclass(eq=False, repr=False)
class _GappySeqInfo(_SeqLenInfo):
    """Sequences that start anywhere, in any order, and may overlap.

    When paged, starts count within a sequence's own pages, the last start is -1, and `seqlen`
    holds end positions.
    """

    _TENSORS = ("seqstart", "seqlen")
    seqlen: torch.Tensor
    seqlen_py: list[int]

    def _spans(self, values: list[list[int]]) -> tuple[list[int], list[int]]:
        starts, stored = values
        is_paged = starts[-1] < 0
        return starts[:-1], stored if is_paged else list(map(operator.add, starts, stored))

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
        seqstart, seqlen = int32_tensor(starts, device), int32_tensor(stored, device)
        return cls(seqstart, max(lengths), min(lengths), starts, seqlen, stored)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        raise NotImplementedError("gappy sequences have no in-place update: build a new mask")

    def split(
        self, x: torch.Tensor, batch_sizes: Sequence[int] | None = None
    ) -> list[torch.Tensor]:
        raise NotImplementedError("gappy sequences cannot be split: slice by intervals()")


@dataclass(eq=False, repr=False)
class _PagedSpanInfo(_GappySeqInfo):
    """Paged gappy keys in the caller's own tensors: one start and one length for each sequence.

    Sequence ``s`` begins at position ``seqstart[s] - s * padding`` of its pages.
    """

    padding: int

    @classmethod
    def _of_keys(
        cls, kv_seqstarts: torch.Tensor, kv_seqlen: torch.Tensor, count: int, padding: int = 0
    ) -> _PagedSpanInfo:
        check_lengths_tensor("kv_seqstarts", kv_seqstarts, count)
        check_lengths_tensor("kv_seqlen", kv_seqlen, count)
        info = cls._stated(kv_seqstarts, kv_seqlen)
        info.padding = padding
        return info

    def _count(self) -> int:
        count = self._seqstart.numel()
        check_lengths_tensor("seqstart", self._seqstart, count)
        check_lengths_tensor("seqlen", self._seqlen, count)
        return count

    def _spans(self, values: list[list[int]]) -> tuple[list[int], list[int]]:
        starts = [start - s * self.padding for s, start in enumerate(values[0])]
        return starts, list(map(operator.add, starts, values[1]))

    def _positions_on(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """As a `Layout` has them. Each call works them out, so they follow the tensors."""
        starts = kernel_ready(self._seqstart, device)
        if self.padding:
            slots = torch.arange(starts.shape[0], device=device)
            starts = kernel_ready(starts - slots * self.padding, device)
        # A sum that wraps around is negative, which breaks its sequence as it should.
        return starts, starts + kernel_ready(self._seqlen, device)


def _add_fields(cls: type, tensor: str, *derived: str) -> None:
    """After the dataclass is made, which would take each for its field's default."""
    setattr(cls, tensor, TensorField(tensor))
    for name in derived:
        setattr(cls, name, DerivedField(name))


_add_fields(_SeqLenInfo, "seqstart", "seqstart_py", "max_seqlen", "min_seqlen")
_add_fields(_PaddedSeqLenInfo, "seqlen", "seqlen_py")
_add_fields(_GappySeqInfo, "seqlen", "seqlen_py")
