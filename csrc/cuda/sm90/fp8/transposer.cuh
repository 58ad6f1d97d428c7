// Transposes each tile of values in place, since an FP8 product sums only along rows of memory.
//
// A strip of 16 keys in one panel becomes a run of 16 bytes for each of the panel's columns. In a
// run, the keys come in the order in which a quad holds their scores, 0 1 8 9 2 3 10 11 and so on.
// So the weights need no shuffle to become an operand.
#pragma once

#include "cuda/sm90/fp8/layout.cuh"

namespace fmha::sm90::fp8 {

constexpr int kStripKeys = 16;

// Run by each of the producer's spare warps. `run` knows nothing of works, and follows the ring.
template <class C>
class Transposer {
  using Tile = typename C::ValueTile;
  static constexpr int kStripBytes = kStripKeys * Tile::kRowBytes;
  static constexpr int kLoads = Tile::kRowBytes / 32;  // Each takes 32 columns of a strip.

  Shared<C>& shared_;

 public:
  FMHA_DEVICE explicit Transposer(Shared<C>& shared) : shared_(shared) {}

  FMHA_DEVICE void run(int warp) {
    FMHA_NO_UNROLL
    for (Cursor<C::kKeyStages> at;; at.advance()) {
      shared_.values.wait(at);
      if (warp_uniform(shared_.is_finished)) return;
      take_share(warp, at);
    }
  }

  // Of a stage that has landed.
  FMHA_DEVICE void take_share(int warp, Cursor<C::kKeyStages> at) {
    FMHA_NO_UNROLL
    for (int strip = warp; strip < Tile::kBytes / kStripBytes; strip += C::kTransposingWarps) {
      transpose(shared_.v[at.stage()], strip * kStripBytes);
    }
    flush_shared_stores();
    shared_.transposed.publish(at);
  }

  // For one thread, once it has seen the last tile transposed. `at` is the stage after that.
  FMHA_DEVICE static void dismiss(Shared<C>& shared, Cursor<C::kKeyStages> at) {
    shared.is_finished = true;
    shared.values.full[at.stage()].arrive();
  }

 private:
  // ldmatrix transposes pairs of columns. Of each pair, a lane stores first the even column in the
  // upper four rows of a matrix and the odd one in the lower, which keeps the banks apart.
  FMHA_DEVICE static void transpose(Tile& tile, int offset) {
    const int lane = lane_index();
    uint32_t words[kLoads][4];
    FMHA_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const cute::uint128_t& from = (&tile.chunk(0, 16 * i + lane / 16 * 8))[offset / 16];
      cute::SM75_U16x8_LDSM_T::copy(from, words[i][0], words[i][1], words[i][2], words[i][3]);
    }
    __syncwarp();
    const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
    const int column = lane / 16 * 16 + lane % 8 * 2 + (lane / 4 % 2 ^ lane / 8 % 2);
    auto* const runs = reinterpret_cast<cute::uint128_t*>(tile.bytes + offset);
    FMHA_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const auto& [a, b, c, d] = words[i];
      cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                    __byte_perm(c, d, first), __byte_perm(c, d, second),
                                    runs[32 * i + column]);
    }
  }
};

}  // namespace fmha::sm90::fp8
