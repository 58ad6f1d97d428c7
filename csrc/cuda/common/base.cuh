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

// `base + index * stride` in one instruction. The stride is below 2^32 bytes.
template <class T>
FMHA_DEVICE const T* indexed(const T* base, uint32_t index, uint32_t stride = 1) {
  const uint32_t stride_bytes = stride * sizeof(T);
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(base) +
                                    uint64_t{index} * stride_bytes);
}

// The compiler hoists whatever follows from the lane's index out of loops, and keeps it in
// registers. A kernel that needs those for more warps defines this macro, and recomputes it.
#ifdef FMHA_FORGETS_LANE_INDEX
FMHA_DEVICE int lane_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kWarpSize;
}
#else
FMHA_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
#endif

// Tells the compiler that all lanes hold the same value, so that it may use a uniform register.
FMHA_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Of the values in this lane and those before it.
FMHA_DEVICE int running_total(int value) {
  FMHA_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// Programmatic dependent launch, from sm90 on: a kernel sets itself up while the one before it
// drains, and touches none of that one's memory before this returns.
FMHA_DEVICE void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

FMHA_DEVICE void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Starts the line that holds `byte` on its way into the L2 cache.
FMHA_DEVICE void prefetch_line(const void* byte) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(byte));
}

// fmaxf would drop a NaN.
FMHA_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction; exp2f adds three more to handle subnormal results.
FMHA_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Likewise.
FMHA_DEVICE float fast_rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace fmha
