// Number formats. A `Pair` holds two 16-bit numbers, the first in its low half.
#pragma once

#include "platform.cuh"

namespace fmha::decoder {

using Pair = uint32_t;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNan = __builtin_nanf("");

// Divides numbers from 0 to 2^31 - 1 by a multiplication. A real division takes some twenty
// dependent instructions, and a block makes a dozen before it can ask for its first key.
struct Divisor {
  int value;
  uint32_t multiplier, shift = 0;

  explicit Divisor(int divisor) : value(divisor > 0 ? divisor : 1) {
    while (int64_t{1} << shift < value) ++shift;
    multiplier = ((uint64_t{1} << (31 + shift)) + value - 1) / value;
  }

  FMHA_DEVICE int quotient(uint32_t x) const { return __umulhi(2 * x, multiplier) >> shift; }
  FMHA_DEVICE int remainder(int x) const { return x - quotient(x) * value; }
};

template <class To, class From>
FMHA_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

FMHA_DEVICE float fast_exp2(float x) {
#if FMHA_PTX_ARCH
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// Of a normal number.
FMHA_DEVICE float fast_inverse(float x) {
#if FMHA_PTX_ARCH
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// Never fused with a later subtraction. A score less its own maximum must be 0, not the product's
// rounding error, which at large scores would overflow the weight.
FMHA_DEVICE float rounded_product(float a, float b) {
#if FMHA_PTX_ARCH
  return __fmul_rn(a, b);
#else
#ifdef __clang__
#pragma clang fp contract(off)
#endif
  return a * b;
#endif
}

FMHA_DEVICE Pair low_halves(Pair first, Pair second) { return __byte_perm(first, second, 0x5410); }
FMHA_DEVICE Pair high_halves(Pair first, Pair second) { return __byte_perm(first, second, 0x7632); }

struct Float16 {
  static FMHA_DEVICE uint16_t narrow(float x) {
#ifndef __HIP__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    return bit_cast<uint16_t>(static_cast<_Float16>(x));
#endif
  }

  static FMHA_DEVICE float widen(uint16_t bits) {
#ifndef __HIP__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    return bit_cast<_Float16>(bits);
#endif
  }

  static FMHA_DEVICE Pair pack(float first, float second) {
#if FMHA_PTX_ARCH >= 800
    Pair pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    return low_halves(narrow(first), narrow(second));
#endif
  }

  static FMHA_DEVICE Pair multiply_add(Pair a, Pair b, Pair c) {
#if FMHA_PTX_ARCH
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
#else
    return pack(fmaf(widen(a), widen(b), widen(c)),
                fmaf(widen(a >> 16), widen(b >> 16), widen(c >> 16)));
#endif
  }
};

struct BFloat16 {
  static FMHA_DEVICE uint16_t narrow(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
  }

  static FMHA_DEVICE float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

  static FMHA_DEVICE Pair pack(float first, float second) {
#if FMHA_PTX_ARCH >= 800
    Pair pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    return low_halves(narrow(first), narrow(second));
#endif
  }
};

// A cache format says how many elements each 16 bits hold. A quantized one turns element `index`
// of both halves of a word into a float16 pair, exactly.
struct Unquantized {
  static constexpr int kPerHalf = 1;
  static constexpr int kCopyBytes = 16;
};

// Moves byte `index` of each half of a word, an e4m3 code, into float16's fields. The number is
// then too small by the difference of the exponents' biases.
FMHA_DEVICE Pair e4m3_signs(uint32_t word, int index) {
  return (index ? word : word << 8) & 0x80008000;
}

FMHA_DEVICE Pair e4m3_magnitudes(uint32_t word, int index) {
  return (index ? word >> 1 : word << 7) & 0x3f803f80;
}

// The float8 dtypes. `codes` gives a code over `kFactor`, exactly, and keeps NaN and infinity.
struct E4m3fn {
#if FMHA_PTX_ARCH >= 890
  static constexpr float kFactor = 1;

  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    const uint16_t bytes = __byte_perm(word, 0, 0x3120) >> (16 * index);
    Pair pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
  }
#else
  static constexpr float kFactor = 256;

  // NaN is the largest magnitude, which alone carries into the exponent's top bit.
  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    const Pair magnitudes = e4m3_magnitudes(word, index);
    return e4m3_signs(word, index) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  }
#endif
};

struct E4m3fnuz {
  static constexpr float kFactor = 128;

  // NaN has the place of -0. Every other magnitude carries into the sign's bit.
  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    const Pair signs = e4m3_signs(word, index), magnitudes = e4m3_magnitudes(word, index);
    const Pair is_nan = (signs & ~(magnitudes + 0x7fff7fff)) >> 15;
    return (signs | magnitudes) + is_nan * 0x7e00;
  }
};

struct E5m2 {
  static constexpr float kFactor = 1;

  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    return __byte_perm(word, 0, index ? 0x3414 : 0x2404);
  }
};

// A cache of any of the three, with a float32 scale for each row. One kernel serves them all.
struct ScaledFloat8 {
  static constexpr int kPerHalf = 2;
  static constexpr int kCopyBytes = 16;

  int kind;  // `float8_kind` of fmha_decode_params.h.

  template <class Use>
  FMHA_DEVICE auto with_dtype(Use use) const {
    return kind == 0 ? use(E4m3fn{}) : kind == 1 ? use(E4m3fnuz{}) : use(E5m2{});
  }

  FMHA_DEVICE float factor() const {
    return with_dtype([](auto dtype) { return dtype.kFactor; });
  }

  FMHA_DEVICE Pair codes(uint32_t word, int index) const {
    return with_dtype([&](auto dtype) { return dtype.codes(word, index); });
  }
};

// e4m3 in int32 words, with an exponent bias of 7 (e4m3fn) or 8 (AMD's e4m3fnuz). No code is NaN.
template <int kBias>
struct Float8 {
  static constexpr int kPerHalf = 2;
  static constexpr int kCopyBytes = 16;

  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    if constexpr (kBias == 7 && E4m3fn::kFactor == 1) return E4m3fn::codes(word, index);
    constexpr Pair kFactor = ((30 - kBias) << 10) * 0x10001;
    const Pair moved = e4m3_signs(word, index) | e4m3_magnitudes(word, index);
    return Float16::multiply_add(moved, kFactor, 0);
  }
};

struct Int4 {
  static constexpr int kPerHalf = 4;
  static constexpr int kCopyBytes = 4;  // Rows begin with a coefficient word.

  // The last mantissa bit of 1024 counts ones, as does the fifth last of 64.
  static FMHA_DEVICE Pair codes(uint32_t word, int index) {
    constexpr Pair kOne = 0x3c003c00, kSigns = 0x80008000;
    const Pair base = index % 2 ? 0x54005400 : 0x64006400;
    const uint32_t nibbles = index % 2 ? 0x00f000f0 : 0x000f000f;
    Pair biased = word >> (index / 2 * 8);
#if FMHA_PTX_ARCH
    // The compiler spends two instructions on this when both masks are constants.
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(biased) : "r"(nibbles), "r"(base));
#else
    biased = (biased & nibbles) | base;
#endif
    return Float16::multiply_add(biased, kOne, base | kSigns);
  }
};

}  // namespace fmha::decoder
