// A tile's key mask in shared memory, in a form that a staged bias applies at almost no cost.
//
// Widening a bias takes an instruction for each score. As a permutation of bytes, the same one can
// put -inf in its place. A predicate then keeps the product out, since that too might be NaN.
#pragma once

#include "cuda/sm90/key_mask.cuh"

namespace fmha::sm90::forward {

template <int kKeys>
class StagedKeyMask {
  // Of a pair of biases and -inf, what is to be the upper half of a word.
  static constexpr uint32_t kLow = 0x1044, kHigh = 0x3244, kHidden = 0x7644;

  // Both are by the lane of a quad, and then in the order of its keys.
  uint4 selectors_[kKeys / 16][4];
  uint32_t visible_[4];

 public:
  // A lane's part: two pairs of keys, eight apart. Each is 0 if that key is hidden.
  struct Fetched {
    uint32_t keys[4];
  };

  // For a whole warp, which passes the results on to `store`.
  FMHA_DEVICE static Fetched fetch(Sequences call, const Site& site, int key) {
    const int lane = lane_index(), word = key + lane / 8 * 32;
    const auto bit = [&](int i) { return lane / 4 % 2 * 16 + lane_column() + i / 2 * 8 + i % 2; };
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
    static_assert(kKeys <= 4 * kWarpSize);
    const int lane = lane_index();
    uint32_t visible = 0, selectors[4];
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      visible |= (__ballot_sync(kAllLanes, fetched.keys[i]) >> lane % 4 & 0x11111111) << i;
      selectors[i] = !fetched.keys[i] ? kHidden : i % 2 ? kHigh : kLow;
    }
    if (lane < kKeys / 4) {
      selectors_[lane / 4][lane % 4] = {selectors[0], selectors[1], selectors[2], selectors[3]};
    }
    if (lane < 4) visible_[lane] = visible;
    __syncwarp();
  }

  // scores = scores * factor + bias, or -inf. Registers allow only 16 keys' loads at a time.
  template <class Element, class Tile>
  FMHA_DEVICE void scale_and_add(Fragment<kKeys>& scores, float factor, Tile& bias, int row) const {
    const uint32_t visible = visible_[lane_index() % 4];
    FMHA_UNROLL
    for (int n = 0; n < kKeys / 16; ++n) {
      PackedFragment<16> pairs;
      bias.load(pairs, row, 16 * n);
      const uint4 own = selectors_[n][lane_index() % 4];
      const uint32_t selectors[] = {own.x, own.y, own.z, own.w};
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) {
        FMHA_UNROLL
        for (int r = 0; r < 2; ++r) {
          const float term = widened<Element>(pairs.words[i / 2 * 2 + r], selectors[i]);
          float& score = scores.at(r, 4 * n + i);
          score = with_product_if(visible & 1u << (4 * n + i), term, score, factor);
        }
      }
    }
  }

 private:
  template <class Element>
  FMHA_DEVICE static float widened(uint32_t pair, uint32_t selector) {
    const uint32_t minus_infinity = kIsHalf<Element> ? 0xfc000000 : 0xff800000;
    uint32_t word;  // __byte_perm would first mask the selector.
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(pair), "r"(minus_infinity), "r"(selector));
    return kIsHalf<Element> ? unpack<Element>(word).y : __uint_as_float(word);
  }

  // In C++ this becomes a branch, and the compiler then loads `factor` anew in each.
  FMHA_DEVICE static float with_product_if(uint32_t is_due, float sum, float x, float factor) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p fma.rn.f32 %0, %2, %3, %0; }"
        : "+f"(sum)
        : "r"(is_due), "f"(x), "f"(factor));
    return sum;
  }
};

}  // namespace fmha::sm90::forward
