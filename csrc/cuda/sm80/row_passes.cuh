// The memory-bound kernels around the backward, each with one warp for 16 queries of one head.
#pragma once

#include "cuda/sm80/query_sums.cuh"
#include "cuda/sm80/recount.cuh"
#include "cuda/sm80/results.cuh"

namespace fmha::sm80 {

constexpr int kRowPassWarps = 4;

struct RowPassParams {
  fmha_problem problem;
  fmha_buffers buffers;
};

struct Strip {
  Site site;
  int row;

  // Heads go fastest, as they do in memory.
  FMHA_DEVICE static Strip of_warp(Sequences call, unsigned block) {
    const QueryStrips strips{call};
    const unsigned index = block * kRowPassWarps + warp_uniform(threadIdx.x / kWarpSize);
    const unsigned heads = call.problem.groups * call.problem.heads;
    const int strip = index / heads, head = index % heads;
    if (strip >= strips.count()) return {{}, -1};
    const int sequence = strips.sequence_of(strip);
    return {{call[sequence], head / call.problem.heads, head % call.problem.heads},
            (strip - strips.first(sequence)) * kFragmentRows};
  }

  FMHA_DEVICE int rows() const { return row < 0 ? 0 : site.sequence.queries.length - row; }
};

// dot(grad_out, out) for the lane's two rows.
template <class Element, class Output>
FMHA_DEVICE float2 output_dots(Sequences call, const Strip& strip) {
  const fmha_problem& problem = call.problem;
  const int64_t first_row = strip.site.sequence.queries.start + strip.row + lane_row();
  float dots[2] = {};
#pragma unroll 2
  for (int column = lane_index() % 4 * 8; column < problem.value_dim; column += 32) {
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto offset = [&](const fmha_strides& strides) {
        return strip.site.offset(strides) + (first_row + 8 * r) * strides.row + column;
      };
      const bool present = lane_row() + 8 * r < strip.rows();
      float out[8], grad[8];
      load_eight<Output>(out, call.buffers.out, offset(problem.out), present);
      load_eight<Element>(grad, call.buffers.grad_out, offset(problem.grad_out), present);
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) dots[r] += out[i] * grad[i];
    }
  }
  return {quad_sum(dots[0]), quad_sum(dots[1])};
}

// With kSumsQueries it also zeroes the sums for dQ.
template <class C, bool kSumsQueries>
__global__ void __launch_bounds__(kRowPassWarps* kWarpSize)
    attention_row_terms(const __grid_constant__ RowPassParams params) {
  using Element = typename C::Element;
  const Sequences call{params.problem, params.buffers};
  UnownedRows(call, threadIdx.x, kRowPassWarps * kWarpSize).clear_gradients<Element>();
  const Strip strip = Strip::of_warp(call, blockIdx.x);
  if (strip.rows() <= 0) return;

  // Two lanes of each quad finish one of its rows each.
  const int lower = lane_index() % 2, own_row = lane_row() + 8 * lower;
  const bool owns_row = lane_index() % 4 < 2 && own_row < strip.rows();
  const int64_t own = strip.site.lse_index(call.problem, strip.row + own_row);
  const float lse = owns_row ? call.buffers.lse[own] : -kInfinity;
  const float grad_lse = owns_row && call.buffers.grad_lse ? call.buffers.grad_lse[own] : 0.f;
  if constexpr (kSumsQueries) QuerySums<C>(call, strip.site).clear(strip.site.head, strip.row);

  const float2 dots = call.problem.out_is_float32 ? output_dots<Element, float>(call, strip)
                                                  : output_dots<Element, Element>(call, strip);
  RowTerms terms = RowTerms::of<C::kScores>(lse, (lower ? dots.y : dots.x) - grad_lse);
  if (FMHA_RARELY(__any_sync(kAllLanes, needs_recount<C>(lse)))) {
    Recount<C>(call, strip.site, strip.row).correct(terms, lower, lse);
  }
  if (owns_row) reinterpret_cast<RowTerms*>(call.buffers.row_terms)[own] = terms;
}

// Scales and narrows the sums for dQ.
template <class C>
__global__ void __launch_bounds__(kRowPassWarps* kWarpSize)
    attention_finish_dq(const __grid_constant__ RowPassParams params) {
  const Sequences call{params.problem, params.buffers};
  const Strip strip = Strip::of_warp(call, blockIdx.x);
  if (strip.rows() <= 0) return;
  Fragment<C::kKeyDim> dq = QuerySums<C>(call, strip.site).read(strip.site.head, strip.row);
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
