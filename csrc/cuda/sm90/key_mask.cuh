// A mask that is the same for all queries, over batched sequences: the one row of `by_query`.
//
// Triangle attention has one beside its bias. It leaves most tiles partial, so SparseMask would
// search for empty ones in vain, and then deal out the same bits for every row.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/sequence.cuh"

namespace fmha::sm90 {

// The bits of kKeys keys. What they say of keys past the sequence's end is arbitrary.
template <int kKeys>
struct KeyMask {
  uint32_t words[kKeys / 32];

  FMHA_DEVICE static bool present(Sequences call) {
    return call.buffers.cells != nullptr && call.problem.by_query.row == 0 &&
           call.buffers.range_start == nullptr;
  }

  // `key` is a multiple of 32.
  FMHA_DEVICE static KeyMask of(Sequences call, const Site& site, int key) {
    const uint32_t* const row = call.buffers.by_query + site.offset(call.problem.by_query);
    const unsigned last = (call.problem.keys - 1) / 32;
    KeyMask mask;
    FMHA_UNROLL
    for (int i = 0; i < kKeys / 32; ++i) mask.words[i] = __ldg(row + min(key / 32u + i, last));
    return mask;
  }

  // Where the keys are a fragment's columns.
  FMHA_DEVICE void hide(Fragment<kKeys>& scores) const {
    FMHA_UNROLL
    for (int i = 0; i < scores.kPerRow; ++i) {
      const bool is_visible = words[i / 8] >> lane_column() & 1u << (i / 2 % 4 * 8 + i % 2);
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) scores.at(r, i) = is_visible ? scores.at(r, i) : -kInfinity;
    }
  }
};

// Where the keys are a fragment's rows.
class KeyRowMask {
  uint32_t bits_;

 public:
  KeyRowMask() = default;

  // `key` is the fragment's first.
  FMHA_DEVICE KeyRowMask(Sequences call, const Site& site, int key)
      : bits_(KeyMask<32>::of(call, site, key & ~31).words[0] >> (key % 32 + lane_row())) {}

  template <int kQueries>
  FMHA_DEVICE void hide(Fragment<kQueries>& scores) const {
    FMHA_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      scores.values[i] = bits_ & 1u << i / 2 % 2 * 8 ? scores.values[i] : -kInfinity;
    }
  }
};

}  // namespace fmha::sm90
