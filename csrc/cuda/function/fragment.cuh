// The unit's score function on one fragment. Rows are queries or, if kTransposed, keys.
//
// A lane holds 2 rows, kPerRow columns and kPerRow + 2 diagonals. Each part of the function is
// evaluated once for each of those that it depends on. But eight lanes have the same column, and
// about as many the same diagonal. So the lanes divide a costly part among them, and then fetch
// what they need from each other.
#pragma once

#include "cuda/common/sequence.cuh"
#include "cuda/function/shares.cuh"

namespace fmha::function {

template <class Part>
FMHA_DEVICE Part from_lane(Part part, int lane) {
  uint32_t words[ceil_div(sizeof(Part), 4)] = {};
  memcpy(words, &part, sizeof(Part));
  FMHA_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  memcpy(&part, words, sizeof(Part));
  return part;
}

// Construct it while the product runs: it then starts its loads.
template <class F, int kColumns, bool kTransposed>
class OnFragment {
  using Scores = Fragment<kColumns>;
  using OfRow = std::conditional_t<kTransposed, typename F::OfKey, typename F::OfQuery>;
  using OfColumn = std::conditional_t<kTransposed, typename F::OfQuery, typename F::OfKey>;
  using OfDiagonal = typename F::OfDiagonal;
  static constexpr int kPerRow = Scores::kPerRow;
  static constexpr int kQueries = kTransposed ? kColumns : kFragmentRows;
  // An 8 x 8 block has 15 diagonals, so the warp has a lane for each of three neighbouring blocks'.
  static constexpr int kBlocksAtOnce = 3;

  const F& function_;
  const Site& site_;
  const int head_;
  int query_, key_;  // The fragment's first, as the function counts them.
  typename F::Once once_;
  typename OfRow::Loaded of_row_[2];
  // What this lane evaluates for the warp.
  typename OfColumn::Loaded dealt_columns_[ceil_div(kColumns, kWarpSize)];
  typename OfDiagonal::Loaded dealt_diagonals_[ceil_div(kColumns / 8 + 1, kBlocksAtOnce)];
  OfColumn of_column_[kPerRow];
  OfDiagonal of_diagonal_[kPerRow + 2];

 public:
  FMHA_DEVICE OnFragment(Sequences call, const Site& site, int row, int column)
      : function_(call.buffers.function),
        site_(site),
        head_(site.flat_head(call.problem)),
        query_(kTransposed ? column : row),
        key_((kTransposed ? row : column) + site.sequence.dropped_keys) {
    start();
  }

  // From products to scores.
  FMHA_DEVICE void apply(Scores& scores) {
    for_each([&](int r, int i) {
      if (r == 0) gather(i);
      scores.at(r, i) = function_.score(point(r, i, scores));
    });
    // A backward does not mask the queries that pad a tile, and the function may be NaN there.
    const int queries = site_.sequence.queries.length;
    if (F::kIsBackward && FMHA_RARELY(query_ + kQueries > queries)) {
      for_each([&](int r, int i) {
        if (position(r, i).query >= queries) scores.at(r, i) = -kInfinity;
      });
    }
  }

  // From the gradient of the scores to that of the scaled products. With `adds_shares`, it also
  // adds to the gradients of the captured tensors.
  FMHA_DEVICE void undo(Scores& products, Scores& gradients, bool adds_shares) {
    if constexpr (F::kHasSlope || F::kHasShares) {
      // Hidden from the compiler, which would else keep all that `apply` found in registers.
      query_ = warp_uniform(query_), key_ = warp_uniform(key_);
      start();
      FMHA_UNROLL
      for (int i = 0; i < F::kRatesReadParts * kPerRow; ++i) gather(i);
    }
    if (F::kHasShares && adds_shares) {
      F::for_each_share([&](auto share) { add_share(share, products, gradients); });
      __syncwarp();
    }
    if constexpr (F::kHasSlope) {
      for_each([&](int r, int i) {
        gradients.at(r, i) = times(gradients.at(r, i), function_.slope(point(r, i, products)));
      });
    }
  }

 private:
  // Columns go first, so that what belongs to one is soon done with.
  template <class Visit>
  FMHA_DEVICE static void for_each(Visit visit) {
    FMHA_UNROLL
    for (int n = 0; n < Scores::kSize; ++n) visit(n / 2 % 2, n / 4 * 2 + n % 2);
  }

  // The factor may be NaN where a score is hidden.
  FMHA_DEVICE static float times(float gradient, float factor) {
    return gradient == 0.f ? gradient : gradient * factor;
  }

  FMHA_DEVICE Position position(Cell cell) const {
    if constexpr (kTransposed) return {query_ + cell.column, key_ + cell.row};
    return {query_ + cell.row, key_ + cell.column};
  }

  FMHA_DEVICE Position position(int r, int i) const {
    return position({lane_row() + 8 * r, lane_column() + i / 2 * 8 + i % 2});
  }

  FMHA_DEVICE typename F::Point point(int r, int i, Scores& products) const {
    const OfRow of_row = OfRow::of(of_row_[r]);
    const OfDiagonal& of_diagonal = of_diagonal_[diagonal_of(r, i)];
    if constexpr (kTransposed) {
      return {once_, of_column_[i], of_row, of_diagonal, position(r, i), products.at(r, i)};
    } else {
      return {once_, of_row, of_column_[i], of_diagonal, position(r, i), products.at(r, i)};
    }
  }

  template <class Part>
  FMHA_DEVICE typename Part::Loaded evaluate(Position at) const {
    return function_.part(Part{}, once_, at);
  }

  // A diagonal is evaluated at its first cell, which is inside the sequence if any of its cells is.
  FMHA_DEVICE void start() {
    once_ = function_.once(site_.sequence.index, head_);
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) of_row_[r] = evaluate<OfRow>(position(r, 0));
    FMHA_UNROLL
    for (int n = 0; n < OfColumn::kIsCostly * ceil_div(kColumns, kWarpSize); ++n) {
      dealt_columns_[n] = evaluate<OfColumn>(position({0, n * kWarpSize + lane_index()}));
    }
    FMHA_UNROLL
    for (int n = 0; n < OfDiagonal::kIsCostly * ceil_div(kColumns / 8 + 1, kBlocksAtOnce); ++n) {
      const int diagonal = n * kBlocksAtOnce * 8 + lane_index() - (kFragmentRows - 1);
      const Cell first = n == 0 ? Cell{max(-diagonal, 0), max(diagonal, 0)} : Cell{0, diagonal};
      dealt_diagonals_[n] = evaluate<OfDiagonal>(position(first));
    }
  }

  // What the lane's i-th column needs beyond those before it.
  FMHA_DEVICE void gather(int i) {
    if constexpr (OfColumn::kIsCostly) {
      const int lane = i / 2 % 4 * 8 + lane_column() + i % 2;
      of_column_[i] = from_lane(OfColumn::of(dealt_columns_[i / 8]), lane);
    } else {
      of_column_[i] = OfColumn::of(evaluate<OfColumn>(position(0, i)));
    }
    if (i < 2) gather_diagonal(1, i);
    gather_diagonal(0, i);
  }

  FMHA_DEVICE void gather_diagonal(int r, int i) {
    const int n = diagonal_of(r, i), block = n / 2;
    if constexpr (OfDiagonal::kIsCostly) {
      const int lane = block % kBlocksAtOnce * 8 + lane_column() + n % 2 - lane_row() + 7;
      of_diagonal_[n] = from_lane(OfDiagonal::of(dealt_diagonals_[block / kBlocksAtOnce]), lane);
    } else {
      of_diagonal_[n] = OfDiagonal::of(evaluate<OfDiagonal>(position(r, i)));
    }
  }

  // Terms are summed along whatever their place does not depend on.
  template <class Share>
  FMHA_DEVICE void add_share(Share share, Scores& products, Scores& gradients) const {
    constexpr Varies kRows = kTransposed ? Varies::kKey : Varies::kQuery;
    const auto term = [&](int r, int i) {
      const float gradient = gradients.at(r, i);
      if constexpr (!Share::kHasFactor) return gradient;
      return times(gradient, function_.factor(share, point(r, i, products)));
    };
    const auto add_at = [&](Position at, float product, float sum) {
      add_to_gradient<Share::kIsScattered>(function_, function_.place(share, once_, at, product),
                                           sum);
    };
    const auto add = [&](Cell cell, float sum) { add_at(position(cell), 0.f, sum); };
    if constexpr (Share::kPlace == Varies::kNothing) {
      sum_all<kPerRow>(term, add);
    } else if constexpr (Share::kPlace == kRows) {
      sum_rows<kPerRow>(term, add);
    } else if constexpr (Share::kPlace < Varies::kDiagonal) {
      sum_columns<kPerRow>(term, add);
    } else if constexpr (Share::kPlace == Varies::kDiagonal) {
      sum_diagonals<kPerRow>(term, add);
    } else {
      for_each([&](int r, int i) { add_at(position(r, i), products.at(r, i), term(r, i)); });
    }
  }
};

// The same for a long function, in a loop over a few columns at a time. Unrolled, it would take
// minutes to compile. The loop indexes copies of the fragments, which thus lie in local memory.
template <class F, int kColumns, bool kTransposed>
class InPieces {
  using Scores = Fragment<kColumns>;
  static constexpr int kWidth = kColumns % 16 == 0 ? 16 : 8;
  using Piece = Fragment<kWidth>;

  Sequences call_;
  const Site& site_;
  int row_, column_;

 public:
  FMHA_DEVICE InPieces(Sequences call, const Site& site, int row, int column)
      : call_(call), site_(site), row_(row), column_(column) {}

  FMHA_DEVICE void apply(Scores& scores) const {
    change(scores, scores, [](auto function, Piece& own, Piece&) { function.apply(own); });
  }

  FMHA_DEVICE void undo(Scores& products, Scores& gradients, bool adds_shares) const {
    if constexpr (F::kHasSlope || F::kHasShares) {
      change(gradients, products, [&](auto function, Piece& own, Piece& own_products) {
        function.undo(own_products, own, adds_shares);
      });
    }
  }

 private:
  template <class Visit>
  FMHA_DEVICE void change(Scores& changed, const Scores& read, Visit visit) const {
    constexpr int kPieces = kColumns / kWidth;
    Piece results[kPieces], inputs[kPieces];
    FMHA_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      results[i / Piece::kSize].values[i % Piece::kSize] = changed.values[i];
      inputs[i / Piece::kSize].values[i % Piece::kSize] = read.values[i];
    }
    FMHA_NO_UNROLL
    for (int n = 0; n < kPieces; ++n) {
      using Function = OnFragment<F, kWidth, kTransposed>;
      visit(Function(call_, site_, row_, column_ + n * kWidth), results[n], inputs[n]);
    }
    FMHA_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      changed.values[i] = results[i / Piece::kSize].values[i % Piece::kSize];
    }
  }
};

// `total` is the peak and the sum of the weights of some of a query's keys.
template <class Call>
FMHA_DEVICE void raise_max_score(Call call, const Site& site, int query, float2 total) {
  float* const entry = call.buffers.function.max_scores + site.lse_index(call.problem, query);
  // A search passes over NaN, which shows in the sum. An infinite peak makes that NaN too.
  const bool is_nan = site.sequence.broken || (total.y != total.y && total.x != kInfinity);
  const int bits = is_nan ? INT32_MAX : __float_as_int(total.x);
  // Floats are ordered as integers, but in reverse where the sign is set.
  if (bits >= 0) {
    atomicMax(reinterpret_cast<int*>(entry), bits);
  } else {
    atomicMin(reinterpret_cast<unsigned*>(entry), unsigned(bits));
  }
}

}  // namespace fmha::function
