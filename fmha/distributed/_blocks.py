"""Turns attention between two shards into as few ordinary calls as the mask allows."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fmha._spec.mask import Band, Layout, MaskPart, MaskSpec
from fmha.distributed._pattern import Pattern
from fmha.distributed._sharding import Shard, Stretch

_Reach = tuple[int | None, int | None]  # Left and right of the bottom-right diagonal.
_UNMASKED: _Reach = (None, None)
_WHOLE_ROW = 2**30  # A reach past any length, for the side that a window must state.


class Block(NamedTuple):
    """One call: some rows of the query shard against some rows of the key shard."""

    rows: slice
    keys: slice
    band: Band | None
    shards: tuple[Shard, Shard]  # Of the queries and of the keys.
    side: int  # Under ALiBi: -1 if the keys lie before the queries, 1 if after, 0 if alongside.
    documents: tuple[int, ...]  # That of each sequence, if the mask has any.
    # If the call is packed: where its sequences start, among its rows and among its keys.
    starts: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    overlaps: bool = False  # An exchange is in flight while it runs.

    def mask(self, device: torch.device) -> MaskSpec:
        if self.starts is None:
            return MaskSpec(None, self.band)
        q_start, k_start = (
            torch.tensor(each, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
            for each in self.starts
        )
        max_q, max_k = (max(b - a for a, b in itertools.pairwise(each)) for each in self.starts)
        return MaskSpec(Layout(MaskPart.PACKED, q_start, k_start, None, max_q, max_k), self.band)


class _Rectangle(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int
    reach: _Reach
    side: int
    document: int


def plan_blocks(queries: Shard, keys: Shard, pattern: Pattern) -> list[Block]:
    """Blocks that hold each visible pair exactly once; none if the mask hides them all."""
    key_pieces = collections.defaultdict(list)
    for piece in keys:
        key_pieces[piece.document].append(piece)
    rectangles: list[_Rectangle] = []
    for document, group in itertools.groupby(queries, lambda piece: piece.document):
        own, others = list(group), key_pieces[document]
        if (offset := pattern.alibi_offset) is not None:
            own, others = _cut(own, others, -offset), _cut(others, own, offset)
        elif own == others and pattern.left is None and not pattern.right:
            # Without a window only the order of positions matters, and a shard keeps it.
            rows = sum(piece.end - piece.begin for piece in own)
            own = others = [own[0]._replace(end=own[0].begin + rows)]
        rectangles += _join([each for piece in own for each in _strip(piece, others, pattern)])
    is_packed = pattern.documents is not None
    return [_block(chain, (queries, keys), is_packed) for chain in _chains(rectangles, is_packed)]


def _cut(pieces: Sequence[Stretch], others: Sequence[Stretch], shift: int) -> list[Stretch]:
    """`pieces`, cut where one of the `others` begins or ends. Any two then coincide or part."""
    edges, parts = {x + shift for other in others for x in (other.begin, other.end)}, []
    for document, begin, end, first in pieces:
        bounds = [begin, *sorted(x for x in edges if begin < x < end), end]
        parts += [Stretch(document, a, b, first + a - begin) for a, b in itertools.pairwise(bounds)]
    return parts


def _strip(query: Stretch, keys: Sequence[Stretch], pattern: Pattern) -> list[_Rectangle]:
    return _join([each for key in keys if (each := _visible(query, key, pattern))])


def _visible(query: Stretch, key: Stretch, pattern: Pattern) -> _Rectangle | None:
    """The smallest rectangle around the visible pairs.

    Its last query then sees its last key, so the band reaches no negative distance from there.
    """
    before, after = (_WHOLE_ROW if x is None else x for x in (pattern.left, pattern.right))
    top, bottom = max(query.begin, key.begin - after), min(query.end, key.end + before)
    left, right = max(key.begin, top - before), min(key.end, bottom + after)
    if top >= bottom or left >= right:
        return None
    reach: _Reach = (pattern.left, pattern.right)
    if bottom != right:  # On the main diagonal, documents share the mask's own band and one call.
        reach = (
            before + right - bottom if bottom - 1 - before > left else None,
            after + bottom - right if top + after < right - 1 else None,
        )
    down, across = query.first - query.begin, key.first - key.begin
    ahead = 0 if pattern.alibi_offset is None else key.begin - query.begin - pattern.alibi_offset
    corners = top + down, bottom + down, left + across, right + across
    return _Rectangle(*corners, reach, (ahead > 0) - (ahead < 0), query.document)


def _join(rectangles: Sequence[_Rectangle]) -> list[_Rectangle]:
    """Unites unmasked neighbours that share a whole side."""
    joined: list[_Rectangle] = []
    for new in rectangles:
        if joined and (old := joined[-1]).reach == new.reach == _UNMASKED and old.side == new.side:
            beside = (old.top, old.bottom, old.right) == (new.top, new.bottom, new.left)
            below = (old.left, old.right, old.bottom) == (new.left, new.right, new.top)
            if beside or below:
                joined[-1] = old._replace(bottom=new.bottom, right=new.right)
                continue
        joined.append(new)
    return joined


def _chains(rectangles: Sequence[_Rectangle], may_pack: bool) -> Iterator[list[_Rectangle]]:
    """Groups rectangles of one band and side that share no row or key: the sequences of a call."""
    chains: dict[tuple[_Reach, int], list[list[_Rectangle]]] = collections.defaultdict(list)
    for new in rectangles:
        # Packed masks have no two-sided band, so ops are not asked for one.
        packs = may_pack and (new.reach == _UNMASKED or new.reach[1] == 0)
        for chain in chains[new.reach, new.side] if packs else ():
            if chain[-1].bottom <= new.top and chain[-1].right <= new.left:
                chain.append(new)
                break
        else:
            chains[new.reach, new.side].append([new])
    return itertools.chain(*chains.values())


def _block(chain: Sequence[_Rectangle], shards: tuple[Shard, Shard], is_packed: bool) -> Block:
    first, last = chain[0], chain[-1]
    rows, keys = slice(first.top, last.bottom), slice(first.left, last.right)
    band = None
    if first.reach == (None, 0):  # More ops take the top-left form, which is the same on squares.
        band = Band(None, 0, any(x.bottom - x.top != x.right - x.left for x in chain))
    elif first.reach != _UNMASKED:
        left, right = (_WHOLE_ROW if x is None else x for x in first.reach)
        band = Band(left, right, bottom_right=True)
    if len(chain) == 1:
        return Block(rows, keys, band, shards, first.side, (first.document,) * is_packed)

    # Rows between two rectangles become a sequence with no keys, and keys one with no rows.
    corners, documents = [(first.top, first.left)], []
    for each in chain:
        for corner in (
            (each.top, corners[-1][1]),
            (each.top, each.left),
            (each.bottom, each.right),
        ):
            if corner != corners[-1]:
                corners.append(corner)
                documents.append(each.document)
    q_start = tuple(row - first.top for row, _ in corners)
    k_start = tuple(key - first.left for _, key in corners)
    return Block(rows, keys, band, shards, first.side, tuple(documents), (q_start, k_start))
