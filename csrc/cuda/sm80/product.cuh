// A warp's part of a matrix product, 16 x 16 x 16 at a time.
//
// Both operands are indexed [outer][depth], and the product sums over depth. An operand is anything
// with `block(outer, depth)`.
#pragma once

#include "cuda/sm80/tile.cuh"

namespace fmha::sm80 {

constexpr int kBlockSize = 16;

// How kWarps warps divide a result of kRows x kColumns.
template <int kRows, int kColumns, int kRowWarps, int kWarps>
struct WarpGrid {
  static constexpr int kHeight = kRows / kRowWarps;
  static constexpr int kWidth = kColumns * kRowWarps / kWarps;
  static constexpr int kFragments = kHeight / kFragmentRows;
  static_assert(kFragments * kFragmentRows * kRowWarps == kRows);
  static_assert(kWidth % kBlockSize == 0 && kWidth * kWarps == kColumns * kRowWarps);

  FMHA_DEVICE static int row(int warp) { return unsigned(warp) % kRowWarps * kHeight; }
  FMHA_DEVICE static int column(int warp) {
    return kRowWarps == kWarps ? 0 : unsigned(warp) / kRowWarps * kWidth;
  }
};

enum class Start { kZero, kUndefined };

// One warp's share of that result.
template <class Grid>
struct Sums {
  Fragment<Grid::kWidth> fragments[Grid::kFragments];

  FMHA_DEVICE Sums(Start start = Start::kZero) {
    if (start == Start::kUndefined) return;
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) fragments[f].clear();
  }

  FMHA_DEVICE Fragment<Grid::kWidth>& operator[](int index) { return fragments[index]; }
};

template <class Element>
struct Block {
  uint32_t words[4];
};

// Each value is the sum of two TF32 numbers. The first four words cover half of the depth.
template <>
struct Block<float> {
  uint32_t high[8];
  uint32_t low[8];

  // Rounding `high`, where the tensor cores would truncate, keeps the errors free of bias.
  FMHA_DEVICE void set(int index, uint32_t bits) {
    constexpr uint32_t kLastPlace = 1 << 13;
    high[index] = (bits + kLastPlace / 2) & ~(kLastPlace - 1);
    low[index] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[index]));
  }
};

// A left block's words go along its outer axis first, and a right block's along the depth.
enum Side { kLeft, kRight, kRightOfRegisters };

// kSpan outer positions of a tile from `outer`. The depth runs along the tile's rows or, if
// kTransposed, down its columns.
template <Side kSide, bool kTransposed, int kSpan, class Tile>
class TileOperand {
  using Element = typename Tile::Element;
  // ldmatrix cannot transpose floats.
  static constexpr bool kByWords = kTransposed && kIsFloat<Element>;
  static constexpr int kPiece = kCopyBytes / sizeof(Element);
  // A fragment's lane holds neighbouring columns, where TF32 expects them four apart. The order of
  // the depth is free, so the other operand follows the fragment's.
  static constexpr int kLaneDepth = kSide == kRightOfRegisters ? 2 : 1;
  static constexpr int kHalfDepth = kSide == kRightOfRegisters ? 1 : 4;
  static_assert(kSide != kRightOfRegisters || kTransposed);

  using LanePlace = Place<Tile, kTransposed ? kSpan : Tile::kPanelColumns>;
  LanePlace place_;

  FMHA_DEVICE static int outer_half(int word) { return kSide == kLeft ? word % 2 : word / 2; }
  FMHA_DEVICE static int depth_half(int word) { return kSide == kLeft ? word / 2 : word % 2; }

  FMHA_DEVICE static LanePlace lane_place(const Tile& tile, int outer, int depth) {
    const int matrix = lane_index() / 8, line = lane_index() % 8;
    if (kByWords) return {tile, depth + lane_index() % 4 * kLaneDepth, outer + lane_row()};
    outer += outer_half(matrix) * 8;
    depth += depth_half(matrix) * kPiece;
    return {tile, (kTransposed ? depth : outer) + line, kTransposed ? outer : depth};
  }

 public:
  FMHA_DEVICE TileOperand(const Tile& tile, int outer, int depth)
      : place_(lane_place(tile, outer, depth)) {}

  FMHA_DEVICE Block<Element> block(int outer, int depth) const {
    Block<Element> block;
    if constexpr (kByWords) {
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) {
        block.set(i, load_word(place_(depth + i / 4 * 8 + depth_half(i % 4) * kHalfDepth,
                                      outer + outer_half(i % 4) * 8)));
      }
    } else if constexpr (kIsFloat<Element>) {
      uint32_t words[8];
      load_matrices<false>(words, place_(outer, depth));
      load_matrices<false>(words + 4, place_(outer, depth + 8));
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) block.set(i, words[i]);
    } else {
      load_matrices<kTransposed>(block.words,
                                 kTransposed ? place_(depth, outer) : place_(outer, depth));
    }
    return block;
  }
};

// The operand whose outer axis is the tile's rows, from `row` on. The depth starts at column
// `depth`, a multiple of the product's depth, which is then a power of two.
template <Side kSide, class Tile>
FMHA_DEVICE auto rows_of(const Tile& tile, int row, int depth = 0) {
  return TileOperand<kSide, false, 0, Tile>(tile, row, depth);
}

// The one whose outer axis is kSpan of its columns. The depth starts at row `depth`.
template <Side kSide, int kSpan, class Tile>
FMHA_DEVICE auto columns_of(const Tile& tile, int column, int depth = 0) {
  return TileOperand<kSide, true, kSpan, Tile>(tile, column, depth);
}

// A left operand in registers.
template <class Element, int kFragments, int kDepth>
struct RegisterOperand {
  Weights<Element, kDepth> fragments[kFragments];

  FMHA_DEVICE Block<Element> block(int outer, int depth) const {
    const auto& fragment = fragments[outer / kFragmentRows];
    Block<Element> block;
    FMHA_UNROLL
    for (int i = 0; i < 2 * int{sizeof(Element)}; ++i) {
      if constexpr (kIsFloat<Element>) {
        block.set(i,
                  __float_as_uint(fragment.values[depth / 2 + i / 4 * 4 + i % 2 * 2 + i / 2 % 2]));
      } else {
        block.words[i] = fragment.words[depth / 4 + i];
      }
    }
    return block;
  }

  // Only for 16-bit elements.
  template <class Tile>
  FMHA_DEVICE void load(const Tile& tile, int row, int column = 0) {
    const int lane = lane_index();
    const Place<Tile, kDepth> place(tile, row + lane % 16, column + lane / 16 * 8);
    FMHA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      FMHA_UNROLL
      for (int depth = 0; depth < kDepth; depth += kBlockSize) {
        load_matrices<false>(fragments[f].words + depth / 4, place(f * kFragmentRows, depth));
      }
    }
  }
};

// `sums` are 16 columns of a fragment.
template <class Element>
FMHA_DEVICE void multiply_blocks(float* sums, const Block<Element>& a, const Block<Element>& b) {
  multiply_add<Element>(sums, a.words, b.words);
  multiply_add<Element>(sums + 4, a.words, b.words + 2);
}

// The tensor cores truncate as they add, which over a long sum would cost most of what the low
// parts gain. So each block is summed from zero, small terms first, and added with rounding.
FMHA_DEVICE void multiply_blocks(float* sums, const Block<float>& a, const Block<float>& b) {
  float partial[8] = {};
  const auto add = [&](const uint32_t (&left)[8], const uint32_t (&right)[8]) {
    FMHA_UNROLL
    for (int half = 0; half < 8; half += 4) {
      multiply_add<float>(partial, left + half, right + half);
      multiply_add<float>(partial + 4, left + half, right + half + 2);
    }
  };
  add(a.low, b.high);
  add(a.high, b.low);
  add(a.high, b.high);
  FMHA_UNROLL
  for (int i = 0; i < 8; ++i) sums[i] += partial[i];
}

// sums += left * transpose(right)
template <int kDepth, class Grid, class Left, class Right>
FMHA_DEVICE void multiply(Sums<Grid>& sums, const Left& left, const Right& right) {
  FMHA_UNROLL
  for (int depth = 0; depth < kDepth; depth += kBlockSize) {
    decltype(left.block(0, 0)) rows[Grid::kFragments];
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) rows[f] = left.block(f * kFragmentRows, depth);
    FMHA_UNROLL
    for (int column = 0; column < Grid::kWidth; column += kBlockSize) {
      const auto columns = right.block(column, depth);
      FMHA_UNROLL
      for (int f = 0; f < Grid::kFragments; ++f) {
        multiply_blocks(sums[f].values + column / 2, rows[f], columns);
      }
    }
  }
}

// sums += left * transpose(right) for two tiles of kDepth columns, such as Q and K.
template <int kDepth, class Grid, class LeftTile, class RightTile>
FMHA_DEVICE void multiply_rows(Sums<Grid>& sums, const LeftTile& left, const RightTile& right,
                               int warp) {
  multiply<kDepth>(sums, rows_of<kLeft>(left, Grid::row(warp)),
                   rows_of<kRight>(right, Grid::column(warp)));
}

}  // namespace fmha::sm80
