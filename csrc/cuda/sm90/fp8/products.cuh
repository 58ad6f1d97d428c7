// What wgmma.cuh needs to multiply e4m3 codes. Its depths then count pairs of them.
#pragma once

#include "cuda/sm90/fp8/transposer.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmha::sm90 {

struct CodePair;

#define FMHA_WIDTH(columns)                                                             \
  template <>                                                                           \
  struct Atoms<CodePair, columns> {                                                     \
    template <Major, Major>                                                             \
    using FromShared = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_SS_TN<>;     \
    template <Major>                                                                    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_RS_TN<>; \
  }
// clang-format off
FMHA_WIDTH(32); FMHA_WIDTH(64); FMHA_WIDTH(128); FMHA_WIDTH(160); FMHA_WIDTH(192); FMHA_WIDTH(256);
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

// As a left operand, whose keys are in the order of a transposed tile's.
template <int kColumns>
FMHA_DEVICE void encode(Fragment<kColumns>& weights, PackedFragment<kColumns / 2>& codes) {
  FMHA_UNROLL
  for (int word = 0; word < codes.kSize; ++word) {
    uint16_t pairs[2];
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = word / 2 * 4 + half * 2;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[half])
          : "f"(weights.at(word % 2, i + 1)), "f"(weights.at(word % 2, i)));
    }
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes.words[word]) : "h"(pairs[0]), "h"(pairs[1]));
  }
}

}  // namespace fp8
}  // namespace fmha::sm90
