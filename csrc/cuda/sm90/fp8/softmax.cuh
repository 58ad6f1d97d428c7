// Softmax for weights that are rounded to e4m3.
//
// That format spans 2^18. Against a row's peak, the many small weights of a long row would vanish,
// although together they count. So a tile's weights are taken against the tile's own peak, and the
// tile then enters the row's running softmax as a single score: its level.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm90/fp8/codes.cuh"

namespace fmha::sm90::fp8 {

class TiledSoftmax {
  // A row's reference is raised only by a level this far above it. Float32 sums have the room.
  static constexpr float kSlack = 8.f;
  static constexpr float kSmallLevel = kSmallScore<__nv_bfloat16>;

  OnlineSoftmax<float, 8, /*kNatural=*/false, /*kMayCoast=*/false> rows_;  // Of levels, in base 2.
  float references_[2];

 public:
  FMHA_DEVICE void reset() {
    rows_.reset(kFragmentRows);
    references_[0] = references_[1] = -kInfinity;
  }

  // What a search leaves for the rest of a step.
  struct Found {
    float levels[2];  // What is still to be subtracted from the scores.
    float shares[2];  // With which the tile counts in its rows.
  };

  // The positive `factors` would make the products scores in base 2. It may rescale the `output`.
  template <int kColumns, class Output>
  FMHA_DEVICE Found search(Fragment<kColumns>& products, const float (&factors)[2],
                           Output& output) {
    Found found;
    float peaks[2];
    bool is_usual = true;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      // The vote is on each lane's own peak, so that it need not wait for the quad's shuffles.
      const float own = positive_lane_max(products, row, 0.f);
      const float highest = fminf(references_[row] + kSlack, kSmallLevel);
      is_usual &= (own > 0.f) & (fmaf(own, factors[row], -kLog2TopWeight) <= highest);
      peaks[row] = quad_max(own);
      found.levels[row] = fmaf(peaks[row], factors[row], -kLog2TopWeight);
      found.shares[row] = fast_exp2(found.levels[row] - references_[row]);
    }
    if (FMHA_RARELY(!__all_sync(kAllLanes, is_usual))) {
      settle(products, factors, peaks, found.levels, found.shares, output);
    }
    return found;
  }

  // Turns the products of a tile that has been searched into its weights, and gives the lane's
  // sums.
  template <int kColumns>
  FMHA_DEVICE static void weigh(Fragment<kColumns>& products, const float (&factors)[2],
                                const Found& found, float (&sums)[2]) {
    FMHA_UNROLL
    for (int pair = 0; pair < products.kSize / 2; ++pair) {
      const int row = pair % 2;
      float &low = products.values[2 * pair], &high = products.values[2 * pair + 1];
      low = fast_exp2(fmaf(low, factors[row], -found.levels[row]));
      high = fast_exp2(fmaf(high, factors[row], -found.levels[row]));
      sums[row] = pair < 2 ? low + high : sums[row] + (low + high);
    }
  }

  // Adds the lane's part of a tile's sums to its rows'.
  FMHA_DEVICE void count(const float (&sums)[2], const Found& found) {
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row)
      rows_.sum(row) = fmaf(sums[row], found.shares[row], rows_.sum(row));
  }

  // The rows as the epilogue takes them, after `offsets` in base 2 are added to all their scores.
  struct Finished {
    const TiledSoftmax& softmax;
    float offsets[2];

    FMHA_DEVICE RowTotals finish(float) const {
      RowTotals totals = softmax.rows_.finish(kLn2);
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) totals.lse[row] = fmaf(offsets[row], kLn2, totals.lse[row]);
      return totals;
    }

    FMHA_DEVICE float2 piece(int row) const {
      const float2 own = softmax.rows_.piece(row);
      return {own.x + offsets[row], own.y};
    }
  };

 private:
  // For a tile in which a peak is not positive, far above the reference, or huge.
  template <int kColumns, class Output>
  FMHA_DEVICE void settle(Fragment<kColumns>& scores, const float (&factors)[2], float (&peaks)[2],
                          float (&levels)[2], float (&shares)[2], Output& output) {
    if (!__all_sync(kAllLanes, (peaks[0] > 0.f) & (peaks[1] > 0.f))) {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        peaks[row] = row_max(scores, row);
        levels[row] = fmaf(peaks[row], factors[row], -kLog2TopWeight);
      }
    }
    const auto in_any_row = [](auto holds) { return __any_sync(kAllLanes, holds(0) | holds(1)); };
    if (in_any_row([&](int row) { return levels[row] > references_[row] + kSlack; })) {
      Fragment<8> tile{{levels[0], levels[0], levels[1], levels[1]}};
      const auto found = rows_.search(tile, 1.f);
      output.scale_rows(found.factors);
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        rows_.sum(row) *= found.factors[row];
        references_[row] = fmaxf(references_[row], levels[row]);
      }
    }
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool sees_nothing = levels[row] == -kInfinity;
      shares[row] = sees_nothing ? 0.f : fast_exp2(levels[row] - references_[row]);
      if (sees_nothing) peaks[row] = levels[row] = 0.f;
    }
    if (in_any_row([&](int row) { return fabsf(levels[row]) > kSmallLevel; })) {
      scores.subtract([&](int i) { return peaks[i / 2 % 2]; });
      levels[0] = levels[1] = -kLog2TopWeight;
    }
  }
};

}  // namespace fmha::sm90::fp8
