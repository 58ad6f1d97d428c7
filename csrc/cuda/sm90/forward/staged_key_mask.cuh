// A key mask that the tensor cores apply, so that it takes no instruction for each score.
//
// Q K^T gets 16 more terms: ones, times 0 or -inf. Where a hidden key's product or bias is NaN or
// +inf, that leaves NaN. The search for the peaks finds it, and then hides the keys in registers.
#pragma once

#include "cuda/sm90/key_mask.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fmha::sm90::forward {

constexpr int kKeyMaskTerms = 16;

// Which keys of a tile are kept, with one key of each 32 in a lane. It is made by a whole warp.
template <int kKeys>
struct KeptKeys {
  uint32_t is_kept[kKeys / kWarpSize];

  FMHA_DEVICE static KeptKeys of(Sequences call, const Site& site, int key) {
    KeptKeys keys;
    if (const uint8_t* const bytes = call.buffers.key_mask) {
      const uint8_t* const row = bytes + site.offset(call.problem.key_mask);
      FMHA_UNROLL
      for (int i = 0; i < kKeys / kWarpSize; ++i) {
        const int own = min(key + i * kWarpSize + lane_index(), call.problem.keys - 1);
        keys.is_kept[i] = __ldg(indexed(row, own, call.problem.key_mask.column));
      }
    } else {
      const auto bits = KeyMask<kKeys>::of(call, site, key);
      FMHA_UNROLL
      for (int i = 0; i < kKeys / kWarpSize; ++i)
        keys.is_kept[i] = bits.words[i] >> lane_index() & 1;
    }
    return keys;
  }

  FMHA_DEVICE void hide(Fragment<kKeys>& scores) const {
    KeyMask<kKeys> bits;
    FMHA_UNROLL
    for (int i = 0; i < kKeys / kWarpSize; ++i)
      bits.words[i] = __ballot_sync(kAllLanes, is_kept[i]);
    bits.hide(scores);
  }
};

// The operands of those terms. Each row holds one value, so the swizzle does not matter.
template <class Element, int kKeys, int kStages>
struct StagedKeyMask {
  SharedTile<kWarpgroupRows, kKeyMaskTerms> ones;
  SharedTile<kKeys, kKeyMaskTerms> by_key[kStages];

  // For a whole warp, which then calls `store`.
  FMHA_DEVICE void init() {
    FMHA_UNROLL
    for (int row = 0; row < kWarpgroupRows; row += kWarpSize) fill(ones, row, 1.f);
  }

  FMHA_DEVICE void store(int stage, const KeptKeys<kKeys>& keys) {
    FMHA_UNROLL
    for (int i = 0; i < kKeys / kWarpSize; ++i) {
      fill(by_key[stage], i * kWarpSize, keys.is_kept[i] ? 0.f : -kInfinity);
    }
    flush_shared_stores();
  }

 private:
  template <class Tile>
  FMHA_DEVICE static void fill(Tile& tile, int first_row, float value) {
    const uint32_t pair = pack<Element>(value, value);
    auto* const row =
        reinterpret_cast<uint4*>(tile.bytes + tile.offset(first_row + lane_index(), 0));
    row[0] = row[1] = {pair, pair, pair, pair};
  }
};

}  // namespace fmha::sm90::forward
