// The decoder's entry point.
#pragma once

#include "attend.cuh"
#include "cuda/common/entry.cuh"
#include "merge.cuh"

namespace fmha::decoder {

// `kOverlap`: the GPU can start a kernel before the previous one has ended.
template <class C, bool kOverlap>
Error decode(const fmha_decode_problem& problem, const fmha_decode_buffers& buffers,
             cudaStream_t stream) {
  const Params p(problem, buffers, C::kBlockRows);
  const unsigned blocks = p.workers * p.groups * p.by_row_blocks.value;
  FMHA_TRY(launch(attend_kernel<C>, p, {blocks, C::kThreads, sizeof(SharedMemory<C>), kOverlap},
                  stream));
  if (p.splits == 1) return nullptr;
  const MergeParams merge = plan_merge<C>(p);
  const unsigned merge_blocks = p.sequences * merge.by_sequence_blocks.value;
  return launch(merge_kernel<C>, merge, {merge_blocks, kMergeThreads, 0, kOverlap}, stream);
}

}  // namespace fmha::decoder
