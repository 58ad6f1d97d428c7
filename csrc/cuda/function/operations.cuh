// What generated score functions are written in, on NVIDIA and on AMD.
//
// fmha/_expressions/program.py defines the operations. fmha/backends/_native_functions writes a
// `ScoreFunction` with them, and defines FMHA_FUNCTION, ahead of a kernel's own headers. That
// struct holds the function's numbers and pointers, and becomes the last of the kernel's buffers.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "cuda/common/positions.cuh"

namespace fmha::function {

// What a value depends on, beside the sequence and the head.
enum class Varies { kNothing, kQuery, kKey, kDiagonal, kPair, kScore };

// One term of the gradient of the captured tensors. If it is scattered, many scores may have the
// same place though their positions differ.
template <int kIndex, Varies Place, bool IsScattered, bool HasFactor>
struct Share {
  static constexpr Varies kPlace = Place;
  static constexpr bool kIsScattered = IsScattered, kHasFactor = HasFactor;
};

struct Half {
  uint16_t bits;

  FMHA_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#elif defined(__CUDACC__)
    return 0.f;  // nvcc's pass for the host, which calls none of this.
#else
    _Float16 x;
    memcpy(&x, &bits, sizeof(x));
    return x;
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  FMHA_DEVICE explicit operator float() const {
    const uint32_t word = uint32_t{bits} << 16;
    float x;
    memcpy(&x, &word, sizeof(x));
    return x;
  }
};

struct Position {
  int query, key;
};

// Integers wrap around, and offsets may be any: a kernel also evaluates what pads its tiles.
template <class T>
FMHA_DEVICE T add(T a, T b) {
  return std::make_unsigned_t<T>(a) + b;
}

template <class T>
FMHA_DEVICE T sub(T a, T b) {
  return std::make_unsigned_t<T>(a) - b;
}

template <class T>
FMHA_DEVICE T mul(T a, T b) {
  return std::make_unsigned_t<T>(a) * b;
}

template <class Item, class T>
FMHA_DEVICE Item load(const Item* tensor, T offset, T last) {
  const std::make_unsigned_t<T> wanted = offset, most = last;
  return tensor[wanted < most ? wanted : most];
}

// No compiler may fuse these with their neighbours: every kernel must find the same scores.
FMHA_DEVICE float add(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(a, b);
#else
#ifdef __clang__
#pragma clang fp contract(off)
#endif
  return a + b;
#endif
}

FMHA_DEVICE float mul(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
#ifdef __clang__
#pragma clang fp contract(off)
#endif
  return a * b;
#endif
}

FMHA_DEVICE float minimum(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

FMHA_DEVICE float maximum(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// In C++, a cast of a float that does not fit is undefined.
FMHA_DEVICE int64_t truncated(float x) {
#ifdef __CUDA_ARCH__
  return __float2ll_rz(x);
#else
  return fabsf(x) < 0x1p63f ? static_cast<int64_t>(x) : x > 0 ? INT64_MAX : INT64_MIN;
#endif
}

FMHA_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

FMHA_DEVICE float fast_log2(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);
#else
  return log2f(x);
#endif
}

FMHA_DEVICE float fast_tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

FMHA_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// A function at one query of one head, for kernels whose lanes hold few keys.
template <class Function>
class Row {
  typename Function::Once once_;
  typename Function::OfQuery of_query_;
  int query_;

  template <class Part>
  FMHA_DEVICE Part evaluate(const Function& function, Position at) const {
    return Part::of(function.part(Part{}, once_, at));
  }

 public:
  Row() = default;

  FMHA_DEVICE Row(const Function& function, int sequence, int head, int query)
      : once_(function.once(sequence, head)),
        of_query_(evaluate<typename Function::OfQuery>(function, {query, 0})),
        query_(query) {}

  FMHA_DEVICE float score(const Function& function, int key, float product) const {
    const Position at{query_, key};
    return function.score({once_, of_query_, evaluate<typename Function::OfKey>(function, at),
                           evaluate<typename Function::OfDiagonal>(function, at), at, product});
  }
};

}  // namespace fmha::function
