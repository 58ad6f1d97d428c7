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

// Calls `write(address, pair, is_inside)` for each pair of columns, in a float32 tensor.
template <int kColumns, class Write>
FMHA_DEVICE void for_each_pair(Fragment<kColumns>& fragment, const Destination& to, Write write) {
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row() + 8 * r;
    float* const start = to.row<float>(row) + lane_column();
    const int columns = row < to.rows ? to.columns : 0;
    FMHA_UNROLL
    for (int block = 0; block < kColumns / 8; ++block) {
      write(reinterpret_cast<float2*>(start + block * 8),
            float2{fragment.at(r, 2 * block), fragment.at(r, 2 * block + 1)}, block * 8 < columns);
    }
  }
}

template <int kColumns>
FMHA_DEVICE void store_floats(Fragment<kColumns>& fragment, const Destination& to) {
  for_each_pair(fragment, to, [](float2* address, float2 pair, bool is_inside) {
    if (is_inside) *address = pair;
  });
}

// For a fragment whose rows are the tensor's columns, all 16 of them or the first 8 inside it.
template <class Element, int kColumns>
FMHA_DEVICE void store_transposed(const PackedFragment<kColumns>& fragment, const Destination& to) {
  const int column = lane_index() % 2 * 8;
  FMHA_UNROLL
  for (int first = 0; first < kColumns; first += 16) {
    uint32_t words[4];
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(words[i])
                   : "r"(fragment.words[first / 4 + i]));
    }
    transpose_in_quad(words);
    const int row = first + lane_index() / 2 % 2 * 8 + lane_row();
    if (row < to.rows && column < to.columns) {
      *reinterpret_cast<uint4*>(to.row<Element>(row) + column) = {words[0], words[1], words[2],
                                                                  words[3]};
    }
  }
}

// The same, added to a float32 tensor.
template <int kColumns>
FMHA_DEVICE void add_transposed(Fragment<kColumns>& fragment, const Destination& to) {
  FMHA_UNROLL
  for (int i = 0; i < fragment.kPerRow; ++i) {
    const int row = i / 2 * 8 + lane_column() + i % 2;
    float* const start = to.row<float>(row) + lane_row();
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (row < to.rows && 8 * r < to.columns) atomicAdd(start + 8 * r, fragment.at(r, i));
    }
  }
}

}  // namespace fmha
