// A 16-bit matrix in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include <cutlass/numeric_types.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/fragment.cuh"

namespace fmha::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentRows;
constexpr int kMaxSharedBytes = 227 * 1024;

// The widest panel that divides `columns`; wider ones take fewer TMA requests.
constexpr int panel_for(int columns) {
  return columns % 64 == 0 ? 64 : columns % 32 == 0 ? 32 : 16;
}

// The columns are cut into panels of 16, 32 or 64. A panel is row-major, with the hardware's
// swizzle of that width on its 16-byte chunks.
template <int Rows, int Columns, int PanelColumns = panel_for(Columns)>
struct alignas(1024) SharedTile {
  static constexpr int kRows = Rows;
  static constexpr int kPanelColumns = PanelColumns;
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kRowBytes = kPanelColumns * 2;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");

  char bytes[kBytes];

  // Before swizzling. It is final for the first row of each eight.
  FMHA_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
  }

  // Writes a warp's fragment at (`row`, `column`), multiples of 16 and 8.
  template <int kColumns>
  FMHA_DEVICE void store(const PackedFragment<kColumns>& fragment, int row, int column = 0) {
    const uint32_t* words = fragment.words;
    FMHA_UNROLL
    for (int i = 0; i < kColumns / 16; ++i, words += 4) {
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    chunk(row, column + i * 16 + lane_index() / 16 * 8));
    }
    if constexpr (kColumns % 16 != 0) {
      cute::SM90_U32x2_STSM_N::copy(words[0], words[1], chunk(row, column + kColumns - 8));
    }
  }

  template <int kColumns>
  FMHA_DEVICE void load(PackedFragment<kColumns>& fragment, int row) {
    uint32_t* words = fragment.words;
    FMHA_UNROLL
    for (int i = 0; i < kColumns / 16; ++i, words += 4) {
      cute::SM75_U32x4_LDSM_N::copy(chunk(row, i * 16 + lane_index() / 16 * 8), words[0], words[1],
                                    words[2], words[3]);
    }
  }

  // The fragment whose 16 rows are the tile's columns from `column` on.
  FMHA_DEVICE void load_transposed(PackedFragment<kRows>& fragment, int column) {
    uint32_t* words = fragment.words;
    FMHA_UNROLL
    for (int i = 0; i < kRows / 16; ++i, words += 4) {
      cute::SM75_U16x8_LDSM_T::copy(chunk(i * 16, column + lane_index() / 16 * 8), words[0],
                                    words[2], words[1], words[3]);
    }
  }

  // The 16 bytes at `column` in this lane's one of the 16 rows from `row`.
  FMHA_DEVICE cute::uint128_t& chunk(uint32_t row, uint32_t column) {
    const uint32_t own_row = row + lane_index() % 16;
    const uint32_t swizzle = own_row * kRowBytes / 128 % (kRowBytes / 16) * 16;
    return *reinterpret_cast<cute::uint128_t*>(bytes + (offset(own_row, column) ^ swizzle));
  }
};

// Rows of q, k, v or the output. A product may leave the last 16 columns unused.
template <int kRows, int kDim>
using HeadTile = SharedTile<kRows, round_up(kDim, 32)>;

}  // namespace fmha::sm90
