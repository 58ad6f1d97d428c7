// The PTX instructions of the kernels, each named after its opcode, as NVIDIA's manual defines
// them.
#pragma once

#include <cmath>

#include "scheduler.h"

namespace warps_on_cpu {

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline float from_bfloat16(uint32_t bits) { return bits_as<float>(bits << 16); }
inline float from_tf32(uint32_t bits) { return bits_as<float>(bits & ~0x1fffu); }

inline float from_half(uint32_t bits) {
  const uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? bits_as<float>(moved | 0x7f800000)
                                   : bits_as<float>(moved) * 0x1p112f;
}

inline char* in_shared(uint32_t address, unsigned bytes) {
  const bool valid = address % bytes == 0 && address + bytes <= shared_bytes;
  require(valid, "a shared address is misaligned or out of bounds");
  return shared + (valid ? address : 0);
}

struct Matrices {
  uint32_t* words[4];
  uint32_t address;
};

template <bool kTransposed>
void load_matrices(void* const* lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t items[8][8];
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const uint32_t address = static_cast<Matrices*>(lanes[8 * matrix + row])->address;
      std::memcpy(items[row], in_shared(address, 16), 16);
      banks |= 1 << address / 16 % 8;
    }
    require(banks == 0xff, "ldmatrix has a bank conflict");
    for (int lane = 0; lane < 32; ++lane) {
      const int row = lane / 4, column = lane % 4 * 2;
      *static_cast<Matrices*>(lanes[lane])->words[matrix] =
          kTransposed ? items[column][row] | uint32_t{items[column + 1][row]} << 16
                      : items[row][column] | uint32_t{items[row][column + 1]} << 16;
    }
  }
}

struct Product {
  float* sums[4];
  uint32_t a[4], b[2];
};

// Tensor cores add the exact products, and truncate.
template <int kDepth>
float truncated_sum(double sum, const double* a, const double* b) {
  for (int depth = 0; depth < kDepth; ++depth) sum += a[depth] * b[depth];
  return bits_as<double>(bits_as<uint64_t>(sum) >> 29 << 29);
}

template <int kPerWord, float (*kWiden)(uint32_t)>
void multiply(void* const* lanes) {
  constexpr int kDepth = 8 * kPerWord;
  double a[16][kDepth], b[8][kDepth];
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const int half = i / kPerWord, shift = i % kPerWord * 16;
      const int depth = (half * 4 + lane % 4) * kPerWord + i % kPerWord;
      a[lane / 4][depth] = kWiden(own.a[2 * half] >> shift);
      a[lane / 4 + 8][depth] = kWiden(own.a[2 * half + 1] >> shift);
      b[lane / 4][depth] = kWiden(own.b[half] >> shift);
    }
  }
  for (int i = 0; i < 128; ++i) {
    const int lane = i / 4, row = lane / 4 + i % 4 / 2 * 8, column = lane % 4 * 2 + i % 2;
    float& sum = *static_cast<Product*>(lanes[lane])->sums[i % 4];
    sum = truncated_sum<kDepth>(sum, a[row], b[column]);
  }
}

template <int kPerWord, float (*kWiden)(uint32_t)>
void mma(float& d0, float& d1, float& d2, float& d3, uint32_t a0, uint32_t a1, uint32_t a2,
         uint32_t a3, uint32_t b0, uint32_t b1) {
  Product own{{&d0, &d1, &d2, &d3}, {a0, a1, a2, a3}, {b0, b1}};
  together(multiply<kPerWord, kWiden>, &own);
}

template <bool kTransposed>
void ldmatrix(uint32_t& w0, uint32_t& w1, uint32_t& w2, uint32_t& w3, uint32_t address) {
  Matrices own{{&w0, &w1, &w2, &w3}, address};
  together(load_matrices<kTransposed>, &own);
}

namespace ptx {

inline void mov_u32(uint32_t& thread) { thread = threadIdx.x; }  // Only ever of %tid.x.

constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 = mma<1, from_tf32>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<2, from_half>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<2, from_bfloat16>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

// The destination holds NaN from the moment that a copy starts until it is waited for.
inline void cp_async_cg_shared_global_L2_128B(uint32_t to, const void* from, bool present) {
  require(!present || uintptr_t(from) % 16 == 0, "a global address is misaligned");
  require(self().copy_count + 1 < kMaxCopies, "too many copies are in flight");
  if (fault != nullptr) return;
  Copy& copy = self().copies[self().copy_count++] = {to, self().batches};
  if (present) std::memcpy(copy.bytes, from, 16);
  std::memset(in_shared(to, 16), 0xff, 16);
}

inline void cp_async_commit_group() { ++self().batches; }

inline void cp_async_wait_group(int pending) {
  int kept = 0;
  for (int i = 0; i < self().copy_count; ++i) {
    const Copy copy = self().copies[i];
    if (copy.batch < self().batches - pending) {
      std::memcpy(in_shared(copy.to, 16), copy.bytes, 16);
    } else {
      self().copies[kept++] = copy;
    }
  }
  self().copy_count = kept;
}

inline void ld_shared_b32(uint32_t& word, uint32_t at) { std::memcpy(&word, in_shared(at, 4), 4); }
inline void st_shared_b32(uint32_t at, uint32_t word) { std::memcpy(in_shared(at, 4), &word, 4); }

inline void st_shared_v2_f32(uint32_t at, float low, float high) {
  const float pair[] = {low, high};
  std::memcpy(in_shared(at, 8), pair, 8);
}

inline void rsqrt_approx_ftz_f32(float& result, float x) { result = 1 / sqrtf(x); }
inline void ex2_approx_ftz_f32(float& result, float x) { result = x < -126 ? 0 : exp2f(x); }
inline void rcp_approx_ftz_f32(float& result, float x) { result = 1 / x; }
inline void cvt_f32_f16(float& result, uint16_t bits) { result = from_half(bits); }
inline void min_NaN_f32(float& a, float b) { a = a < b || a != a ? a : b; }
inline void max_NaN_f32(float& a, float b) { a = a > b || a != a ? a : b; }
inline void tanh_approx_f32(float& result, float x) { result = tanhf(x); }
inline void prefetch_global_L2(const void*) {}

}  // namespace ptx
}  // namespace warps_on_cpu
