"""What the split-K backends share: their declarations, and how they divide a call's keys."""

import math
from typing import ClassVar, NamedTuple

import torch

from fmha._ops.base import AttentionFwOpBase
from fmha._spec import cost, formats, pages
from fmha._spec.addressing import Operand
from fmha._spec.cost import Card, Estimate, Traffic
from fmha._spec.extents import CACHES, Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends._division import Rates
from fmha.backends._split_count import split_count_faults

MAX_LENGTH = 2**30  # Positions are 32-bit, and run a few tiles past the end.
_SMALLEST_TILE = 16
_TILES_NOT_WORTH_CUTTING = 3  # A second kernel costs as much as reading these in one block.
_PIECE_STEPS = 2  # To begin and end a piece takes about as long as this many tiles.
_MERGE_PASSES = 10  # A merge of many rows takes as long as so many passes over the queries.
_START_ELEMENTS = 16 * 128  # Of the queries of the block that `Rates.start` was measured for.


class Split(NamedTuple):
    """How the keys of a call are cut into pieces, whose results a second kernel merges."""

    splits: int  # Pieces of every sequence, or 0 to divide the batch evenly among the workers.
    workers: int  # Blocks for each group and each block of query rows.
    parked_rows: int  # The pieces' results in the workspace, one for each group, query and head.

    @staticmethod
    def of(
        extents: Extents, splits: int | None, blocks: int, block_rows: int, tile_keys: int
    ) -> "Split":
        """`blocks` is how many the GPU runs at once. `splits` is the op's, if it has a number."""
        workers = blocks // strips(extents, block_rows)
        if splits is None:
            cuts = workers > 1 and extents.visible_keys > _TILES_NOT_WORTH_CUTTING * tile_keys
            splits = 0 if cuts else 1
        workers = extents.sequences * splits or workers
        slots = 2 * workers if splits == 0 else workers * (splits > 1)
        return Split(splits, workers, slots * extents.groups * extents.max_queries * extents.heads)

    def workspace_words(self, problem: Problem) -> int:
        columns, sequences = (
            formats.output_size(problem.q, problem.v),
            Extents.of(problem).sequences,
        )
        return self.parked_rows and self.parked_rows * (columns + 2) + 2 * sequences

    def estimate(
        self, problem: Problem, card: Card, tile: tuple[int, int], rates: Rates, resident: int = 1
    ) -> Estimate:
        """For a kernel with a `tile` of rows and keys, and so many blocks on a multiprocessor."""
        call = Extents.of(problem)
        pieces = max(self.workers, call.sequences)
        traffic, rounds = Traffic.of(call, 2), strips(call, tile[0]) * pieces / card.multiprocessors
        rows = -(-min(call.max_queries * call.heads, tile[0]) // _SMALLEST_TILE) * _SMALLEST_TILE
        steps = call.sequences * math.ceil(min(call.mean_keys, call.visible_keys) / tile[1])
        columns = call.key_dim + formats.output_size(problem.q, problem.v)
        step = rates.pace(card, (rows, tile[1]), columns).step
        piece = (steps / pieces + _PIECE_STEPS) * step
        piece += rates.start * rows * call.key_dim / _START_ELEMENTS
        in_turn = math.ceil(rounds / resident) if self.splits else 1
        busy = Estimate(piece * max(rounds, in_turn * rates.alone), "arithmetic")
        memory = card.memory(traffic.forward + 4 * self.workspace_words(problem))
        time = cost.together(busy, memory).then(Estimate(rates.set_up, "launches"))
        if self.splits == 1:
            return time
        return time.then(cost.launches(1)).then(card.memory(_MERGE_PASSES * traffic.q))


def strips(extents: Extents, block_rows: int) -> int:
    """How many blocks of query rows a sequence has, in all its groups."""
    return extents.groups * -(-extents.max_queries * extents.heads // block_rows)


def kernel_sizes(problem: Problem, split: Split) -> dict[str, int]:
    """The sizes that both decoders' kernels take, by their names there."""
    layout = problem.mask.layout
    return {
        **Extents.of(problem)._asdict(),
        **split._asdict(),
        "max_keys": _longest_sequence(problem),
        "page_size": 0 if layout is None else layout.page_size,
        "table_width": 0 if layout is None or layout.pages is None else layout.pages.shape[1],
    }


def cache_steps(x: Operand, problem: Problem) -> tuple[int, int, int]:
    """Of keys, values or their coefficients: to the next batch entry or page, row and group."""
    (entry, row, group), layout = x.steps[:3], problem.mask.layout
    if layout is not None and layout.pages is not None:
        entry = pages.page_stride(x.shape, x.steps, layout.page_size)
    return entry, row, group


def _longest_sequence(problem: Problem) -> int:
    """The most keys of a sequence that is not broken, which may well exceed `Extents.max_keys`.

    That bound only shapes the grid. This one is the slot, the cache or a row of the page table, as
    far as the tiles of that many keys in every sequence can be counted in 32 bits.
    """
    layout, room = problem.mask.layout, problem.k.shape[1]
    if layout is None:
        return room
    if layout.kind is MaskPart.PADDED:
        return layout.max_k
    if layout.pages is not None:
        room = layout.pages.shape[1] * layout.page_size
    return min(room, MAX_LENGTH - 1, MAX_LENGTH // layout.num_sequences * _SMALLEST_TILE)


class SplitKOp(AttentionFwOpBase):
    """A forward that cuts the keys into pieces, attends to each, and merges the results."""

    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16})
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.PACKED, *CACHES, MaskPart.BAND})
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_QUANTIZED_KV = True
    SUPPORTS_FLOAT8_KV = True
    SUPPORTS_PAGE_AXIS = True
    SUPPORTS_SOFTCAP = True
    SUPPORTS_ALIBI = True
    FUSES_SINKS = True

    # Pieces of every sequence. With None, the cuts follow the lengths and the size of the GPU.
    SPLIT_K: ClassVar[int | None] = None
    NUM_GROUPS: ClassVar[int] = 1  # Of an int4 row.

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = split_count_faults("SPLIT_K", cls.SPLIT_K)
        if cls.NUM_GROUPS in formats.INT4_GROUPS:
            reasons += formats.cache_reasons(problem, cls.NUM_GROUPS)
        else:
            reasons.append(f"NUM_GROUPS is {cls.NUM_GROUPS}; needs 1, 2, 4 or 8")
        extents, (groups, heads) = Extents.of(problem), problem.q.shape[2:4]
        length = max(extents.queries, extents.keys, extents.max_keys)
        if length >= MAX_LENGTH:
            reasons.append(f"length is {length}; needs less than {MAX_LENGTH}")
        # Schedulers count tiles of keys, and blocks, in 32 bits.
        rows = groups * heads * extents.max_queries * (cls.SPLIT_K or 1)
        tiles = extents.sequences * max(extents.max_keys // _SMALLEST_TILE + 2, rows)
        if tiles >= MAX_LENGTH:
            reasons.append(f"the call has up to {tiles} tiles; needs fewer than {MAX_LENGTH}")
        return reasons
