// The second kernel: merges the pieces of the sequences that were cut.
//
// It moves few bytes, so its time is latency. A row's pieces are spread over the lanes of a team
// until one round of loads fetches them all.
#pragma once

#include "partial.cuh"

namespace fmha::decoder {

constexpr int kMergeThreads = 128;
constexpr int kMergeLoads = 9;  // That a lane has in flight.
// Caps the registers at what two blocks of the first kernel leave free, so that this one starts
// early.
constexpr int kMergeResident = kStartsEarly ? 6 : 1;

template <class C>
constexpr int kRowThreads = C::kDim / Columns::kCount;

struct MergeParams : Params {
  int depth;  // Lanes that share the pieces of the same columns.
  Divisor by_sequence_blocks, by_rows;
};

// With forced splits the depth follows from their number alone, so that the rest of the batch does
// not change the order of a sum. Otherwise one sequence may span every worker.
template <class C>
MergeParams plan_merge(const Params& p) {
  constexpr int kDeepest = 16;  // Two lanes read one 32-byte sector.
  // So many fit beside the first kernel. More would hold up the start of the next call, and are
  // worth that only if they spare many rounds of loads.
  constexpr int kFewThreads = 1 << 14, kMostThreads = 1 << 18, kManyRounds = 4;
  const int rows = p.max_queries * p.heads, pieces = p.by_splits.value;
  const int64_t threads = int64_t{p.groups} * rows * kRowThreads<C>;
  int depth = 1;
  for (; depth < kDeepest && 4 * depth < pieces; depth *= 2) {
    const int rounds = ceil_div(pieces, depth * kMergeLoads);
    const int affordable = rounds > kManyRounds ? kMostThreads : kFewThreads;
    if (!p.splits && 2 * depth * threads * p.sequences > affordable) break;
  }
  return {p, depth, Divisor((threads * depth - 1) / kMergeThreads + 1), Divisor(rows)};
}

// Every `depth`-th piece, from `turn` on.
FMHA_DEVICE Partial gather(const MergeParams& p, Pieces pieces, int turn, const Place& at,
                           int column) {
  Partial sum;
  FMHA_NO_UNROLL
  for (int first = turn; first < pieces.count; first += kMergeLoads * p.depth) {
    Partial parts[kMergeLoads];
    FMHA_UNROLL
    for (int i = 0; i < kMergeLoads; ++i) {
      const int piece = first + i * p.depth;
      if (piece < pieces.count) parts[i] = Workspace(p).load(pieces.slot(p, piece), at, column);
    }
    sum.merge(parts);
  }
  return sum;
}

template <class C>
__global__ void __launch_bounds__(kMergeThreads, kMergeResident) merge_kernel(const MergeParams p) {
  let_next_kernel_start();
  // The first kernel has let this one start, so all but that kernel's own results can be read.
  const int sequence = p.by_sequence_blocks.quotient(blockIdx.x);
  const int team = p.by_sequence_blocks.remainder(blockIdx.x) * (kMergeThreads / kTeamSize);
  const int across = kTeamSize / p.depth, turn = team_lane() / across;
  const int64_t item = int64_t{team + team_index()} * across + team_lane() % across;
  const int line = item / kRowThreads<C>;
  const Range queries = query_rows(p, sequence);
  const Place at{p.buffers.q_start ? 0 : sequence, queries.begin,
                 min(p.by_rows.quotient(line), p.groups - 1), p.by_rows.remainder(line)};
  const int column = item % kRowThreads<C> * Columns::kCount;
  const bool exists =
      line < p.groups * p.by_rows.value && at.row < queries.size() * p.heads && column < p.head_dim;
  const Destination<typename C::Element> destination(p, at);
  Pieces pieces = Workspace(p).guess_pieces(p, sequence);
  wait_for_previous_kernel();

  // The guess is checked while its loads are in flight.
  const Pieces recorded = Workspace(p).pieces(sequence);
  Partial sum;
  FMHA_NO_UNROLL
  for (;; pieces = recorded) {
    if (exists && pieces.count > 1) sum = gather(p, pieces, turn, at, column);
    if (pieces.first == recorded.first && pieces.count == recorded.count) break;
  }
  if (pieces.count == 1) return;
  sum.merge_lanes(across);
  if (exists && turn == 0) destination.write(p, column, sum);
}

}  // namespace fmha::decoder
