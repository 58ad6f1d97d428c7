// The backward's float32 sums for dQ, to which every tile of keys adds.
//
// They are in the order of the LSE. fmha/backends/cutlass/_sm80/backward.py sizes them.
#pragma once

#include "cuda/common/sequence.cuh"
#include "cuda/common/strip_sums.cuh"

namespace fmha::sm80 {

// Of the strip that starts at `row`. Each atomic adds four values for each lane, or one.
template <class C>
FMHA_DEVICE auto query_sums(Sequences call, const Site& site, int row) {
  float* const all = static_cast<float*>(call.buffers.workspace);
  return StripSums<C::kKeyDim, C::kWideAtomics ? 4 : 1>{
      all + site.lse_index(call.problem, row) * C::kKeyDim, site.sequence.queries.length - row};
}

}  // namespace fmha::sm80
