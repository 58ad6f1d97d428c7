// Merges the rows that an agenda has left in pieces.
#pragma once

#include <algorithm>

#include "cuda/cache/agenda.cuh"

namespace fmha::cache {

constexpr int kResidentMerges = 5;  // More would spill.

// The main kernel lets this one start only once the agenda is written, so that is read early.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kResidentMerges)
    attention_merge_agenda(const __grid_constant__ MergeParams params) {
  let_next_kernel_start();
  const Agenda agenda{params.call()};
  const unsigned row_blocks = ceil_div(params.row_threads(), kMergeThreads);
  const unsigned blocks = agenda.summary()->merged_rows * row_blocks;
  FMHA_NO_UNROLL
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) {
    const unsigned thread = block % row_blocks * kMergeThreads + threadIdx.x;
    if (thread >= params.row_threads()) continue;
    const MergedRow row = agenda.merged_rows()[block / row_blocks];
    const Entry &own = agenda.entries()[row.entry], &prefix = agenda.entries()[kPrefix];
    const Span queries = own.sequence.queries, all = prefix.sequence.queries;
    Merge merge(params, thread);
    const int runs[][3] = {{own.first_piece + row.query, queries.length, own.splits},
                           {prefix.first_piece + queries.start + row.query - all.start, all.length,
                            own.shares ? prefix.splits : 0}};
    wait_for_previous_kernel();
    FMHA_UNROLL
    for (const auto& [first, stride, count] : runs) merge.add(first, stride, count);
    merge.write<Element>(own.sequence, row.query);
  }
  wait_for_previous_kernel();  // A kernel that follows this one takes both to have ended.
}

template <class Element>
Error merge(const MergeParams& params, cudaStream_t stream, bool overlaps_previous) {
  const fmha_problem& problem = params.problem;
  if (problem.piece_rows == 0) return nullptr;
  const int64_t most = int64_t{problem.queries} * ceil_div(params.row_threads(), kMergeThreads);
  const unsigned blocks = std::min<int64_t>(most, problem.multiprocessors * kResidentMerges);
  return launch(attention_merge_agenda<Element>, params,
                {blocks, kMergeThreads, 0, overlaps_previous}, stream);
}

}  // namespace fmha::cache
