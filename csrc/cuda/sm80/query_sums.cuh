// The backward's float32 sums for dQ, to which every tile of keys adds.
//
// They are kept as fragments of 16 queries, in register order, so that a warp's atomics touch whole
// cache lines. fmha/backends/cutlass/_sm80/backward.py sizes them with the same arithmetic.
#pragma once

#include "cuda/sm80/schedule.cuh"
#include "cuda/sm80/scores.cuh"

namespace fmha::sm80 {

using QueryStrips = QueryTiles<kFragmentRows>;

template <class C>
class QuerySums {
  static constexpr int kBlockValues = kFragmentRows * 8;
  static constexpr int kStripValues = kFragmentRows * C::kKeyDim;
  // Each atomic covers a run of memory: four values for each lane, or one.
  static constexpr int kLaneStep = C::kWideAtomics ? 4 : 1;

  float* first_;
  int64_t head_values_;

 public:
  FMHA_DEVICE QuerySums(Sequences call, const Site& site) {
    const QueryStrips strips{call};
    head_values_ = strips.count() * kStripValues;
    first_ = static_cast<float*>(call.buffers.workspace) +
             site.group * call.problem.heads * head_values_ +
             int64_t{strips.first(site.sequence.index)} * kStripValues;
  }

  template <int kColumns>
  FMHA_DEVICE void add(const Fragment<kColumns>& fragment, int head, int row, int column) const {
    float* const first = at(head, row, column) + lane_index() * kLaneStep;
    FMHA_UNROLL
    for (int block = 0; block < kColumns / 8; ++block) {
      float* const own = first + block * kBlockValues;
      if constexpr (C::kWideAtomics) {
        atomicAdd(reinterpret_cast<float4*>(own), fragment.block(block));
      } else {
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) atomicAdd(own + i * kWarpSize, fragment.values[4 * block + i]);
      }
    }
  }

  FMHA_DEVICE Fragment<C::kKeyDim> read(int head, int row) const {
    const float* const first = at(head, row, 0) + lane_index() * kLaneStep;
    Fragment<C::kKeyDim> fragment;
    FMHA_UNROLL
    for (int block = 0; block < C::kKeyDim / 8; ++block) {
      const float* const own = first + block * kBlockValues;
      if constexpr (C::kWideAtomics) {
        fragment.set_block(block, *reinterpret_cast<const float4*>(own));
      } else {
        fragment.set_block(block, {own[0], own[kWarpSize], own[2 * kWarpSize], own[3 * kWarpSize]});
      }
    }
    return fragment;
  }

  FMHA_DEVICE void clear(int head, int row) const {
    float4* const first = reinterpret_cast<float4*>(at(head, row, 0)) + lane_index();
    FMHA_UNROLL
    for (int block = 0; block < C::kKeyDim / 8; ++block) first[block * kWarpSize] = {};
  }

 private:
  FMHA_DEVICE float* at(int head, int row, int column) const {
    return first_ + head * head_values_ + int64_t{row} * C::kKeyDim + column * kFragmentRows;
  }
};

}  // namespace fmha::sm80
