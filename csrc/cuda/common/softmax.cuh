// Softmax over a row that arrives one tile at a time.
//
// The reference that is subtracted before the exponential need not be the row's maximum: the final
// division gives the same result for any, as long as nothing overflows. So it is the maximum of the
// first tile, and later tiles keep it without looking for theirs, which would take a third of the
// softmax's time. A tile whose sum shows that it was too low is done again from its own maximum.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmha {

// The running state of a lane's two rows. Scores are raw products; `log2_scale` is the attention
// scale times log2(e), and positive, so that it commutes with the maximum.
//
// With kNatural, scores are final and `log2_scale` is unused. A large reference is then subtracted
// before the change of base, which would round it or, for a bias of finfo.min, overflow.
template <class Element, int kColumns, bool kNatural = false>
class OnlineSoftmax {
  using Scores = Fragment<kColumns>;
  static constexpr bool kPacks = !std::is_same_v<Element, float>;
  // Unnormalised.
  using Probabilities = std::conditional_t<kPacks, PackedFragment<kColumns>, Scores>;

  // Bounds a lane's sum for one tile, and so every probability, well within float16.
  static constexpr float kLargestSum = 1 << 14;
  static constexpr bool kPrefersSmall = kNatural && kPacks;  // See kSmallScore.

  float reference_[2];  // A score that the row has seen; -inf until there is one.
  float sum_[2];        // This lane's part; the quad adds up in `finish`.

 public:
  struct Factors {
    float rows[2];
  };

  struct Totals {
    float normalizer[2];
    float lse[2];

    // One more score in each row, whose value is zero.
    FMHA_DEVICE void add_sink(float sink) {
      if (sink == -kInfinity) return;
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float peak = fmaxf(lse[row], sink), own = __expf(lse[row] - peak);
        const float total = own + __expf(sink - peak);
        normalizer[row] *= __fdividef(own, total);
        lse[row] = peak + __logf(total);
      }
    }
  };

  // Before `rebase`, for a caller that does not `start`.
  FMHA_DEVICE void reset() {
    reference_[0] = reference_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0.f;
  }

  FMHA_DEVICE void start(Scores& scores, float log2_scale, Probabilities& probabilities) {
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      reference_[row] = row_max(scores, row) * (kNatural ? 1.f : log2_scale);
    }
    if constexpr (kPrefersSmall) {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        sum_[row] = exponentiate<true>(scores, row, log2_scale, reference_[row], probabilities);
      }
      if (!FMHA_RARELY(!__all_sync(kAllLanes, is_small()))) return;
    }
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      sum_[row] = exponentiate(scores, row, log2_scale, finite_reference(row), probabilities);
    }
  }

  // Returns false, for the whole warp and with the state unchanged, if the tile needs `rebase`.
  FMHA_DEVICE bool try_add(Scores& scores, float log2_scale, Probabilities& probabilities) {
    float sums[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      // A reference of -inf makes the sum infinite or NaN.
      sums[row] =
          exponentiate<kPrefersSmall>(scores, row, log2_scale, reference_[row], probabilities);
    }
    // Asking about the references first would spare a rare tile its sums, and cost all others 6%.
    const bool fits =
        __all_sync(kAllLanes, (sums[0] + sums[1] <= kLargestSum) & (!kPrefersSmall || is_small()));
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) sum_[row] += fits ? sums[row] : 0.f;
    return fits;
  }

  // Adds any tile. Returns what the output accumulated so far must be multiplied by.
  FMHA_DEVICE Factors rebase(Scores& scores, float log2_scale, Probabilities& probabilities) {
    return rebase(scores, log2_scale, probabilities, [&](int row) { return row_max(scores, row); });
  }

  // Warps that share rows must agree on `peak(row)`, and pool their `sum(row)` before `finish`.
  template <class Peak>
  FMHA_DEVICE Factors rebase(Scores& scores, float log2_scale, Probabilities& probabilities,
                             Peak peak) {
    Factors factors;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float previous = reference_[row];
      reference_[row] = fmaxf(previous, peak(row) * (kNatural ? 1.f : log2_scale));
      factors.rows[row] = fast_exp2((previous - finite_reference(row)) * (kNatural ? kLog2E : 1.f));
      sum_[row] = sum_[row] * factors.rows[row] +
                  exponentiate(scores, row, log2_scale, finite_reference(row), probabilities);
    }
    return factors;
  }

  // A row that saw no key gets output 0 and LSE -inf. A NaN stays one.
  FMHA_DEVICE Totals finish() const {
    Totals totals;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(sum_[row]);
      totals.normalizer[row] = total == 0.f ? 0.f : __fdividef(1.f, total);
      totals.lse[row] = reference_[row] * (kNatural ? 1.f : kLn2) + __logf(total);
    }
    return totals;
  }

  FMHA_DEVICE float& sum(int row) { return sum_[row]; }

  FMHA_DEVICE static float row_max(Scores& scores, int row) {
    float peaks[4];  // Separate chains hide the latency.
    FMHA_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i) {
      peaks[i % 4] = i < 4 ? scores.at(row, i) : fmaxf(peaks[i % 4], scores.at(row, i));
    }
    return quad_max(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
  }

 private:
  FMHA_DEVICE float finite_reference(int row) const {
    return reference_[row] == -kInfinity ? 0.f : reference_[row];
  }

  FMHA_DEVICE bool is_small() const {
    return fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) <= kSmallScore;
  }

  template <bool kSmall>
  FMHA_DEVICE static float power(float score, float log2_scale, float reference) {
    if constexpr (!kNatural) return fast_exp2(fmaf(score, log2_scale, -reference));
    return fast_exp2(kSmall ? fmaf(score, kLog2E, -reference * kLog2E)
                            : (score - reference) * kLog2E);
  }

  // Returns the lane's sum.
  template <bool kSmall = false>
  FMHA_DEVICE static float exponentiate(Scores& scores, int row, float log2_scale, float reference,
                                        Probabilities& probabilities) {
    float sum;
    FMHA_UNROLL
    for (int pair = 0; pair < Scores::kPerRow / 2; ++pair) {
      const float low = power<kSmall>(scores.at(row, 2 * pair), log2_scale, reference);
      const float high = power<kSmall>(scores.at(row, 2 * pair + 1), log2_scale, reference);
      if constexpr (kPacks) {
        probabilities.words[2 * pair + row] = pack<Element>(low, high);
      } else {
        probabilities.at(row, 2 * pair) = low;
        probabilities.at(row, 2 * pair + 1) = high;
      }
      sum = pair == 0 ? low + high : sum + (low + high);
    }
    return sum;
  }
};

}  // namespace fmha
