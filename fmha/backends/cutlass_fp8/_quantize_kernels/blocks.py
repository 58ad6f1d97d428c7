"""Which rows a program takes: one head's rows of one block of q, k or v."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha.backends._triton_keys import is_impossible


@triton.jit
def _span(starts: tensor, number: tensor, sequences: tensor, rows: tensor) -> tl.tuple:
    """A packed sequence's rows, and whether they are possible. If not, they are ``0:0``.

    The rows after the last sequence count as one more.
    """
    begin = tl.load(starts + number, (number >= 0) & (number <= sequences), -1)
    end = tl.load(starts + number + 1, (number >= 0) & (number < sequences), rows)
    is_whole = ~is_impossible(begin, end, rows, None)
    return tl.where(is_whole, begin, 0), tl.where(is_whole, end, 0), is_whole


@triton.jit
def _owner(
    starts: tensor, sequences: tensor, rows: tensor, block: tensor, CONFIG: constexpr
) -> tensor:
    """The packed sequence to which this index of a block belongs, or -1.

    Every sequence is asked, since a broken start could lead a bisection past the right one.
    """
    found = tl.full((constexpr(CONFIG.sequences),), -1, tl.int32)
    for first in tl.range(0, sequences + 1, CONFIG.sequences, num_stages=1):
        numbers = first + tl.arange(0, CONFIG.sequences)
        begin, end, is_whole = _span(starts, numbers, sequences, rows)
        own = block - numbers
        is_own = is_whole & (begin // CONFIG.block <= own) & (own <= end // CONFIG.block)
        found = tl.where(is_own, numbers, found)
    return tl.max(found)


@triton.jit
def _in_band(call: tensor, queries: tensor, keys: tensor) -> tl.tuple:
    """The start and the end of the keys that the band shows to any query of a sequence."""
    begin = tl.maximum(tl.maximum(keys - queries, 0) - call.left, 0)
    return begin, queries + tl.minimum(call.right, keys - queries)


@triton.jit
def locate(call: tensor, block: tensor, is_query: tensor, CONFIG: constexpr) -> tl.tuple:
    """The rows of a block that are to be quantized, and its sequence's keys in the band.

    Each is a start and an end, which may lie before the start.
    """
    if call.q_start is None:
        k_begin, k_end = _in_band(call, call.queries, call.keys)
        first = block * CONFIG.block
        begin = tl.where(is_query, first, tl.maximum(first, k_begin))
        end = tl.where(is_query, call.queries, k_end)
    else:
        if is_query:
            number = _owner(call.q_start, call.sequences, call.queries, block, CONFIG)
        else:
            number = _owner(call.k_start, call.sequences, call.keys, block, CONFIG)
        q_begin, q_end, _ = _span(call.q_start, number, call.sequences, call.queries)
        k_start, k_end, _ = _span(call.k_start, number, call.sequences, call.keys)
        has_keys = (q_begin < q_end) & (number < call.sequences)
        k_begin, k_end = _in_band(call, q_end - q_begin, tl.where(has_keys, k_end - k_start, 0))
        k_begin, k_end = k_start + k_begin, k_start + k_end
        origin = tl.where(is_query, q_begin, k_begin)
        index = block - number - origin // CONFIG.block
        first = origin + index * CONFIG.block
        begin = first
        end = tl.where(index < 0, first, tl.where(is_query, q_end, k_end))
    return (begin, first + tl.minimum(end - first, CONFIG.block)), (k_begin, k_end)


@triton.jit
def task(call: tensor) -> tl.tuple:
    """This program's site and block, and whether it takes queries, and else whether values.

    Heads count fastest, so that programs which run together read whole rows.
    """
    program = tl.program_id(0)
    is_query = program >= call.key_programs
    program -= tl.where(is_query, call.key_programs, 0)
    heads = tl.where(is_query, call.heads, 2)  # A group's keys and values count as two heads.
    blocks = tl.where(is_query, call.query_blocks, call.key_blocks)
    head, program = program % heads, program // heads
    group, program = program % call.groups, program // call.groups
    batch = program // blocks
    site = batch.to(tl.int64), group.to(tl.int64), tl.where(is_query, head, 0).to(tl.int64)
    return site, program % blocks, is_query, ~is_query & (head == 1)
