// Small helpers that every kernel file uses.
#pragma once

#include "cuda/common/positions.cuh"

#define FMHA_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace fmha {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
// What is subtracted from a row's scores may change to base 2 first, which saves an instruction for
// each, if it is at most this large. The error is then far below what 16 bits show.
constexpr float kSmallScore = 1 << 8;

// `base + index * stride` in one instruction. The stride is below 2^32 bytes.
template <class T>
FMHA_DEVICE const T* indexed(const T* base, uint32_t index, uint32_t stride = 1) {
  const uint32_t stride_bytes = stride * sizeof(T);
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(base) +
                                    uint64_t{index} * stride_bytes);
}

FMHA_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes hold the same value, so that it may use a uniform register.
FMHA_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// One instruction; exp2f adds three more to handle subnormal results.
FMHA_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace fmha
