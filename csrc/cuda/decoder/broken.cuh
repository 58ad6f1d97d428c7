// What becomes of broken sequences, as fmha/_spec/sequences.py defines them, and of spare rows.
//
// Bad keys or pages make a piece's sum of weights NaN, which outlives every merge. A sequence with
// an impossible span of queries has no rows to attend with, so they are filled here.
#pragma once

#include "partial.cuh"

namespace fmha::decoder {

// Negative numbers count as large.
FMHA_DEVICE bool is_bad_page(const Params& p, uint32_t page) {
  return p.buffers.pages && page >= static_cast<uint32_t>(p.page_count);
}

// Checks this thread's share of the pages whose keys the band hides, which no reader looks up.
template <class C>
FMHA_DEVICE bool hides_bad_page(const Params& p, const Piece& piece, int worker) {
  const Range keys = piece.sequence.keys, needed = piece.sequence.needed(p);
  if (!p.buffers.pages || needed.size() == keys.size()) return false;
  const int32_t* table = key_source(p).table(piece.sequence.index, p.table_width);
  const int own = (worker - piece.pieces.first) * C::kThreads + threadIdx.x;
  const int last = p.by_page_size.quotient(keys.end - 1);
  uint32_t highest = 0;
  for (int i = p.by_page_size.quotient(keys.begin) + own; i <= last;
       i += piece.pieces.count * C::kThreads) {
    highest = max(highest, static_cast<uint32_t>(table[i]));
  }
  return is_bad_page(p, highest);
}

// Whether there are rows in or beside the sequence that attention may not write.
FMHA_DEVICE bool leaves_rows(const Params& p, const Sequence& sequence) {
  return sequence.queries.runs_backwards() || (sequence.index == 0 && sequence.queries.begin > 0) ||
         (sequence.index == p.sequences - 1 && sequence.queries.end < p.queries);
}

// NaN where only impossible spans hold a row, and the result of no keys where none does. Such a
// span may reach over other sequences, so each row is set against them all.
template <class C>
FMHA_DEVICE void fill_left_rows(const Params& p, int index, int group) {
  const int32_t* starts = p.buffers.q_start;
  const int low = index == 0 ? 0 : clamp(min(starts[index], starts[index + 1]), 0, p.queries);
  const int high = index == p.sequences - 1
                       ? p.queries
                       : clamp(max(starts[index], starts[index + 1]), 0, p.queries);
  FMHA_NO_UNROLL
  for (int query = low + threadIdx.x; query < high; query += C::kThreads) {
    bool is_claimed = false, is_written = false;
    FMHA_NO_UNROLL
    for (int other = 0; other < p.sequences; ++other) {
      is_claimed |= Range{starts[other], starts[other + 1]}.contains(query);
      is_written |= query_rows(p, other).contains(query);
    }
    if (is_written) continue;
    FMHA_NO_UNROLL
    for (int head = 0; head < p.heads; ++head) {
      Destination<typename C::Element>(p, {0, query, group, head}).fill(p, is_claimed ? kNan : 0);
    }
  }
}

}  // namespace fmha::decoder
