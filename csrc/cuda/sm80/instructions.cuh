// The instructions that this family is built on. Every NVIDIA GPU from sm80 has them.
//
// Shared memory is addressed by 32-bit offsets, so that swizzling is integer arithmetic.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmha::sm80 {

template <class Element>
constexpr bool kIsFloat = std::is_same_v<Element, float>;

constexpr int kCopyBytes = 16;

template <class Shared>
FMHA_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

FMHA_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Unless `present`, reads nothing and writes zeros.
FMHA_DEVICE void copy_async(uint32_t to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
      :
      : "r"(to), "l"(from), "r"(uint32_t{present}));
}

// Closes a batch of this thread's copies.
FMHA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Returns when all but this thread's newest kPending batches have landed.
template <int kPending = 0>
FMHA_DEVICE void await_own_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Returns when all but the block's newest kPending batches have landed, and every warp has
// finished what it did before.
template <int kPending = 0>
FMHA_DEVICE void await_copies() {
  await_own_copies<kPending>();
  __syncthreads();
}

// Four matrices of 8 rows by 16 bytes. Lane 8 * i + r gives the address of row r of matrix i.
template <bool kTransposed>
FMHA_DEVICE void load_matrices(uint32_t* words, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

FMHA_DEVICE uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

FMHA_DEVICE void store_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" : : "r"(address), "r"(word));
}

FMHA_DEVICE void store_pair(uint32_t address, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(address), "f"(low), "f"(high));
}

// sum (16 x 8) += a (16 x depth) * transpose(b) (8 x depth), for a depth of 32 bytes.
template <class Element>
FMHA_DEVICE void multiply_add(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (kIsFloat<Element>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else if constexpr (kIsHalf<Element>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

}  // namespace fmha::sm80
