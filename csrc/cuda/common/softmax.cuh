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

// The running state of a lane's two rows. Scores are raw products; `log2_scale` is the attention
// scale times log2(e), and positive, so that it commutes with the maximum. With kNatural, scores
// are final and the scale is unused.
template <class Element, int kColumns, bool kNatural = false, bool kMayCoast = true>
class OnlineSoftmax {
  using Scores = Fragment<kColumns>;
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
  static constexpr float kLargestFloatSum = 1 << 14;
  // Deciding whether to coast costs as much as a search. Rows that are not flat after a few tiles
  // seldom become so, and are asked only now and then.
  static constexpr uint32_t kFirstTiles = 4, kPatience = 8;
  static constexpr uint32_t kTooManyTiles = 1 << 30;  // For any sum to look flat.

  float peak_[2];   // -inf until the row has seen a key.
  float sum_[2];    // This lane's part; the quad adds up in `finish`.
  float limit_[2];  // Of this lane's sum for a tile that it coasts through.
  // The same in all lanes:
  uint32_t tiles_;  // So far.
  bool coasts_;

 public:
  // What a search leaves for `add`, and for the caller.
  struct Found {
    float factors[2];  // On the output so far.
    bool is_small;     // Of the peaks: see kSmallScore. Larger ones have been subtracted already.
  };

  // `rows` of the fragment's 16 are queries. The others look flat, and must not outvote them.
  FMHA_DEVICE void reset(int rows) {
    peak_[0] = peak_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0.f;
    if constexpr (kMayCoast)
      tiles_ = warp_uniform(0 < rows && rows < kFragmentRows ? kTooManyTiles : 0);
    coasts_ = false;
  }

  // Resets, and searches the first tile.
  FMHA_DEVICE Found start(int rows, Scores& scores, float log2_scale) {
    reset(rows);
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) peak_[row] = row_max(scores, row);
    return {{}, subtract_large_peaks(scores, log2_scale)};
  }

  FMHA_DEVICE bool coasts() const { return kMayCoast && coasts_; }

  // For a warp that coasts. Returns false, in all lanes, if the tile must be searched instead.
  FMHA_DEVICE bool try_add(Scores& scores, float log2_scale, Probabilities& probabilities) {
    float sums[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      sums[row] = exponentiate(scores, row, log2_scale, peak_[row], probabilities);
    }
    const bool fits = __all_sync(kAllLanes, (sums[0] <= limit_[0]) & (sums[1] <= limit_[1]));
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) sum_[row] += fits ? sums[row] : 0.f;
    ++tiles_;
    return fits;
  }

  // Raises the peaks to a tile's.
  FMHA_DEVICE Found search(Scores& scores, float log2_scale) {
    return search(scores, log2_scale, [&](int row) { return row_max(scores, row); });
  }

  // Warps that share rows must agree on `peak(row)`, and pool their `sum(row)` before `finish`.
  template <class Peak>
  FMHA_DEVICE Found search(Scores& scores, float log2_scale, Peak peak) {
    Found found;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float previous = peak_[row];
      peak_[row] = fmaxf(previous, peak(row));
      found.factors[row] = fast_exp2((previous - finite_peak(row)) * to_base_two(log2_scale));
      sum_[row] *= found.factors[row];
    }
    found.is_small = subtract_large_peaks(scores, log2_scale);
    return found;
  }

  // Adds a tile that has been searched.
  FMHA_DEVICE void add(Scores& scores, const Found& found, float log2_scale,
                       Probabilities& probabilities) {
    float sums[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float reference = found.is_small ? finite_peak(row) : 0.f;
      sums[row] = exponentiate(scores, row, log2_scale, reference, probabilities);
      sum_[row] += sums[row];
    }
    if constexpr (kMayCoast) {
      ++tiles_;
      if (!coasts_ && tiles_ > kFirstTiles && tiles_ % kPatience != 0) return;
      const bool has_peaks = __all_sync(kAllLanes, fminf(peak_[0], peak_[1]) > -kInfinity);
      coasts_ = found.is_small & has_peaks & may_coast(sums);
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

  FMHA_DEVICE float finite_peak(int row) const {
    return peak_[row] == -kInfinity ? 0.f : peak_[row];
  }

  // Returns whether the warp's peaks are all small, and so were left.
  FMHA_DEVICE bool subtract_large_peaks(Scores& scores, float log2_scale) const {
    const float largest = fmaxf(fabsf(finite_peak(0)), fabsf(finite_peak(1)));
    const bool small =
        !kPacks || __all_sync(kAllLanes, largest * to_base_two(log2_scale) < kSmallScore<Element>);
    if (FMHA_RARELY(!small)) scores.subtract([&](int i) { return finite_peak(i / 2 % 2); });
    return small;
  }

  // Sets the limits. A lane's sums stand for those of its quad, since most of the warp decides.
  FMHA_DEVICE bool may_coast(const float (&tile_sums)[2]) {
    if constexpr (!kPacks) {  // No weight is rounded.
      limit_[0] = limit_[1] = kLargestFloatSum;
      return true;
    }
    const float keys = float(tiles_) * kColumns, root = rsqrtf(keys),
                to_lane_mean = 4.f * root * root;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      limit_[row] = fmaxf(sum_[row] * to_lane_mean * (Scores::kPerRow + kOutlier), 1.f);
    }
    const float sum = 2.f * (sum_[0] + sum_[1]);
    const bool flat = ((sum - kFlatMargin) * root >= kFlatness) & (sum <= kUniform * keys);
    return (__popc(__ballot_sync(kAllLanes, flat)) >= kWarpSize / 2) |
           __all_sync(kAllLanes, tile_sums[0] + tile_sums[1] <= kNegligible);
  }

  // Returns the lane's sum. For 16-bit weights the reference is small: see kSmallScore.
  FMHA_DEVICE static float exponentiate(Scores& scores, int row, float log2_scale, float reference,
                                        Probabilities& weights) {
    const float factor = to_base_two(log2_scale), shift = reference * factor;
    const auto power = [&](float score) {
      return fast_exp2(kPacks ? fmaf(score, factor, -shift) : (score - reference) * factor);
    };
    float sum;
    FMHA_UNROLL
    for (int pair = 0; pair < Scores::kPerRow / 2; ++pair) {
      const float low = power(scores.at(row, 2 * pair)), high = power(scores.at(row, 2 * pair + 1));
      if constexpr (!kPacks) {
        weights.at(row, 2 * pair) = low;
        weights.at(row, 2 * pair + 1) = high;
      } else {
        weights.words[2 * pair + row] = pack<Element>(low, high);
      }
      sum = pair == 0 ? low + high : sum + (low + high);
    }
    return sum;
  }
};

}  // namespace fmha
