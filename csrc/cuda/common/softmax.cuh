// Softmax over a row that arrives one tile at a time.
//
// A row's weights are taken relative to its peak, the largest score so far. Any other reference
// would give the same quotient, but the peak's weight is 1, which 16 bits hold exactly. Where one
// key dominates a row, rounding its weight would add a quarter to the output's error.
//
// Searching a tile for its peak, and rescaling the output, takes a tenth of the forward's time. So
// a warp *coasts* on its old peaks while no single key can matter that much: when its rows are
// flat, or its last tile held nothing. The sums that it takes anyway show whether a tile has an
// outlier after all, and that tile is done again with a search.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/row_totals.cuh"

namespace fmha {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr bool kHasTripleMax = true;
#else
constexpr bool kHasTripleMax = false;
#endif

// How a warp treats its next tile. A search is shorter where no peak is negative.
enum class SoftmaxWay : uint32_t { kCoast, kSearchAboveZero, kSearch, kUndecided };

// The running state of a lane's two rows. Scores are raw products; `log2_scale` is the attention
// scale times log2(e), and positive, so that it commutes with the maximum. With kNatural, scores
// are final and the scale is unused.
template <class Element, int kColumns, bool kNatural = false, bool kMayCoast = true>
class OnlineSoftmax {
  using Scores = Fragment<kColumns>;
  using Way = SoftmaxWay;
  static constexpr bool kPacks = !std::is_same_v<Element, float>;
  // Unnormalised.
  using Probabilities = std::conditional_t<kPacks, PackedFragment<kColumns>, Scores>;

  // The peak's share of a row's squared error is at most keys / sum^2. A row is flat where
  // sum >= kFlatness * sqrt(keys) + kFlatMargin; the margin makes short rows search for longer.
  static constexpr float kFlatness = 1.25f, kFlatMargin = 4.f;
  // Where the mean weight is above this, all fall among a few 16-bit values. Their roundings then
  // do not cancel, and their bias depends on the reference.
  static constexpr float kUniform = 0.9f;
  static constexpr float kOutlier = 160.f;  // Times the row's mean weight.
  // Of a lane's sum for one tile. Peaked rows fall short of their peaks too, and then rise again;
  // only a slope or a mask takes all 16 rows this far down.
  static constexpr float kNegligible = 0x1p-40f;
  static constexpr float kLargestSum = 1 << 14;  // Likewise. Its weights then fit in float16.
  // Deciding whether to coast costs as much as a search. Rows that are not flat after a few tiles
  // seldom become so, and are asked only now and then.
  static constexpr uint32_t kFirstTiles = 4, kPatience = 8;
  static constexpr uint32_t kTooManyTiles = 1 << 30;  // For any sum to look flat.

  float peak_[2];  // -inf until the row has seen a key.
  float sum_[2];   // This lane's part; the quad adds up in `finish`.
  // Of this lane's sum for a tile that it coasts through. Until that is decided, the last tile's.
  float limit_[2];
  // The same in all lanes:
  uint32_t tiles_;   // So far.
  uint32_t hidden_;  // Scores of those, in all rows together.
  Way way_;

 public:
  // What a search leaves for `add`, and for the caller.
  struct Found {
    float factors[2];     // On the output so far.
    float references[2];  // What is still to be subtracted from the scores.
    bool is_ordinary;     // All the warp's peaks are finite and small: see kSmallScore.
  };

  // `rows` of the fragment's 16 are queries. The others look flat, and must not outvote them.
  FMHA_DEVICE void reset(int rows) {
    peak_[0] = peak_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0.f;
    if constexpr (kMayCoast)
      tiles_ = warp_uniform(0 < rows && rows < kFragmentRows ? kTooManyTiles : 0);
    hidden_ = 0;
    way_ = Way::kSearch;
  }

  // So many of the warp's scores in the tile that it is about to add do not count as keys.
  FMHA_DEVICE void discount(int hidden_scores) { hidden_ += hidden_scores; }

  // The way for the next tile. This needs none of its scores, and can fill the wait for them.
  FMHA_DEVICE Way choose() {
    if (FMHA_RARELY(way_ == Way::kUndecided)) way_ = may_coast() ? Way::kCoast : way_to_search();
    return way_;
  }

  // For a warp that coasts. Returns false, in all lanes, if the tile must be searched instead.
  FMHA_DEVICE bool try_add(Scores& scores, float log2_scale, Probabilities& probabilities) {
    float sums[2];
    exponentiate(scores, log2_scale, peak_, probabilities, sums);
    const bool fits = __all_sync(kAllLanes, (sums[0] <= limit_[0]) & (sums[1] <= limit_[1]));
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) sum_[row] += fits ? sums[row] : 0.f;
    ++tiles_;
    return fits;
  }

  // Raises the peaks to a tile's.
  FMHA_DEVICE Found search(Scores& scores, float log2_scale, Way way = Way::kSearch) {
    float peaks[2];
    if (way == Way::kSearchAboveZero) {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) peaks[row] = positive_lane_max(scores, row, peak_[row]);
    } else {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) peaks[row] = lane_max(scores, row, peak_[row]);
    }
    return raise(scores, log2_scale, peaks);
  }

  // The same for warps that share rows. They must agree on the tile's `peaks`, and pool their
  // `sum(row)` before `finish`.
  FMHA_DEVICE Found search(Scores& scores, float log2_scale, float upper, float lower) {
    return raise(scores, log2_scale, {fmaxf(peak_[0], upper), fmaxf(peak_[1], lower)});
  }

  // The same where a hidden score may have become NaN or +inf. If any score is, `hide()` runs
  // first.
  template <class Hide>
  FMHA_DEVICE Found search_or_hide(Scores& scores, float log2_scale, Hide hide) {
    float peaks[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      peaks[row] = lane_max</*kKeepsNan=*/true>(scores, row, peak_[row]);
    }
    return raise(scores, log2_scale, peaks, hide);
  }

  // Adds a tile that has been searched.
  FMHA_DEVICE void add(Scores& scores, const Found& found, float log2_scale,
                       Probabilities& probabilities) {
    exponentiate(scores, log2_scale, found.references, probabilities, limit_);
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) sum_[row] = fmaf(sum_[row], found.factors[row], limit_[row]);
    if constexpr (kMayCoast) {
      ++tiles_;
      const bool is_due =
          (way_ == Way::kCoast) | (tiles_ <= kFirstTiles) | (tiles_ % kPatience == 0);
      const Way search = way_to_search();  // Its vote is free here, and would not be in a branch.
      way_ = found.is_ordinary & is_due ? Way::kUndecided : search;
    }
  }

  // A row that saw no key gets output 0 and LSE -inf. A NaN stays one.
  FMHA_DEVICE RowTotals finish(float scale) const {
    RowTotals totals;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(sum_[row]);
      totals.normalizer[row] = total == 0.f ? 0.f : __fdividef(1.f, total);
      totals.lse[row] = fmaf(peak_[row], kNatural ? 1.f : scale, __logf(total));
    }
    return totals;
  }

  FMHA_DEVICE float& sum(int row) { return sum_[row]; }

  // The peak and the sum of a row, for a merge with those of other keys.
  FMHA_DEVICE float2 piece(int row) const { return {peak_[row], quad_sum(sum_[row])}; }

 private:
  FMHA_DEVICE static float to_base_two(float log2_scale) { return kNatural ? kLog2E : log2_scale; }

  FMHA_DEVICE Way way_to_search() const {
    const int signs = __float_as_int(peak_[0]) | __float_as_int(peak_[1]);
    return kHasTripleMax && __all_sync(kAllLanes, signs >= 0) ? Way::kSearchAboveZero
                                                              : Way::kSearch;
  }

  template <bool kKeepsNan = false>
  FMHA_DEVICE static bool are_small(const float (&peaks)[2], float log2_scale) {
    const float largest =
        larger<kKeepsNan>(fabsf(peaks[0]), fabsf(peaks[1])) * to_base_two(log2_scale);
    return __all_sync(kAllLanes, largest < (kPacks ? kSmallScore<Element> : kInfinity));
  }

  // Takes each lane's new peaks. The vote on those need not wait for the quad's shuffles.
  template <class Hide = std::nullptr_t>
  FMHA_DEVICE Found raise(Scores& scores, float log2_scale, const float (&lane_peaks)[2],
                          Hide hide = nullptr) {
    constexpr bool kMayHide = !std::is_null_pointer_v<Hide>;
    Found found;
    found.is_ordinary = are_small</*kKeepsNan=*/kMayHide>(lane_peaks, log2_scale);
    const float previous[] = {peak_[0], peak_[1]};
    const auto find_factors = [&] {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        found.factors[row] =
            fast_exp2((previous[row] - found.references[row]) * to_base_two(log2_scale));
      }
    };
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      found.references[row] = peak_[row] = quad_max(lane_peaks[row]);
    }
    // Were they found only after the branch, the compiler would leave them to the last, and could
    // not rescale the output between the exponentials.
    find_factors();
    if (FMHA_RARELY(!found.is_ordinary)) {
      if constexpr (kMayHide) {
        if (!__all_sync(kAllLanes, max_or_nan(lane_peaks[0], lane_peaks[1]) < kInfinity)) {
          hide();
          FMHA_UNROLL
          for (int row = 0; row < 2; ++row)
            peak_[row] = quad_max(lane_max(scores, row, previous[row]));
        }
      }
      found.is_ordinary = are_small(peak_, log2_scale);
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        found.references[row] = peak_[row] == -kInfinity ? 0.f : peak_[row];
      }
      find_factors();
      if (!are_small(found.references, log2_scale)) {
        scores.subtract([&](int i) { return found.references[i / 2 % 2]; });
        found.references[0] = found.references[1] = 0.f;
      }
    }
    return found;
  }

  // Sets the limits. A lane's sums stand for those of its quad, since most of the warp decides.
  FMHA_DEVICE bool may_coast() {
    if constexpr (!kPacks) {  // No weight is rounded.
      limit_[0] = limit_[1] = kLargestSum;
      return true;
    }
    const bool is_negligible = __all_sync(kAllLanes, limit_[0] + limit_[1] <= kNegligible);
    const float keys = float(tiles_) * kColumns - float(hidden_) / kFragmentRows;
    const float root = fast_rsqrt(keys), to_lane_mean = 4.f * root * root;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float limit = sum_[row] * to_lane_mean * (Scores::kPerRow + kOutlier);
      limit_[row] = fminf(fmaxf(limit, 1.f), kLargestSum);
    }
    const float sum = 2.f * (sum_[0] + sum_[1]);
    const bool flat = ((sum - kFlatMargin) * root >= kFlatness) & (sum <= kUniform * keys);
    return (__popc(__ballot_sync(kAllLanes, flat)) >= kWarpSize / 2) | is_negligible;
  }

  // Also gives the lane's sums. For 16-bit weights the references are small: see kSmallScore.
  FMHA_DEVICE static void exponentiate(const Scores& scores, float log2_scale,
                                       const float (&references)[2], Probabilities& weights,
                                       float (&sums)[2]) {
    const float factor = to_base_two(log2_scale);
    const auto power = [&](int i) {
      const float score = scores.values[i], reference = references[i / 2 % 2];
      return fast_exp2(kPacks ? fmaf(score, factor, -reference * factor)
                              : (score - reference) * factor);
    };
    FMHA_UNROLL
    for (int pair = 0; pair < Scores::kSize / 2; ++pair) {
      const float low = power(2 * pair), high = power(2 * pair + 1);
      if constexpr (kPacks) {
        weights.words[pair] = pack<Element>(low, high);
      } else {
        weights.values[2 * pair] = low;
        weights.values[2 * pair + 1] = high;
      }
      sums[pair % 2] = pair < 2 ? low + high : sums[pair % 2] + (low + high);
    }
  }
};

}  // namespace fmha
