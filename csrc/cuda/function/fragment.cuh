// The unit's score function on one fragment. Rows are queries or, if kTransposed, keys.
//
// A lane holds 2 rows, kPerRow columns and kPerRow + 2 diagonals. Each part of the function is
// evaluated once for each of those that it depends on.
#pragma once

#include "cuda/common/sequence.cuh"
#include "cuda/function/shares.cuh"

namespace fmha::function {

// With kEarly, construct it while the product runs: it then does all that needs no score.
template <class F, int kColumns, bool kTransposed, bool kEarly>
class OnFragment {
  using Scores = Fragment<kColumns>;
  static constexpr int kPerRow = Scores::kPerRow;
  static constexpr int kQueries = kTransposed ? kColumns : kFragmentRows;
  static constexpr int kKeys = kTransposed ? kFragmentRows : kColumns;

  const F& function_;
  const Site& site_;
  const int head_;
  int query_, key_;  // The fragment's first, as the function counts them.
  typename F::Once once_;
  typename F::OfQuery of_query_[kTransposed ? kPerRow : 2];
  typename F::OfKey of_key_[kTransposed ? 2 : kPerRow];
  typename F::OfDiagonal of_diagonal_[kPerRow + 2];

 public:
  FMHA_DEVICE OnFragment(Sequences call, const Site& site, int row, int column)
      : function_(call.buffers.function),
        site_(site),
        head_(site.flat_head(call.problem)),
        query_(kTransposed ? column : row),
        key_((kTransposed ? row : column) + site.sequence.dropped_keys) {
    if constexpr (kEarly) prepare_by_place([] {});
  }

  // From products to scores.
  FMHA_DEVICE void apply(Scores& scores) {
    const auto evaluate = [&] {
      for_each([&](int r, int i) { scores.at(r, i) = function_.score(point(r, i, scores)); });
    };
    kEarly ? evaluate() : prepare_by_place(evaluate);
    // A backward does not mask the queries that pad a tile, and the function may be NaN there.
    const int queries = site_.sequence.queries.length;
    if (F::kIsBackward && FMHA_RARELY(query_ + kQueries > queries)) {
      for_each([&](int r, int i) {
        if (position(r, i).query() >= queries) scores.at(r, i) = -kInfinity;
      });
    }
  }

  // From the gradient of the scores to that of the scaled products. With `adds_shares`, it also
  // adds to the gradients of the captured tensors.
  FMHA_DEVICE void undo(Scores& products, Scores& gradients, bool adds_shares) {
    if constexpr (F::kHasSlope || F::kHasShares) {
      // Hidden from the compiler, which would else keep all that `apply` found in registers.
      query_ = warp_uniform(query_), key_ = warp_uniform(key_);
      prepare</*kInside=*/false>();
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

  FMHA_DEVICE Position position(Cell first, Cell step = {}) const {
    if constexpr (kTransposed)
      return {query_ + first.column, key_ + first.row, step.column, step.row};
    return {query_ + first.row, key_ + first.column, step.row, step.column};
  }

  FMHA_DEVICE Position position(int r, int i) const {
    return position({lane_row(), lane_column()}, {8 * r, i / 2 * 8 + i % 2});
  }

  FMHA_DEVICE typename F::Point point(int r, int i, Scores& products) const {
    return {once_,
            of_query_[kTransposed ? i : r],
            of_key_[kTransposed ? r : i],
            of_diagonal_[diagonal_of(r, i)],
            position(r, i).query(),
            position(r, i).key(),
            products.at(r, i)};
  }

  // Inside its sequence, a fragment reads a run of a tensor with one address and no limit.
  template <class Then>
  FMHA_DEVICE void prepare_by_place(Then then) {
    const Sequence& sequence = site_.sequence;
    const bool is_inside = (query_ + kQueries <= sequence.queries.length) & (key_ >= 0) &
                           (key_ + kKeys <= sequence.dropped_keys + sequence.keys.length);
    if (F::kReadsRuns && !FMHA_RARELY(!__all_sync(kAllLanes, is_inside))) {
      prepare</*kInside=*/true>();
      then();
    } else {
      prepare</*kInside=*/false>();
      then();
      // Else the compiler moves the loads of both ways to where those meet, with an address each.
      if constexpr (F::kReadsRuns) __syncwarp();
    }
  }

  template <bool kInside>
  FMHA_DEVICE void prepare() {
    once_ = function_.once(site_.sequence.index, head_);
    FMHA_UNROLL
    for (int n = 0; n < (kTransposed ? kPerRow : 2); ++n) {
      of_query_[n] = function_.template of_query<kInside>(once_, position(n, n));
    }
    FMHA_UNROLL
    for (int n = 0; n < (kTransposed ? 2 : kPerRow); ++n) {
      of_key_[n] = function_.template of_key<kInside>(once_, position(n, n));
    }
    // Each at its first cell, which is inside the sequence if any of its cells is.
    FMHA_UNROLL
    for (int n = 0; n < kPerRow + 2; ++n) {
      const Position first = n < 2 ? position(1, n) : position(0, n - 2);
      of_diagonal_[n] = function_.template of_diagonal<kInside>(once_, first);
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
      using Function = OnFragment<F, kWidth, kTransposed, /*kEarly=*/false>;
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
