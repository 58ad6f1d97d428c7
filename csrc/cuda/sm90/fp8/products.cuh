// What wgmma.cuh needs to multiply e4m3 codes. Its depths then count pairs of them.
#pragma once

#include "cuda/sm90/fp8/transposer.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmha::sm90 {

struct CodePair;

#define FMHA_WIDTH(columns)                                                            \
  template <>                                                                          \
  struct Atoms<CodePair, columns> {                                                    \
    template <Major, Major>                                                            \
    using FromShared = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_SS_TN<>;    \
    template <Major>                                                                   \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_RS_TN<>; \
  }
// clang-format off
FMHA_WIDTH(8); FMHA_WIDTH(64); FMHA_WIDTH(128); FMHA_WIDTH(192); FMHA_WIDTH(256);
// clang-format on
#undef FMHA_WIDTH

namespace fp8 {

// A transposed tile of values as an operand, from `column` to no further than its panel's end.
template <class Tile>
class TransposedValues {
  static constexpr int kUnit = 16;  // Descriptors count in 16 bytes, which is one run.
  uint32_t start_;

 public:
  static constexpr Major kMajor = Major::K;

  FMHA_DEVICE TransposedValues(const Tile& tile, int column)
      : start_(cute::cast_smem_ptr_to_uint(&tile) / kUnit +
               column / Tile::kRowBytes * Tile::kPanelBytes / kUnit + column % Tile::kRowBytes) {}

  // For the `step`-th 32 keys. Unswizzled, it states the way to the next strip and to the next
  // eight columns.
  FMHA_DEVICE uint64_t descriptor(int step) const {
    constexpr uint32_t kStrip = kStripKeys * Tile::kRowBytes / kUnit, kEightColumns = 8;
    return uint64_t{kEightColumns} << 32 | (start_ + 2 * step * kStrip + (kStrip << 16));
  }
};

// Eight columns of quarters. A product with them gives each lane of a quad its share of a row's
// sum.
class Quarters {
  uint32_t start_;

 public:
  static constexpr Major kMajor = Major::K;

  FMHA_DEVICE explicit Quarters(const void* matrix)
      : start_(cute::cast_smem_ptr_to_uint(matrix) / 16) {}

  // With strides of zero, all keys meet the same 8 by 16 codes.
  FMHA_DEVICE uint64_t descriptor(int) const { return start_; }
};

}  // namespace fp8
}  // namespace fmha::sm90
