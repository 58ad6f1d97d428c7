// Which scores are visible, for whole tiles and for single elements.
//
// A mask answers three questions: which tiles a block visits (`tiles`), whether a fragment needs
// masking at all (`unmasked`), and which of a lane's elements stay (`keep_bits`). sparse_mask.cuh
// is another source of the same answers; `hide` does not care where its bits come from.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/sequence.cuh"

namespace fmha {

// The tiles of kTile that hold any of `positions`, which are not negative.
template <int kTile>
FMHA_DEVICE Range tiles_over(Range positions) {
  if (positions.empty()) return {0, 0};
  return {positions.begin / kTile, ceil_div(positions.end, kTile)};
}

// A word with the bits from `begin` up to `end` set. Either may lie outside the word.
FMHA_DEVICE uint32_t bits_between(int begin, int end) {
  return __funnelshift_lc(~0u, 0u, max(end, 0)) & ~__funnelshift_lc(~0u, 0u, max(begin, 0));
}

// Bit i of a row says that the lane's i-th value in that row is visible.
template <int kColumns>
struct KeepBits {
  static constexpr int kWords = ceil_div(Fragment<kColumns>::kPerRow, 32);
  uint32_t rows[2][kWords];

  FMHA_DEVICE static KeepBits all() {
    KeepBits keep;
    FMHA_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) keep.rows[i % 2][i / 2] = ~0u;
    return keep;
  }

  // In any lane of the warp. Spare bits may count.
  FMHA_DEVICE bool any() const {
    uint32_t bits = 0;
    FMHA_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) bits |= rows[i % 2][i / 2];
    return __any_sync(kAllLanes, bits != 0);
  }

  // In all lanes together.
  FMHA_DEVICE int count_hidden() const {
    static_assert(kWords == 1);
    constexpr uint32_t kUsed = ~0u >> (32 - Fragment<kColumns>::kPerRow);
    return __reduce_add_sync(kAllLanes, __popc(~rows[0][0] & kUsed) + __popc(~rows[1][0] & kUsed));
  }

  FMHA_DEVICE void operator&=(const KeepBits& other) {
    FMHA_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) rows[i % 2][i / 2] &= other.rows[i % 2][i / 2];
  }
};

// How many of this lane's values in a row lie left of `column`.
FMHA_DEVICE int values_before(int column) {
  return (column >> 3) * 2 + clamp((column & 7) - lane_column(), 0, 2);
}

// For a lane whose two rows see these columns of a fragment, which they may overhang.
template <int kColumns>
FMHA_DEVICE KeepBits<kColumns> keep_columns(Range upper, Range lower) {
  KeepBits<kColumns> keep;
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Range seen = r ? lower : upper;
    const int begin = values_before(clamp(seen.begin, 0, kColumns));
    const int end = values_before(clamp(seen.end, 0, kColumns));
    FMHA_UNROLL
    for (int word = 0; word < keep.kWords; ++word) {
      keep.rows[r][word] = bits_between(begin - 32 * word, end - 32 * word);
    }
  }
  return keep;
}

// Tests of constant bits compile to one instruction for seven predicates.
template <int kColumns>
FMHA_DEVICE void hide(Fragment<kColumns>& scores, const KeepBits<kColumns>& keep, float hidden) {
  FMHA_UNROLL
  for (int row = 0; row < 2; ++row) {
    FMHA_UNROLL
    for (int i = 0; i < scores.kPerRow; ++i) {
      if (!(keep.rows[row][i / 32] & (1u << i % 32))) scores.at(row, i) = hidden;
    }
  }
}

// Row r sees the columns from `r + low` up to `r + high`, among the sequence's `columns`. Rows are
// queries and columns keys, or the reverse once transposed.
struct BandMask {
  int low;
  int high;
  int columns;

  // Beyond any length that the op accepts, yet safe to add to one.
  static constexpr int kUnbounded = 1 << 30;

  FMHA_DEVICE static BandMask of(const fmha_problem& problem, const Sequence& sequence) {
    if (sequence.broken) return {kUnbounded, -kUnbounded, sequence.keys.length};
    const int diagonal = problem.bottom_right ? sequence.keys.length - sequence.queries.length : 0;
    return {problem.window_left < 0 ? -kUnbounded : diagonal - problem.window_left,
            problem.window_right < 0 ? kUnbounded : diagonal + problem.window_right + 1,
            sequence.keys.length};
  }

  FMHA_DEVICE BandMask transposed(int rows) const { return {1 - high, 1 - low, rows}; }

  // The columns that any of `rows` sees.
  FMHA_DEVICE Range seen(Range rows) const {
    return {max(rows.begin + low, 0), min(rows.end - 1 + high, columns)};
  }

  // The tiles of kTile columns in which any of `rows` sees anything.
  template <int kTile>
  FMHA_DEVICE Range tiles(Range rows) const {
    return tiles_over<kTile>(seen(rows));
  }

  // The first columns of the fragments, kColumns wide from `row`, that need no masking.
  template <int kColumns>
  FMHA_DEVICE Range unmasked(int row) const {
    return {row + kFragmentRows - 1 + low, min(row + high, columns) - kColumns + 1};
  }

  template <int kColumns>
  FMHA_DEVICE KeepBits<kColumns> keep_bits(int row, int column) const {
    const auto seen_by = [&](int own_row) {
      return Range{own_row + low - column, min(own_row + high, columns) - column};
    };
    return keep_columns<kColumns>(seen_by(row + lane_row()), seen_by(row + lane_row() + 8));
  }
};

FMHA_DEVICE Range keys_in_band(const fmha_problem& problem, const Sequence& sequence) {
  const int queries = sequence.queries.length;
  return keys_in_band(problem, {0, queries}, queries, sequence.keys.length);
}

}  // namespace fmha
