// Writes fragments from registers straight to global memory.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmha {

// The part of a tensor under a fragment: its first element, and how much of the fragment lies
// inside the tensor. `columns` is a multiple of 8; either count may exceed the fragment or be <= 0.
struct Destination {
  void* tensor;
  int64_t offset;
  int64_t row_stride;
  int rows;
  int columns;

  template <class T>
  FMHA_DEVICE T* row(int index) const {
    return static_cast<T*>(tensor) + offset + index * row_stride;
  }
};

// Lane t of a quad ends with word t of each of the four lanes.
FMHA_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
  FMHA_UNROLL
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
    FMHA_UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const uint32_t swapped =
          __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? swapped : words[low];
      words[high] = upper ? words[high] : swapped;
    }
  }
}

// Lanes trade words so that each writes 16 contiguous bytes.
template <class Element, int kColumns>
FMHA_DEVICE void store_packed(const PackedFragment<kColumns>& fragment, const Destination& to) {
  constexpr int kBlocks = kColumns / 8;
  const int columns = min(to.columns, kColumns);
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row() + 8 * r;
    Element* const start = to.row<Element>(row);
    FMHA_UNROLL
    for (int first = 0; first < kBlocks; first += 4) {
      uint32_t words[4];
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = fragment.words[min(first + i, kBlocks - 1) * 2 + r];
      transpose_in_quad(words);
      const int column = (first + lane_index() % 4) * 8;
      if (row < to.rows && column < columns) {
        *reinterpret_cast<uint4*>(start + column) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

template <bool kAdd, int kColumns>
FMHA_DEVICE void store_floats(Fragment<kColumns>& fragment, const Destination& to) {
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row() + 8 * r;
    float* const start = to.row<float>(row) + lane_column();
    FMHA_UNROLL
    for (int block = 0; block < kColumns / 8; ++block) {
      if (row >= to.rows || block * 8 >= to.columns) continue;
      float2* const address = reinterpret_cast<float2*>(start + block * 8);
      const float2 pair = {fragment.at(r, 2 * block), fragment.at(r, 2 * block + 1)};
      if constexpr (kAdd) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
        static_assert(!kAdd, "GPUs before sm90 have no atomics for pairs");
#else
        atomicAdd(address, pair);
#endif
      } else {
        *address = pair;
      }
    }
  }
}

// For a fragment whose rows are the tensor's columns, all 16 of them or the first 8 inside it.
// Calls `write(address, value)` for each element.
template <class T, int kColumns, class Write>
FMHA_DEVICE void store_transposed(Fragment<kColumns>& fragment, const Destination& to,
                                  Write write) {
  FMHA_UNROLL
  for (int i = 0; i < fragment.kPerRow; ++i) {
    const int row = i / 2 * 8 + lane_column() + i % 2;
    T* const start = to.row<T>(row) + lane_row();
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (row < to.rows && 8 * r < to.columns) write(start + 8 * r, fragment.at(r, i));
    }
  }
}

}  // namespace fmha
