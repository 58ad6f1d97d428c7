// Everything between a warp's products: scores, their mask, probabilities and their gradients.
//
// In this family the rows of a fragment are always queries. A configuration C gives Element,
// kScores (a ScoreKind), kSparse and kDropout.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/row_terms.cuh"
#include "cuda/common/store.cuh"
#include "cuda/sm80/product.cuh"

namespace fmha::sm80 {

FMHA_DEVICE const RowTerms* row_terms_of(Sequences call, const Site& site) {
  return reinterpret_cast<const RowTerms*>(call.buffers.row_terms) +
         site.lse_index(call.problem, 0);
}

// For the whole block: starts copying the terms of a tile, of whose rows `rows` exist.
template <int kThreads, int kRows>
FMHA_DEVICE void fill_row_terms(RowTerms (&to)[kRows], const RowTerms* from, int rows) {
  static_assert(kRows <= kThreads && sizeof(RowTerms) == kCopyBytes);
  const int row = threadIdx.x;
  if (row < kRows) copy_async(shared_address(to + row), from + row, row < rows);
}

template <class C, class Grid>
class WarpScores : public Sums<Grid> {
  using Element = typename C::Element;
  static constexpr int kWidth = Grid::kWidth, kFragments = Grid::kFragments;
  using Sums<Grid>::fragments;

  Sequences call_;
  const Site& site_;
  int row_;
  int column_;
  Sums<Grid> kept_;  // For `undo`: the derivative of softcap, or the products under a function.
  RowTerms terms_[kFragments][2];

 public:
  static constexpr bool kNatural = C::kScores != kPlain;

  // For kStagedBias: the caller loads this, from wherever it keeps the bias.
  RegisterOperand<__half, kFragments, kWidth> bias;

  // The tile starts at `query` and `key` of the sequence.
  FMHA_DEVICE WarpScores(Sequences call, const Site& site, int query, int key, int warp,
                         Start start = Start::kZero)
      : Sums<Grid>(start),
        call_(call),
        site_(site),
        row_(query + Grid::row(warp)),
        column_(key + Grid::column(warp)) {}

  // Starts reading an aligned 16-bit bias. Call it before the product, and `spread_bias` after.
  FMHA_DEVICE void fetch_bias() {
    if constexpr (C::kScores == kStagedBias) {
      const Sequence& sequence = site_.sequence;
      const int column = column_ + lane_index() % 4 * 8;
      const Element* const first = static_cast<const Element*>(call_.buffers.bias) +
                                   site_.offset(call_.problem.bias) + column;
      for_each_bias_piece([&](int f, int r, int group) {
        const int row = row_ + f * kFragmentRows + 8 * r + lane_row();
        const uint4* const piece =
            reinterpret_cast<const uint4*>(first + row * call_.problem.bias.row + group * 32);
        const bool present =
            row < sequence.queries.length && column + group * 32 < sequence.keys.length;
        const uint4 loaded = present ? __ldg(piece) : uint4{};
        const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) bias.fragments[f].words[8 * group + 2 * i + r] = words[i];
      });
    }
  }

  FMHA_DEVICE void spread_bias() {
    if constexpr (C::kScores == kStagedBias) {
      for_each_bias_piece([&](int f, int r, int group) {
        uint32_t* const own = bias.fragments[f].words + 8 * group + r;
        uint32_t words[] = {own[0], own[2], own[4], own[6]};
        transpose_in_quad(words);
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) own[2 * i] = words[i];
      });
    }
  }

  // Turns products into scores.
  FMHA_DEVICE void modify() {
    FMHA_UNROLL
    for (int f = 0; f < kFragments; ++f) modify(f);
  }

  // Then hides some. `partial`: the sparse mask may hide any.
  FMHA_DEVICE void mask(bool partial) {
    const BandMask band = BandMask::of(call_.problem, site_.sequence);
    const Range clear = intersect(band.unmasked<kWidth>(row_),
                                  band.unmasked<kWidth>(row_ + Grid::kHeight - kFragmentRows));
    partial &= C::kSparse;
    if (!partial && clear.contains(column_)) return;
    FMHA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const int row = row_ + f * kFragmentRows;
      KeepBits<kWidth> keep = band.keep_bits<kWidth>(row, column_);
      if constexpr (C::kSparse) {
        if (partial) keep &= SparseMask{call_, site_}.keep_bits<kWidth>(row, column_);
      }
      hide(fragments[f], keep, -kInfinity);
    }
  }

  // For the forward: zeroes the dropped probabilities of fragment `f`.
  FMHA_DEVICE void drop(const Dropout& dropout, int f, Weights<Element, kWidth>& weights) const {
    if constexpr (C::kDropout) {
      dropout.draw<kWidth>(position(f)).for_each([&](int i, bool kept) {
        if constexpr (kIsFloat<Element>) {
          weights.values[i] = kept ? weights.values[i] : 0.f;
        } else {
          weights.words[i / 2] &= kept ? ~0u : 0xffff0000 >> i % 2 * 16;
        }
      });
    }
  }

  // For the backward. `terms` start at the warp's first row.
  FMHA_DEVICE void read_row_terms(const RowTerms* terms) {
    FMHA_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int row = 8 * i + lane_row();
      const bool present = row_ + row < site_.sequence.queries.length;
      terms_[i / 2][i % 2] = present ? terms[row] : RowTerms::of<C::kScores>(-kInfinity, 0.f);
    }
  }

  // For the whole warp: whether `exponentiate` must subtract the offsets before it changes base.
  FMHA_DEVICE bool has_large_offsets() const {
    bool small = true;
    FMHA_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i) {
      const float offset = terms_[i / 2][i % 2].offset;
      small &=
          kNatural ? fabsf(offset) <= kSmallScore<Element> || offset == kInfinity : offset == 0.f;
    }
    return !__all_sync(kAllLanes, small);
  }

  // Makes the offsets small.
  FMHA_DEVICE void subtract_offsets() {
    FMHA_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i) {
      RowTerms& own = terms_[i / 2][i % 2];
      FMHA_UNROLL
      for (int j = 0; j < kWidth / 4; ++j) fragments[i / 2].at(i % 2, j) -= own.offset;
      own.offset = own.log2_divisor * kLn2;
    }
  }

  // Then turns scores into probabilities. kSmall promises small offsets.
  template <bool kSmall = false>
  FMHA_DEVICE void exponentiate() {
    const float factor = kNatural ? kLog2E : call_.problem.scale * kLog2E;
    if (!kNatural && FMHA_RARELY(has_large_offsets())) subtract_offsets();
    FMHA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const RowTerms& own = terms_[f][r];
        const float shift = kNatural && kSmall ? own.offset * kLog2E : own.log2_divisor;
        FMHA_UNROLL
        for (int i = 0; i < kWidth / 4; ++i) {
          float& value = fragments[f].at(r, i);
          value = fast_exp2(fmaf(kNatural && !kSmall ? value - own.offset : value, factor, -shift));
        }
      }
    }
  }

  // Then drops from the probabilities, and turns `products` (dO V^T) into the gradient of the
  // scores. The keep scale of dV is left to the end.
  FMHA_DEVICE void differentiate(Sums<Grid>& products, const Dropout& dropout) {
    FMHA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const auto visit = [&](int i, bool kept) {
        float &probability = fragments[f].values[i], &product = products[f].values[i];
        if constexpr (C::kDropout) product = kept ? product * call_.problem.keep_scale : 0.f;
        product = probability * (product - terms_[f][i / 2 % 2].delta);
        probability = kept ? probability : 0.f;
      };
      if constexpr (C::kDropout) {
        dropout.draw<kWidth>(position(f)).for_each(visit);
      } else {
        FMHA_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) visit(i, true);
      }
    }
  }

  // From there to the gradient of Q K^T, but for the scale, which is left to the end. Of all the
  // times that a kernel visits a score, one `adds_shares` to the gradients of a function's tensors.
  FMHA_DEVICE void undo(Sums<Grid>& gradients, bool adds_shares) {
    if constexpr (has_function(C::kScores)) {
      FMHA_UNROLL
      for (int f = 0; f < kFragments; ++f) function(f).undo(kept_[f], gradients[f], adds_shares);
    } else if constexpr (C::kScores == kCapped) {
      FMHA_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        FMHA_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) gradients[f].values[i] *= kept_[f].values[i];
      }
    }
  }

 private:
  // A lane reads 16 bytes of a row, so that a quad covers a group of 32 columns.
  template <class Visit>
  FMHA_DEVICE static void for_each_bias_piece(Visit visit) {
    static_assert(kWidth % 32 == 0 && !kIsFloat<Element>);
    constexpr int kGroups = kWidth / 32;
    FMHA_UNROLL
    for (int i = 0; i < kFragments * 2 * kGroups; ++i) {
      visit(i / kGroups / 2, i / kGroups % 2, i % kGroups);
    }
  }

  FMHA_DEVICE FragmentFunction<kWidth, /*kTransposed=*/false> function(int f) const {
    return {call_, site_, row_ + f * kFragmentRows, column_};
  }

  FMHA_DEVICE void modify(int f) {
    const fmha_problem& problem = call_.problem;
    if constexpr (C::kScores == kStagedBias) {
      scale_and_add<Element>(fragments[f], problem.scale, bias.fragments[f]);
    } else if constexpr (has_function(C::kScores)) {
      kept_[f] = fragments[f];
      function(f).apply(fragments[f]);
      if constexpr (has_terms(C::kScores)) {
        const ScoreTerms<Element, kWidth> terms(call_, site_, row_ + f * kFragmentRows, column_);
        terms.scale_and_add(fragments[f], 1.f);
      }
    } else if constexpr (kNatural) {
      const ScoreTerms<Element, kWidth> terms(call_, site_, row_ + f * kFragmentRows, column_);
      if constexpr (C::kScores == kCapped) {
        squash<Element>(fragments[f], problem);
        FMHA_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) {
          kept_[f].values[i] = fmaf(-fragments[f].values[i], fragments[f].values[i], 1.f);
        }
      }
      terms.scale_and_add(fragments[f], C::kScores == kCapped ? problem.softcap : problem.scale);
    }
  }

  FMHA_DEVICE ScorePosition position(int f) const {
    return {site_.sequence.index, site_.flat_head(call_.problem), row_ + f * kFragmentRows,
            column_};
  }
};

// Stores a warp's share of a tile of probabilities or gradients, as the operand of a next product.
template <class Tile, class Grid>
FMHA_DEVICE void share(Tile& tile, Sums<Grid>& sums, int warp) {
  FMHA_UNROLL
  for (int f = 0; f < Grid::kFragments; ++f) {
    store_weights<Grid::kWidth>(tile, as_weights<typename Tile::Element>(sums[f]),
                                Grid::row(warp) + f * kFragmentRows, Grid::column(warp));
  }
}

}  // namespace fmha::sm80
