// Divides the keys of a batch among workers.
//
// The sequences' tiles of keys are laid end to end and cut into equal shares, one for each worker.
// A share may hold several sequences, and a long sequence spans many shares. Where it is no slower,
// each sequence gets workers of its own instead. Every block works the cuts out for itself from
// the lengths, so nothing is planned on the host.
#pragma once

#include "sequence.cuh"

namespace fmha::decoder {

// Going on to another sequence takes about as long as this many tiles.
constexpr int kSequenceCost = 2;

// The pieces that a sequence was cut into. `first` is the worker that has its first tile.
struct alignas(8) Pieces {
  int first, count;

  // Where a piece's partial result is kept. A share holds at most two unfinished sequences: one
  // that began earlier, and one that begins in it.
  FMHA_DEVICE int slot(const Params& p, int piece) const {
    return p.splits ? first + piece : 2 * (first + piece) + (piece == 0);
  }
};

// An empty sequence still has one tile, whose worker writes its zeros.
template <class C>
FMHA_DEVICE int tile_count(const Params& p, const Sequence& sequence) {
  return max(ceil_div(sequence.needed(p).size(), C::kTileKeys), 1);
}

// The tiles of one sequence that fall to one worker. There may be none.
struct Piece {
  Sequence sequence;
  Range tiles;
  Pieces pieces;
  int share;        // The size of every share, or 0 if the worker has this piece alone.
  int next_offset;  // Where the next sequence begins on the line.

  // Of a sequence that has workers of its own, from `first` on, with `each` of its `count` tiles.
  static FMHA_DEVICE Piece alone(const Sequence& sequence, int count, int each, int first,
                                 int worker) {
    const int begin = (worker - first) * each;
    return {sequence, {begin, min(begin + each, count)}, {first, ceil_div(count, each)}, 0, 0};
  }

  // Of a sequence whose `count` tiles begin at `offset` on the line.
  static FMHA_DEVICE Piece on_line(const Sequence& sequence, int count, int offset, int share,
                                   int worker) {
    const int begin = worker * share - offset, first = static_cast<unsigned>(offset) / share;
    return {sequence,
            {max(begin, 0), min(begin + share, count)},
            {first, ceil_div(offset + count, share) - first},
            share,
            offset + count + kSequenceCost};
  }

  template <class C>
  FMHA_DEVICE Range keys(const Params& p) const {
    const Range needed = sequence.needed(p);
    return {needed.begin + tiles.begin * C::kTileKeys,
            min(needed.begin + tiles.end * C::kTileKeys, needed.end)};
  }

  // Becomes the worker's next piece, if there is one.
  template <class C>
  FMHA_DEVICE bool advance(const Params& p, int worker) {
    if (next_offset >= (worker + 1) * share || sequence.index + 1 == p.sequences) return false;
    const Sequence next = read_sequence(p, sequence.index + 1);
    *this = on_line(next, tile_count<C>(p, next), next_offset, share, worker);
    return true;
  }
};

// The sum of `value` over the block's earlier threads, and over all of them.
template <class C>
FMHA_DEVICE Range prefix_and_total(int value, int (&team_totals)[C::kTeams]) {
  int inclusive = value;
  FMHA_UNROLL
  for (int step = 1; step < kTeamSize; step *= 2) {
    const int earlier = shuffle(inclusive, max(team_lane() - step, 0));
    if (team_lane() >= step) inclusive += earlier;
  }
  if (team_lane() == kTeamSize - 1) team_totals[team_index()] = inclusive;
  __syncthreads();
  Range sums{inclusive - value, 0};
  FMHA_UNROLL
  for (int team = 0; team < C::kTeams; ++team) {
    if (team < team_index()) sums.begin += team_totals[team];
    sums.end += team_totals[team];
  }
  return sums;
}

// The sequences whose lengths this thread reads for `first_piece`.
template <class C>
FMHA_DEVICE Range sequences_to_read(const Params& p, int worker) {
  if (p.splits || p.sequences == 1) {
    const int index = p.by_splits.quotient(worker);
    return {index, index + 1};
  }
  const int each = ceil_div(p.sequences, C::kThreads), first = threadIdx.x * each;
  return {min(first, p.sequences - 1), first < p.sequences ? min(first + each, p.sequences) : 0};
}

// The caller has read `own`, the first of `read`.
template <class C>
FMHA_DEVICE Piece first_piece(const Params& p, int worker, Range read, Sequence own) {
  int count = tile_count<C>(p, own);
  if (p.splits || p.sequences == 1) {  // The cuts depend on this sequence alone, as do its bits.
    const int splits = p.by_splits.value, each = p.by_splits.quotient(count + splits - 1);
    return Piece::alone(own, count, each, own.index * splits, worker);
  }

  __shared__ int team_costs[C::kTeams], team_workers[C::kTeams];
  __shared__ Piece found;
  int cost = read.size() ? count + kSequenceCost : 0;
  FMHA_NO_UNROLL
  for (int index = read.begin + 1; index < read.end; ++index) {
    cost += tile_count<C>(p, read_sequence(p, index)) + kSequenceCost;
  }
  auto [offset, total] = prefix_and_total<C>(cost, team_costs);
  // Nothing follows the last sequence.
  const int share = p.by_workers.quotient(total - kSequenceCost + p.workers - 1);

  if (p.sequences <= min(p.workers, C::kThreads)) {
    constexpr float kRoundingError = 0x1p-8f;
    const float part = __fdividef(count, total - p.sequences * kSequenceCost);
    const int each = ceil_div(count, max(static_cast<int>(part * p.workers + kRoundingError), 1));
    const bool is_slower = each > share + kSequenceCost;
    const int wanted = !read.size() ? 0 : is_slower ? p.workers + 1 : ceil_div(count, each);
    const auto [first, all] = prefix_and_total<C>(wanted, team_workers);
    if (all <= p.workers) {
      if (worker >= all) return {};
      if (first <= worker && worker < first + wanted) {
        found = Piece::alone(own, count, each, first, worker);
      }
      __syncthreads();
      return found;
    }
  }

  const int begin = worker * share;
  if (begin >= total) return {};
  if (offset <= begin && begin < offset + cost) {
    while (offset + count + kSequenceCost <= begin && own.index + 1 < read.end) {
      offset += count + kSequenceCost;
      own = read_sequence(p, own.index + 1);
      count = tile_count<C>(p, own);
    }
    found = Piece::on_line(own, count, offset, share, worker);
  }
  __syncthreads();
  return found;
}

}  // namespace fmha::decoder
