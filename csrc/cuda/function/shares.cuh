// Sums a fragment's terms within the warp, for the gradient of a score function's tensors.
//
// Each `sum_` function takes `term(r, i)` for the lane's values. All lanes then call
// `add(cell, sum)` together, with the first cell of what they have summed, or with a sum of 0.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmha::function {

// Of a fragment.
struct Cell {
  int row, column;
};

// Among the lane's own. The value eight rows down and eight columns on has the same.
FMHA_HOST_DEVICE constexpr int diagonal_of(int r, int i) { return i + 2 - 2 * r; }

FMHA_DEVICE float warp_sum(float value) {
  FMHA_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// Adds to one address take turns. So blocks spread theirs over copies of a small gradient, and a
// warp whose lanes have one place adds once.
template <bool kIsScattered, class Function, class Place>
FMHA_DEVICE void add_to_gradient(const Function& function, Place place, float sum) {
  // A row that is NaN has terms beyond its sequence too.
  bool adds = sum != 0.f && uint64_t(place) < uint64_t(function.gradient_length);
  if constexpr (kIsScattered) {
    const int leader = max(__ffs(__ballot_sync(kAllLanes, adds)) - 1, 0);
    const Place common = __shfl_sync(kAllLanes, place, leader);
    if (__all_sync(kAllLanes, !adds || place == common)) {
      sum = warp_sum(adds ? sum : 0.f);
      adds &= lane_index() == leader;
    }
  }
  const int64_t copy = (blockIdx.x & function.last_copy) * function.gradient_length;
  if (adds) atomicAdd(function.dcaptured + copy + place, sum);
}

// Two partners each keep half of their sums, the odd ones in the `upper`, and take the other's.
template <int kCount>
FMHA_DEVICE void halve(float (&halves)[(kCount + 1) / 2], const float (&sums)[kCount], int partner,
                       bool upper) {
  FMHA_UNROLL
  for (int n = 0; n < kCount; n += 2) {
    const float even = sums[n], odd = n + 1 < kCount ? sums[n + 1] : 0.f;
    halves[n / 2] = (upper ? odd : even) + __shfl_sync(kAllLanes, upper ? even : odd, partner);
  }
}

template <int kPerRow, class Term>
FMHA_DEVICE float lane_sum(Term term, int r) {
  float sum = term(r, 0);
  FMHA_UNROLL
  for (int i = 1; i < kPerRow; ++i) sum += term(r, i);
  return sum;
}

template <int kPerRow, class Term, class Add>
FMHA_DEVICE void sum_all(Term term, Add add) {
  const float sum = warp_sum(lane_sum<kPerRow>(term, 0) + lane_sum<kPerRow>(term, 1));
  add(Cell{}, lane_index() == 0 ? sum : 0.f);
}

template <int kPerRow, class Term, class Add>
FMHA_DEVICE void sum_rows(Term term, Add add) {
  const int lane = lane_index();
  float own[1];
  halve<2>(own, {lane_sum<kPerRow>(term, 0), lane_sum<kPerRow>(term, 1)}, lane ^ 1, lane & 1);
  const float sum = own[0] + __shfl_xor_sync(kAllLanes, own[0], 2);
  add(Cell{lane_row() + lane % 2 * 8, 0}, lane & 2 ? 0.f : sum);
}

template <int kPerRow, class Term, class Add>
FMHA_DEVICE void sum_columns(Term term, Add add) {
  const int lane = lane_index();
  float sums[kPerRow], halves[kPerRow / 2], quarters[ceil_div(kPerRow, 4)],
      own[ceil_div(kPerRow, 8)];
  FMHA_UNROLL
  for (int i = 0; i < kPerRow; ++i) sums[i] = term(0, i) + term(1, i);
  halve(halves, sums, lane ^ 4, lane & 4);
  halve(quarters, halves, lane ^ 8, lane & 8);
  halve(own, quarters, lane ^ 16, lane & 16);
  FMHA_UNROLL
  for (int n = 0; n < ceil_div(kPerRow, 8); ++n) {
    const int i = 8 * n + lane_row();
    add(Cell{0, lane_column() + i / 2 * 8 + i % 2}, own[n]);
  }
}

// A diagonal is a column less a row. Those of a lane have two remainders by 8, one for its even
// values and one for its odd ones, and eight lanes have each remainder.
template <int kPerRow, class Term, class Add>
FMHA_DEVICE void sum_diagonals(Term term, Add add) {
  constexpr int kCount = kPerRow / 2 + 2;
  const int row = lane_row(), column = lane_column();
  const auto lane_at = [](int row, int column) { return row * 4 + (column & 7) / 2; };
  const auto of_diagonal = [&](int n) {  // As `diagonal_of` counts them.
    if (n < 0 || n >= kPerRow + 2) return 0.f;
    return n < 2 ? term(1, n) : n < kPerRow ? term(0, n - 2) + term(1, n) : term(0, n - 2);
  };
  // Of the diagonal 8 * (n - 2) + the remainder.
  const auto aligned = [&](int n, int odd) {
    return column + odd < row ? of_diagonal(2 * n + odd) : of_diagonal(2 * n - 2 + odd);
  };

  // A lane keeps its even remainder, and takes that from a neighbouring row's odd values.
  float sums[kCount], halves[ceil_div(kCount, 2)], own[ceil_div(kCount, 4)];
  const int neighbour = lane_at(row ^ 1, column - row % 2 * 2);
  FMHA_UNROLL
  for (int n = 0; n < kCount; ++n) {
    sums[n] = aligned(n, 0) + __shfl_sync(kAllLanes, aligned(n, 1), neighbour);
  }
  halve(halves, sums, lane_at(row ^ 2, column + (row ^ 2) - row), row & 2);
  halve(own, halves, lane_at(row ^ 4, column ^ 4), row & 4);
  FMHA_UNROLL
  for (int n = 0; n < ceil_div(kCount, 4); ++n) {
    const int diagonal = 8 * (4 * n + row / 2 - 2) + ((column - row) & 7);
    add(Cell{max(-diagonal, 0), max(diagonal, 0)}, own[n]);
  }
}

}  // namespace fmha::function
