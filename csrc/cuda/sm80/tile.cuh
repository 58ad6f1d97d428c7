// Matrices in global memory, and tiles of them in shared memory.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/sm80/instructions.cuh"

namespace fmha::sm80 {

// What is left of a matrix from `first` on. Its rows are aligned runs of kCopyBytes.
template <class Element>
struct Matrix {
  const Element* first;
  int64_t stride;
  int rows;
  int columns;
  int skipped = 0;  // Leading rows that count as outside it.

  FMHA_DEVICE Matrix from(int row, int column = 0) const {
    const int still_skipped = skipped == 0 ? 0 : skipped - row;  // A constant 0 stays one.
    return {first + row * stride + column, stride, rows - row, columns - column, still_skipped};
  }
};

// The matrices of one head of one sequence.
template <class Element>
struct Inputs {
  Sequences call;
  const Site& site;

  FMHA_DEVICE Matrix<Element> q() const {
    return of(call.buffers.q, call.problem.q, site.sequence.queries, call.problem.key_dim);
  }
  FMHA_DEVICE Matrix<Element> k() const {
    return in_band(of(call.buffers.k, call.problem.k, site.sequence.keys, call.problem.key_dim));
  }
  FMHA_DEVICE Matrix<Element> v() const {
    return in_band(of(call.buffers.v, call.problem.v, site.sequence.keys, call.problem.value_dim));
  }
  FMHA_DEVICE Matrix<Element> out() const {
    return of(call.buffers.out, call.problem.out, site.sequence.queries, call.problem.value_dim);
  }
  FMHA_DEVICE Matrix<Element> grad_out() const {
    return of(call.buffers.grad_out, call.problem.grad_out, site.sequence.queries,
              call.problem.value_dim);
  }

  FMHA_DEVICE Matrix<Element> of(const void* tensor, const fmha_strides& strides, Span rows,
                                 int columns) const {
    return {static_cast<const Element*>(tensor) + site.offset(strides) + rows.start * strides.row,
            strides.row, rows.length, columns};
  }

  FMHA_DEVICE Matrix<Element> in_band(const Matrix<Element>& keys) const {
    const Range seen = keys_in_band(call.problem, site.sequence);
    return {keys.first, keys.stride, seen.end, keys.columns, seen.begin};
  }
};

// Panels of 128 or 64 bytes a row, side by side. Within a panel, the 16-byte pieces of each row are
// permuted so that no access in this family meets a bank conflict.
template <class T, int kRows, int kColumns>
struct alignas(128) Tile {
  using Element = T;
  static constexpr int kElementBytes = sizeof(Element);
  static constexpr int kPanelBytes = kColumns * kElementBytes % 128 == 0 ? 128 : 64;
  static constexpr int kPanelColumns = kPanelBytes / kElementBytes;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static_assert(kRows % 16 == 0 && kColumns % kPanelColumns == 0);
  static_assert(kPanelBytes == 128 || !kIsFloat<Element>);

  char bytes[kRows * kColumns * kElementBytes];

  // Of 8 rows, any 4 that are neighbours or alternate differ in the top two bits, which is what
  // floats need. It is linear in the bits of `row`.
  FMHA_DEVICE static uint32_t swizzle(uint32_t row) {
    const uint32_t piece = kPanelBytes == 128 ? (row % 4 * 2) ^ (row / 4 % 2 * 3) : row / 2 % 4;
    return piece * kCopyBytes;
  }

  // `address` moved down and right. The old position and the move share no bit of `row % 8` or of
  // `column % kPanelColumns`. With constant arguments this is at most one instruction.
  FMHA_DEVICE static uint32_t moved(uint32_t address, uint32_t row, uint32_t column) {
    return (address ^ swizzle(row) ^ column % kPanelColumns * kElementBytes) +
           (column / kPanelColumns * kRows + row) * kPanelBytes;
  }

  FMHA_DEVICE uint32_t address(int row, int column) const {
    return shared_address(bytes) + moved(0, row, column);
  }

  // For the whole block, or for one warp. What lies outside `source` becomes zero.
  template <int kThreads>
  FMHA_DEVICE void fill(const Matrix<Element>& source) {
    constexpr int kPieces = kPanelBytes / kCopyBytes;
    constexpr int kRowsAtOnce = kThreads / kPieces < kRows ? kThreads / kPieces : kRows;
    constexpr int kPanelsAtOnce = kThreads / kPieces / kRowsAtOnce;
    static_assert(kPieces * kRowsAtOnce * kPanelsAtOnce == kThreads);
    static_assert(kRowsAtOnce % 8 == 0 || 8 % kRowsAtOnce == 0);
    const unsigned thread = kThreads == kWarpSize ? lane_index() : threadIdx.x;
    const int row = thread / kPieces % kRowsAtOnce;
    const int panel = kPanelsAtOnce == 1 ? 0 : thread / kPieces / kRowsAtOnce;
    const int column = panel * kPanelColumns + thread % kPieces * (kPanelColumns / kPieces);
    const uint32_t first = address(row, column);
    const Matrix<Element> own = source.from(row, column);
    FMHA_UNROLL
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
      if (down + kRowsAtOnce > kRows && row + down >= kRows) continue;
      FMHA_UNROLL
      for (int across = 0; across < kPanels; across += kPanelsAtOnce) {
        if (across + kPanelsAtOnce > kPanels && panel + across >= kPanels) continue;
        const int right = across * kPanelColumns;
        copy_async(moved(first, down, right), own.first + down * own.stride + right,
                   own.skipped <= down && down < own.rows && right < own.columns);
      }
    }
  }
};

// A lane's place in a tile, among kSpan columns that start at a multiple of kSpan.
template <class Tile, int kSpan>
class Place {
  const Tile& tile_;
  int row_;
  int column_;

 public:
  FMHA_DEVICE Place(const Tile& tile, int row, int column)
      : tile_(tile), row_(row), column_(column) {}

  // `down` and `right` are constants.
  FMHA_DEVICE uint32_t operator()(int down, int right) const {
    constexpr int kPanel = Tile::kPanelColumns;
    const int carried = kSpan % kPanel == 0 || kPanel % kSpan == 0 ? 0 : right % kPanel;
    return Tile::moved(tile_.address(row_, column_ + carried), down, right - carried);
  }
};

// A fragment as an operand of the tensor cores.
template <class Element, int kColumns>
using Weights = std::conditional_t<kIsFloat<Element>, Fragment<kColumns>, PackedFragment<kColumns>>;

template <class Element, int kColumns>
FMHA_DEVICE Weights<Element, kColumns> as_weights(const Fragment<kColumns>& fragment) {
  if constexpr (kIsFloat<Element>) {
    return fragment;
  } else {
    return narrow<Element>(fragment);
  }
}

template <int kColumns, class Tile>
FMHA_DEVICE void store_weights(Tile& tile, const Weights<typename Tile::Element, kColumns>& weights,
                               int row, int column) {
  const Place<Tile, kColumns> place(tile, row + lane_row(), column + lane_column());
  FMHA_UNROLL
  for (int pair = 0; pair < kColumns / 4; ++pair) {
    const uint32_t address = place(pair % 2 * 8, pair / 2 * 8);
    if constexpr (kIsFloat<typename Tile::Element>) {
      store_pair(address, weights.values[2 * pair], weights.values[2 * pair + 1]);
    } else {
      store_word(address, weights.words[pair]);
    }
  }
}

}  // namespace fmha::sm80
