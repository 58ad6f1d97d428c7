// The element-wise middle of a backward step, from the two products to P and dS.
#pragma once

#include "cuda/common/dropout.cuh"

namespace fmha::sm90::backward {

template <int kColumns>
FMHA_DEVICE void exponentiate(Fragment<kColumns>& logarithms) {
  FMHA_UNROLL
  for (float& value : logarithms.values) value = fast_exp2(value);
}

// Turns `products` (dO V^T) into dS, and drops from `probabilities`. `delta(i)` belongs to the
// fragment's i-th value. The attention scale and, for dV, the keep scale are applied at the end.
template <bool kDropout, bool kTransposed, int kColumns, class Delta>
FMHA_DEVICE void score_gradients(Fragment<kColumns>& probabilities, Fragment<kColumns>& products,
                                 Delta delta, const Dropout& dropout, float keep_scale,
                                 ScorePosition at) {
  if constexpr (kDropout) {
    dropout.draw<kColumns, kTransposed>(at).for_each([&](int i, bool kept) {
      const float probability = probabilities.values[i];
      probabilities.values[i] = kept ? probability : 0.f;
      products.values[i] =
          probabilities.values[i] * keep_scale * products.values[i] - probability * delta(i);
    });
  } else {
    FMHA_UNROLL
    for (int i = 0; i < products.kSize; ++i) {
      products.values[i] = probabilities.values[i] * (products.values[i] - delta(i));
    }
  }
}

}  // namespace fmha::sm90::backward
