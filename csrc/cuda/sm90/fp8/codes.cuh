// Turns a tile's weights into e4m3 codes, as the left operand of P V.
//
// A word holds four weights of one row: word `w` has the lane's values from `4 * (w / 2)` on, in
// row `w % 2`. transposer.cuh puts the keys in that order.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmha::sm90::fp8 {

template <int kColumns>
using Codes = PackedFragment<kColumns / 2>;

// The largest weight of a tile. e4m3 holds it exactly, and has room for its rounding errors.
constexpr float kLog2TopWeight = 8.f, kTopWeight = 256.f;

// To the nearest codes.
template <int kColumns>
FMHA_DEVICE uint32_t rounded_word(Fragment<kColumns>& weights, int word) {
  uint16_t pairs[2];
  FMHA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int i = word / 2 * 4 + half * 2;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[half])
        : "f"(weights.at(word % 2, i + 1)), "f"(weights.at(word % 2, i)));
  }
  uint32_t codes;
  asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(pairs[0]), "h"(pairs[1]));
  return codes;
}

// The codes of 2^(product * factor - level), without that exponential.
//
// Read as an integer, a code is nearly 8 * (log2(weight) + 7). Rounding this logarithm picks one of
// the weight's two neighbours, without bias, and with 1.2 times the error of the nearer one. The
// integer comes from a conversion to a subnormal float16, which also takes what is too small to 0
// and keeps NaN.
template <int kColumns>
FMHA_DEVICE uint32_t logarithmic_word(Fragment<kColumns>& products, int word, float factor,
                                      float level) {
  constexpr float kOctave = 8 * 0x1p-24f;
  // A code's value lies 4% above that line on average. kTopWeight still gets its own code.
  constexpr float kExponentBias = 7.f - 0.055f;
  const auto scaled = [&](int i) {
    return fmaf(products.at(word % 2, word / 2 * 4 + i), factor * kOctave,
                fmaf(level, -kOctave, kExponentBias * kOctave));
  };
  uint32_t pairs[2];
  FMHA_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;"
        : "=r"(pairs[half])
        : "f"(scaled(2 * half + 1)), "f"(scaled(2 * half)));
  }
  return __byte_perm(pairs[0], pairs[1], 0x6420);
}

}  // namespace fmha::sm90::fp8
