// Integer positions and ranges of them. Every kernel family uses this, on NVIDIA and on AMD.
#pragma once

#include <cstdint>

#define FMHA_DEVICE __device__ __forceinline__
#define FMHA_HOST_DEVICE __host__ __device__ __forceinline__
#define FMHA_UNROLL _Pragma("unroll")
#define FMHA_NO_UNROLL _Pragma("unroll 1")

namespace fmha {

// For values that are not negative.
FMHA_HOST_DEVICE constexpr int ceil_div(int value, int divisor) {
  return (static_cast<unsigned>(value) + divisor - 1) / divisor;
}

FMHA_HOST_DEVICE constexpr int round_up(int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

FMHA_DEVICE int clamp(int value, int low, int high) { return max(low, min(value, high)); }

// The positions from `begin` up to `end`.
struct Range {
  int begin;
  int end;

  FMHA_DEVICE bool empty() const { return begin >= end; }
  FMHA_DEVICE int size() const { return max(end - begin, 0); }
  FMHA_DEVICE bool contains(int value) const { return begin <= value && value < end; }
  FMHA_DEVICE bool differs(Range other) const { return begin != other.begin || end != other.end; }
  FMHA_DEVICE bool runs_backwards() const { return end < begin; }

  // One of `count` nearly equal parts.
  FMHA_DEVICE Range share(int index, int count) const {
    if (count == 1) return *this;
    const int each = unsigned(size()) / count, longer = size() - each * count;
    const int first = begin + index * each + min(index, longer);
    return {first, first + each + (index < longer)};
  }

  // Lengths can be rewritten on the device, so a sequence that fails this counts as broken.
  FMHA_DEVICE bool fits(int rows) const { return 0 <= begin && begin <= end && end <= rows; }
};

FMHA_DEVICE Range intersect(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

}  // namespace fmha
