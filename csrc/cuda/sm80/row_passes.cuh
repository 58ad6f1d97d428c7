// The memory-bound kernels around the backward, each with one warp for 16 queries of one head.
#pragma once

#include "cuda/sm80/query_sums.cuh"
#include "cuda/sm80/results.cuh"
#include "cuda/sm80/schedule.cuh"
#include "cuda/sm80/strip.cuh"

namespace fmha::sm80 {

constexpr int kRowPassWarps = 4;

struct RowPassParams {
  fmha_problem problem;
  fmha_buffers buffers;
};

using QueryStrips = QueryTiles<kFragmentRows>;

// Heads go fastest, as they do in memory.
FMHA_DEVICE Strip strip_of_warp(Sequences call) {
  const QueryStrips strips{call};
  const unsigned index = blockIdx.x * kRowPassWarps + warp_uniform(threadIdx.x / kWarpSize);
  const unsigned heads = call.problem.groups * call.problem.heads;
  const int strip = index / heads, head = index % heads;
  if (strip >= strips.count()) return {{}, -1};
  const int sequence = strips.sequence_of(strip);
  return {{call[sequence], head / call.problem.heads, head % call.problem.heads},
          (strip - strips.first(sequence)) * kFragmentRows};
}

// With kSumsQueries it also zeroes the sums for dQ.
template <class C, bool kSumsQueries>
__global__ void __launch_bounds__(kRowPassWarps* kWarpSize)
    attention_row_terms(const __grid_constant__ RowPassParams params) {
  using Element = typename C::Element;
  const Sequences call{params.problem, params.buffers};
  UnownedRows(call, threadIdx.x, kRowPassWarps * kWarpSize).clear_gradients<Element>();
  const Strip strip = strip_of_warp(call);
  if (strip.rows() <= 0) return;
  if constexpr (kSumsQueries) query_sums<C>(call, strip.site, strip.row).clear();
  const auto outputs = [&](auto element) {
    return Inputs<decltype(element)>{call, strip.site}.out().from(strip.row);
  };
  const Matrix<Element> grads = Inputs<Element>{call, strip.site}.grad_out().from(strip.row);
  find_row_terms<C, /*kAtOnce=*/64>(call, strip, outputs, grads, [](int, RowTerms) {});
}

// Scales and narrows the sums for dQ.
template <class C>
__global__ void __launch_bounds__(kRowPassWarps* kWarpSize)
    attention_finish_dq(const __grid_constant__ RowPassParams params) {
  const Sequences call{params.problem, params.buffers};
  const Strip strip = strip_of_warp(call);
  if (strip.rows() <= 0) return;
  Fragment<C::kKeyDim> dq = query_sums<C>(call, strip.site, strip.row).read();
  dq.scale(dq_factor(call.problem, strip.site));
  store_as<typename C::Element>(
      dq, query_destination(call.problem, call.buffers.dq, call.problem.key_dim, strip.site,
                            strip.row, 0));
}

inline Error launch_row_pass(void (*kernel)(RowPassParams), Sequences call, cudaStream_t stream) {
  const int64_t warps = QueryStrips{call}.count() * call.problem.groups * call.problem.heads;
  if (warps > UINT_MAX - kRowPassWarps) return fail("the call has over %u tiles", UINT_MAX);
  const unsigned blocks = (warps + kRowPassWarps - 1) / kRowPassWarps;
  return launch(kernel, {call.problem, call.buffers}, {blocks, kRowPassWarps * kWarpSize}, stream);
}

}  // namespace fmha::sm80
