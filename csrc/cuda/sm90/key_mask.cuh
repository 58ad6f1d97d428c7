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

// The same in shared memory, with 16 bits for each key. At a hidden key it makes the product 0 and
// the bias -inf, since either might be NaN.
template <int kKeys>
class StagedKeyMask {
  uint4 visible_[kKeys / 32][4];  // By the lane of a quad, and then by the block of eight keys.

 public:
  // A lane's part: two pairs of keys, eight apart. Each is 0 if that key is hidden.
  struct Fetched {
    uint32_t keys[4];
  };

  // For a whole warp, which passes the results on to `store`.
  FMHA_DEVICE static Fetched fetch(Sequences call, const Site& site, int key) {
    const int lane = lane_index(), word = key + lane / 8 * 32;
    const auto bit = [&](int i) { return lane % 2 * 16 + lane / 2 % 4 * 2 + i / 2 * 8 + i % 2; };
    Fetched fetched;
    if (const uint8_t* const bytes = call.buffers.key_mask) {
      const uint8_t* const row = bytes + site.offset(call.problem.key_mask);
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int own = min(word + bit(i), call.problem.keys - 1);
        fetched.keys[i] = __ldg(indexed(row, own, call.problem.key_mask.column));
      }
    } else {
      const uint32_t bits = KeyMask<32>::of(call, site, word).words[0];
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) fetched.keys[i] = bits >> bit(i) & 1;
    }
    return fetched;
  }

  FMHA_DEVICE void store(const Fetched& fetched) {
    const auto pair = [&](int i) {
      return (fetched.keys[i] ? 0xffff : 0) | (fetched.keys[i + 1] ? 0xffff0000 : 0);
    };
    if (lane_index() < kKeys / 4) {
      reinterpret_cast<uint2*>(visible_)[lane_index()] = {pair(0), pair(2)};
    }
    __syncwarp();
  }

  template <class Element>
  FMHA_DEVICE void hide(Fragment<kKeys>& products, PackedFragment<kKeys>& bias) const {
    constexpr uint32_t kHidden = kIsHalf<Element> ? 0xfc00fc00 : 0xff80ff80;
    FMHA_UNROLL
    for (int n = 0; n < kKeys / 32; ++n) {
      const uint4 own = visible_[n][lane_index() % 4];
      const uint32_t blocks[] = {own.x, own.y, own.z, own.w};
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) {
        uint32_t& word = bias.words[8 * n + i];
        word = (word & blocks[i / 2]) | (kHidden & ~blocks[i / 2]);
        float* const pair = products.values + 2 * (8 * n + i);
        pair[0] = blocks[i / 2] & 1 ? pair[0] : 0.f;
        pair[1] = blocks[i / 2] >> 31 ? pair[1] : 0.f;
      }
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
