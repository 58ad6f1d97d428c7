// A warp's share of a matrix product, as the tensor cores leave it in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/base.cuh"

// Kernels without wgmma use CUDA's own 16-bit types, since CUTLASS's headers would add half to the
// time that they take to compile.
namespace cutlass {
struct half_t;
}

namespace fmha {

template <class Element>
constexpr bool kIsHalf =
    std::is_same_v<Element, __half> || std::is_same_v<Element, cutlass::half_t>;

// What is subtracted from a row's scores may change to base 2 first, which saves an instruction for
// each, if it is at most this large. The error is then under an eighth of a 16-bit weight's own.
template <class Element>
constexpr float kSmallScore = sizeof(Element) > 2 || kIsHalf<Element> ? 1 << 8 : 1 << 12;

constexpr int kFragmentRows = 16;

// Of each 16 x 8 block, a lane holds columns `lane_column()` and the next, in rows `lane_row()`
// and eight below. The four lanes that share rows are a quad.
FMHA_DEVICE int lane_row() { return lane_index() / 4; }
FMHA_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// 16 x kColumns floats. `at(r, i)` is this lane's i-th value in its r-th row.
template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / 4;
  static constexpr int kSize = 2 * kPerRow;
  float values[kSize];

  FMHA_DEVICE float& at(int row, int i) { return values[i / 2 * 4 + row * 2 + i % 2]; }

  FMHA_DEVICE void clear() {
    FMHA_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = 0.f;
  }

  FMHA_DEVICE void scale_rows(const float (&factors)[2]) {
    FMHA_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] *= factors[i / 2 % 2];
  }

  FMHA_DEVICE void scale(float factor) { scale_rows({factor, factor}); }

  // `term(i)` belongs to `values[i]`.
  template <class Term>
  FMHA_DEVICE void subtract(Term term) {
    FMHA_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] -= term(i);
  }
};

// The same in 16 bits, two columns a word. This is also the layout of a left operand in registers.
template <int kColumns>
struct PackedFragment {
  static constexpr int kSize = kColumns / 4;
  uint32_t words[kSize];
};

template <class Element>
FMHA_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<Element>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Element>
FMHA_DEVICE float2 unpack(uint32_t word) {
  if constexpr (kIsHalf<Element>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    // One instruction each; __bfloat1622float2 takes three for the pair.
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

template <class Element, int kColumns>
FMHA_DEVICE PackedFragment<kColumns> narrow(const Fragment<kColumns>& wide) {
  PackedFragment<kColumns> packed;
  FMHA_UNROLL
  for (int i = 0; i < packed.kSize; ++i) {
    packed.words[i] = pack<Element>(wide.values[2 * i], wide.values[2 * i + 1]);
  }
  return packed;
}

FMHA_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <bool kKeepsNan>
FMHA_DEVICE float larger(float a, float b) {
  return kKeepsNan ? max_or_nan(a, b) : fmaxf(a, b);
}

// Of `least` and the lane's values in one of its rows.
template <bool kKeepsNan = false, int kColumns>
FMHA_DEVICE float lane_max(Fragment<kColumns>& fragment, int row, float least) {
  float peaks[2] = {least, -kInfinity};  // Separate chains hide the latency.
  FMHA_UNROLL
  for (int i = 0; i < fragment.kPerRow; ++i) {
    const float value = fragment.at(row, i);
    peaks[i % 2] = i == 1 ? value : larger<kKeepsNan>(peaks[i % 2], value);
  }
  return larger<kKeepsNan>(peaks[0], peaks[1]);
}

// The same where the sign bit of `least` is clear. Floats then compare as integers, of which Hopper
// takes three at a time.
template <int kColumns>
FMHA_DEVICE float positive_lane_max(Fragment<kColumns>& fragment, int row, float least) {
  int peak = __float_as_int(least);
  FMHA_UNROLL
  for (int i = 0; i < fragment.kPerRow; ++i) peak = max(peak, __float_as_int(fragment.at(row, i)));
  return __int_as_float(peak);
}

// Of all the quad's values in one of its rows.
template <int kColumns>
FMHA_DEVICE float row_max(Fragment<kColumns>& fragment, int row) {
  return quad_max(lane_max(fragment, row, fragment.at(row, 0)));
}

FMHA_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

}  // namespace fmha
