// Asynchronous matrix products of one warpgroup: 64 rows, each warp holding a fragment of 16.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/sm90/tile.cuh"

namespace fmha::sm90 {

using Major = cute::SM90::GMMA::Major;

// CuTe's instruction for each width. Its own selector would double the time to compile.
template <class Element, int kColumns>
struct Atoms;

#define FMHA_ATOMS(Element, columns, types)                                                       \
  template <>                                                                                     \
  struct Atoms<Element, columns> {                                                                \
    template <Major kLeft, Major kRight>                                                          \
    using FromShared = cute::SM90::GMMA::MMA_64x##columns##x16_##types##_SS<kLeft, kRight>;       \
    template <Major kRight>                                                                       \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##columns##x16_##types##_RS<Major::K, kRight>; \
  }
#define FMHA_WIDTH(columns)                        \
  FMHA_ATOMS(cutlass::half_t, columns, F32F16F16); \
  FMHA_ATOMS(cutlass::bfloat16_t, columns, F32BF16BF16)
// clang-format off
FMHA_WIDTH(16); FMHA_WIDTH(24); FMHA_WIDTH(32); FMHA_WIDTH(40); FMHA_WIDTH(48); FMHA_WIDTH(64);
FMHA_WIDTH(80); FMHA_WIDTH(96); FMHA_WIDTH(128); FMHA_WIDTH(192); FMHA_WIDTH(256);
// clang-format on
#undef FMHA_WIDTH
#undef FMHA_ATOMS

// Part of a shared tile as an operand. The product sums over its columns (Major::K) or its rows.
template <int kRows, int kPanelColumns, Major Along>
class Operand {
  using Tile = SharedTile<kRows, kPanelColumns>;  // Offsets do not depend on the width.
  static constexpr int kUnit = 16;                // Descriptors count in 16 bytes.
  uint32_t start_;

 public:
  static constexpr Major kMajor = Along;

  FMHA_DEVICE Operand(const void* tile, int row, int column)
      : start_((cute::cast_smem_ptr_to_uint(tile) + Tile::offset(row, column)) / kUnit) {}

  // For the `step`-th 16 terms of the sum.
  FMHA_DEVICE uint64_t descriptor(int step) const {
    using cute::SM90::GMMA::LayoutType;
    constexpr LayoutType kSwizzle = Tile::kRowBytes == 128  ? LayoutType::B128
                                    : Tile::kRowBytes == 64 ? LayoutType::B64
                                                            : LayoutType::B32;
    constexpr uint32_t kPanelStride = kMajor == Major::K ? 1 : Tile::kPanelBytes / kUnit;
    constexpr uint32_t kEightRows = 8 * Tile::kRowBytes / kUnit;
    const uint32_t advance =
        kMajor == Major::K ? Tile::offset(0, step * 16) : Tile::offset(step * 16, 0);
    // The fields of cute::GmmaDescriptor, kept in two words so that a step costs one addition.
    const uint32_t low = start_ + advance / kUnit + (kPanelStride << 16);
    const uint32_t high = kEightRows | static_cast<uint32_t>(kSwizzle) << 30;
    return uint64_t{high} << 32 | low;
  }
};

// The rows of a tile from `row` on, each a vector that enters dot products.
template <class Tile>
FMHA_DEVICE Operand<Tile::kRows, Tile::kPanelColumns, Major::K> rows_of(const Tile& tile,
                                                                        int row = 0) {
  return {&tile, row, 0};
}

// Likewise its columns, from the start of a panel.
template <class Tile>
FMHA_DEVICE Operand<Tile::kRows, Tile::kPanelColumns, Major::MN> columns_of(const Tile& tile,
                                                                            int column = 0) {
  return {&tile, 0, column};
}

// A left operand whose first kHeld terms are in registers.
template <int kHeld, class Rest>
struct MixedOperand {
  const uint32_t* words;
  Rest rest;
};

// A warp's copy of the first kHeld columns of its rows of a tile.
template <class Tile, int kHeld>
struct PartlyHeld {
  PackedFragment<kHeld ? kHeld : 16> held;

  FMHA_DEVICE void load(Tile& tile, int warp_row) {
    if constexpr (kHeld > 0) tile.load(held, warp_row);
  }

  FMHA_DEVICE auto rows_of(const Tile& tile, int row) const {
    const auto rest = sm90::rows_of(tile, row);
    return MixedOperand<kHeld, std::decay_t<decltype(rest)>>{held.words, rest};
  }
};

// Stops the compiler from moving uses of registers across the start or the end of a product.
template <int kColumns>
FMHA_DEVICE void pin(Fragment<kColumns>& fragment) {
  FMHA_UNROLL
  for (int i = 0; i < fragment.kSize; ++i) cute::warpgroup_fence_operand(fragment.values[i]);
}

template <int kColumns>
FMHA_DEVICE void pin(PackedFragment<kColumns>& fragment) {
  FMHA_UNROLL
  for (int i = 0; i < fragment.kSize; ++i) cute::warpgroup_fence_operand(fragment.words[i]);
}

template <class Atom, int kColumns, size_t... kIndices, class... Inputs>
FMHA_DEVICE void issue(Fragment<kColumns>& result, bool add, std::index_sequence<kIndices...>,
                       Inputs... inputs) {
  Atom::fma(inputs..., result.values[kIndices]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

enum class Into { kNew, kSum };

// Starts result[i][j] (+)= dot(left[i], right[j]) over kDepth terms, as one group for `await`.
template <class Element, int kDepth, Into kInto, int kColumns, int kHeld, class Left, class Right>
FMHA_DEVICE void multiply(Fragment<kColumns>& result, MixedOperand<kHeld, Left> left,
                          const Right& right) {
  using Choices = Atoms<Element, kColumns>;
  using Indices = std::make_index_sequence<Fragment<kColumns>::kSize>;
  if constexpr (kInto == Into::kSum) pin(result);
  cute::warpgroup_arrive();
  const auto adds = [](int step) { return kInto == Into::kSum || step > 0; };
  if constexpr (kHeld > 0) {
    using Atom = typename Choices::template FromRegisters<Right::kMajor>;
    FMHA_UNROLL
    for (int step = 0; step < kHeld / 16; ++step) {
      const uint32_t* words = left.words + 4 * step;
      issue<Atom>(result, adds(step), Indices{}, words[0], words[1], words[2], words[3],
                  right.descriptor(step));
    }
  }
  if constexpr (kHeld < kDepth) {
    using Atom = typename Choices::template FromShared<Left::kMajor, Right::kMajor>;
    FMHA_UNROLL
    for (int step = kHeld / 16; step < kDepth / 16; ++step) {
      issue<Atom>(result, adds(step), Indices{}, left.rest.descriptor(step),
                  right.descriptor(step));
    }
  }
  cute::warpgroup_commit_batch();
}

template <class Element, int kDepth, Into kInto, int kColumns, class Right>
FMHA_DEVICE void multiply(Fragment<kColumns>& result, PackedFragment<kDepth>& left,
                          const Right& right) {
  pin(left);
  multiply<Element, kDepth, kInto>(result, MixedOperand<kDepth, Right>{left.words, right}, right);
}

template <class Element, int kDepth, Into kInto, int kColumns, int kRows, int kPanel, Major kAlong,
          class Right>
FMHA_DEVICE void multiply(Fragment<kColumns>& result, Operand<kRows, kPanel, kAlong> left,
                          const Right& right) {
  multiply<Element, kDepth, kInto>(result, MixedOperand<0, decltype(left)>{nullptr, left}, right);
}

// Waits until at most kPending products are running; they finish in order.
template <int kPending, class... Results>
FMHA_DEVICE void await(Results&... finished) {
  cute::warpgroup_wait<kPending>();
  (pin(finished), ...);
}

}  // namespace fmha::sm90
