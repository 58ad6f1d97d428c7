// What a backward needs to know about each row of scores.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/common/sparse_mask.cuh"

namespace fmha {

// A probability is exp2((x - offset) * factor - log2_divisor), where x and the factor are
//
//   plain scores:  the raw product, and the scale times log2(e)
//   any others:    the final score, and log2(e)
//
// The LSE fills one of the two terms. Both are needed only for a row that is recounted; see
// recount.cuh. A row without keys has an LSE of +inf here and a `delta` of 0, so its probabilities
// and gradients vanish without a mask.
struct alignas(16) RowTerms {
  float offset;
  float delta;  // dot(grad_out, out) - grad_lse
  float log2_divisor;

  template <ScoreKind kKind>
  FMHA_DEVICE static RowTerms of(float lse, float delta) {
    if (lse == -kInfinity) lse = kInfinity, delta = 0.f;
    return kKind == kPlain ? RowTerms{0.f, delta, lse * kLog2E} : RowTerms{lse, delta, 0.f};
  }
};

// Eight consecutive elements, or zeros.
template <class Element>
FMHA_DEVICE void load_eight(float (&values)[8], const void* tensor, int64_t offset, bool present) {
  const uint4* const source =
      reinterpret_cast<const uint4*>(static_cast<const Element*>(tensor) + offset);
  FMHA_UNROLL
  for (int piece = 0; piece < sizeof(Element) / 2; ++piece) {
    const uint4 loaded = present ? source[piece] : uint4{};
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Element, float>) {
        values[4 * piece + i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack<Element>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }
}

}  // namespace fmha
