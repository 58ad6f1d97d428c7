// The generator that fmha/_spec/dropout.py defines, for tensor-core fragments.
//
// A lane holds half of a 4 x 4 patch, and the lane four away the other half. So the two take
// alternate 16-column blocks, run Philox once each and swap halves.
#pragma once

#include "cuda/common/fragment.cuh"
#include "include/fmha_params.h"

namespace fmha {

FMHA_DEVICE uint4 philox(uint4 counter, uint2 key) {
  constexpr int kRounds = 7;
  constexpr uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  FMHA_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t first = uint64_t{kMultipliers[0]} * counter.x;
    const uint64_t second = uint64_t{kMultipliers[1]} * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key.x, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key.y, uint32_t(first)};
    key = {key.x + kKeySteps[0], key.y + kKeySteps[1]};
  }
  return counter;
}

// Where a fragment lies; `row` and `column` count within the sequence and are multiples of 16.
struct ScorePosition {
  int sequence;
  int head;
  int row;
  int column;
};

// The random bytes of one fragment, whose rows are queries or, if kTransposed, keys.
template <int kColumns, bool kTransposed>
class DropoutBytes {
  static_assert(kColumns % 16 == 0, "patches are 16 columns wide");
  static constexpr int kBlocks = kColumns / 16;
  uint2 blocks_[round_up(kBlocks, 2)];
  uint32_t thresholds_;

 public:
  FMHA_DEVICE DropoutBytes(uint2 seed, uint32_t threshold, ScorePosition at)
      : thresholds_(threshold * 0x10001) {
    const bool odd = lane_row() % 2;
    const uint32_t row_patch = at.row / 4 + lane_row() / 2;
    const uint32_t first_patch = at.column / 4 + odd * 4 + lane_column() / 2;
    FMHA_UNROLL
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t column_patch = first_patch + block * 4;
      const uint4 words =
          philox(make_uint4(kTransposed ? row_patch : column_patch,
                            kTransposed ? column_patch : row_patch, at.head, at.sequence),
                 seed);
      const uint2 own = half_of(words, odd), sent = half_of(words, !odd);
      const uint2 received = {__shfl_xor_sync(kAllLanes, sent.x, 4),
                              __shfl_xor_sync(kAllLanes, sent.y, 4)};
      blocks_[block] = odd ? received : own;
      blocks_[block + 1] = odd ? own : received;
    }
  }

  // Calls `visit(index, kept)` for each index into a Fragment's values.
  template <class Visit>
  FMHA_DEVICE void for_each(Visit visit) const {
    FMHA_UNROLL
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      bool high_kept, low_kept;
      __vibmax_u16x2(uniforms(blocks_[pair / 4], pair % 2, pair / 2 % 2), thresholds_, &high_kept,
                     &low_kept);
      visit(2 * pair, low_kept);
      visit(2 * pair + 1, high_kept);
    }
  }

 private:
  // The bytes for the patch's even or odd rows. Words go by query and their bytes by key.
  FMHA_DEVICE static uint2 half_of(uint4 words, bool odd) {
    if constexpr (kTransposed) {
      const uint32_t selector = odd ? 0x7531 : 0x6420;
      return {__byte_perm(words.x, words.y, selector), __byte_perm(words.z, words.w, selector)};
    } else {
      return odd ? uint2{words.y, words.w} : uint2{words.x, words.z};
    }
  }

  // The 16-bit uniforms of two adjacent columns, in the left or right half of a block.
  FMHA_DEVICE static uint32_t uniforms(uint2 block, bool lower_row, bool right) {
    if constexpr (kTransposed) {
      return __byte_perm(right ? block.y : block.x, 0, lower_row ? 0x3210 : 0x2301);
    } else {
      return __byte_perm(lower_row ? block.y : block.x, 0, right ? 0x3120 : 0x1302);
    }
  }
};

struct Dropout {
  uint2 seed;
  uint32_t threshold;

  template <bool kEnabled>
  FMHA_DEVICE static Dropout load(const fmha_problem& problem, const fmha_buffers& buffers) {
    if constexpr (!kEnabled) return {};
    return {*reinterpret_cast<const uint2*>(buffers.seed), problem.dropout_threshold};
  }

  template <int kColumns, bool kTransposed = false>
  FMHA_DEVICE DropoutBytes<kColumns, kTransposed> draw(ScorePosition at) const {
    return {seed, threshold, at};
  }
};

}  // namespace fmha
