"""Remembers how `shard` has ordered tokens, since no shape shows a later call that it differs.

A loader may cut batches ahead of their use, so any order that was cut lately is accepted.
"""

import collections
import functools
import reprlib
import weakref
from collections.abc import Callable, Iterable

from fmha.distributed._link import Link
from fmha.distributed._sharding import Shard

Divide = Callable[[tuple[int, ...], int], tuple[Shard, ...]]
_REMEMBERED = 2**16


def _order_of(shard: Shard) -> int:
    """Equal for shards that hold the same positions, whatever their documents."""
    edges: list[int] = []
    for piece in shard:
        if edges and edges[-1] == piece.begin:
            edges[-1] = piece.end
        else:
            edges += piece.begin, piece.end
    return hash(tuple(edges))


@functools.lru_cache(maxsize=4096)
def _order_without_documents(divide: Divide, length: int, rank: int, ranks: int) -> int:
    return _order_of(divide((length,), ranks)[rank])


class _Orders:
    def __init__(self) -> None:
        self._by_length: dict[int, dict[int, None]] = {}  # Oldest first, as is the next.
        self._by_age: collections.OrderedDict[tuple[int, int], None] = collections.OrderedDict()

    def add(self, length: int, order: int) -> None:
        orders = self._by_length.setdefault(length, {})
        orders.pop(order, None)
        orders[order] = self._by_age[length, order] = None
        self._by_age.move_to_end((length, order))
        if len(self._by_age) > _REMEMBERED:
            (length, order), _ = self._by_age.popitem(last=False)
            del self._by_length[length][order]
            if not self._by_length[length]:
                del self._by_length[length]

    def of(self, length: int) -> dict[int, None]:
        return self._by_length.get(length, {})


_of_groups: weakref.WeakKeyDictionary[object, _Orders] = weakref.WeakKeyDictionary()


class History:
    """What one `ContextParallel` has cut, and failing that, what the others of its group have."""

    def __init__(self, link: Link, divide: Divide) -> None:
        self._link, self._divide = link, divide
        self._own, self._of_group = _Orders(), _of_groups.setdefault(link.group, _Orders())

    def add(self, length: int, shard: Shard) -> None:
        order = _order_of(shard)
        self._own.add(length, order)
        self._of_group.add(length, order)

    def check(self, documents: tuple[int, ...] | None, rows: int) -> None:
        """Raises if tokens like these were cut, but never in the order that `documents` imply."""
        rank, ranks = self._link.rank, self._link.size
        if documents:
            lengths: Iterable[int] = [sum(documents)]
        else:  # Those of which this rank would hold that many rows.
            lengths = range((rows - 1) * ranks + rank + 1, rows * ranks + rank + 1)
        known = [length for length in lengths if self._of_group.of(length)]
        if not known or any(self._was_cut(documents, length) for length in known):
            return
        found = f"the documents {reprlib.repr(list(documents))}" if documents else "no documents"
        raise ValueError(
            f"attn_bias has {found}, but shard() has cut this many tokens only for other documents "
            "or another strategy, which orders them differently. Pass the same mask to shard(), "
            "attention() and unshard(), and use one strategy."
        )

    def _was_cut(self, documents: tuple[int, ...] | None, length: int) -> bool:
        rank, ranks = self._link.rank, self._link.size
        if documents:
            order = _order_of(self._divide(documents, ranks)[rank])
        else:
            order = _order_without_documents(self._divide, length, rank, ranks)
        of_group = self._of_group.of(length)
        return order in (self._own.of(length) or of_group) or order == next(reversed(of_group))
