// What a backward needs to know about each row of scores.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/common/sparse_mask.cuh"

namespace fmha {

// A probability is exp2((score - lse) * log2(e) - log2_ties). A row without keys has `lse` +inf
// and `delta` 0, so its probabilities and gradients vanish without a mask.
struct alignas(16) RowTerms {
  float lse;
  float delta;  // dot(grad_out, out) - grad_lse
  float log2_ties;
};

// Eight consecutive elements, or zeros.
template <class Element>
FMHA_DEVICE void load_eight(float (&values)[8], const void* tensor, int64_t offset, bool present) {
  const uint4* const source =
      reinterpret_cast<const uint4*>(static_cast<const Element*>(tensor) + offset);
  FMHA_UNROLL
  for (int piece = 0; piece < sizeof(Element) / 2; ++piece) {
    const uint4 loaded = present ? source[piece] : uint4{};
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Element, float>) {
        values[4 * piece + i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack<Element>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }
}

// A bias such as finfo.min on a whole row swamps its products, and leaves its LSE no bits for the
// logarithm of the sum. That sum is then the number of visible keys whose bias equals the LSE.
//
// Called by a whole warp, each lane with a query of its own or an LSE of -inf. Returns 0 for a row
// that is not swamped.
template <class Element>
FMHA_DEVICE float log2_ties(Sequences call, const Site& site, int own_query, float own_lse) {
  constexpr float kSwamping = 1 << 26;
  if (call.buffers.bias == nullptr) return 0.f;
  const BandMask band = BandMask::of(call.problem, site.sequence);
  const SparseMask sparse{call, site};
  int own_ties = 1;
  uint32_t swamped =
      __ballot_sync(kAllLanes, fabsf(own_lse) >= kSwamping && fabsf(own_lse) < kInfinity);
  for (; swamped != 0; swamped &= swamped - 1) {
    const int owner = __ffs(swamped) - 1;
    const int query = __shfl_sync(kAllLanes, own_query, owner);
    const float lse = __shfl_sync(kAllLanes, own_lse, owner);
    const Range keys = band.seen({query, query + 1});
    int ties = 0;
    for (int key = keys.begin + lane_index(); key < keys.end; key += kWarpSize) {
      ties += bias_at<Element>(call, site, query, key) == lse && sparse.visible(query, key);
    }
    ties = __reduce_add_sync(kAllLanes, ties);
    if (lane_index() == owner) own_ties = max(ties, 1);
  }
  return __log2f(own_ties);
}

}  // namespace fmha
