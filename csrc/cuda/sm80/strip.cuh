// The 16 queries of one head that a warp holds, and what a backward must know of their rows.
#pragma once

#include "cuda/sm80/recount.cuh"

namespace fmha::sm80 {

struct Strip {
  Site site;
  int row;  // Negative where a warp has no strip.

  FMHA_DEVICE int rows() const { return row < 0 ? 0 : site.sequence.queries.length - row; }
};

// dot(grad_out, out) for the lane's two rows, with the loads for kAtOnce columns in flight.
template <int kAtOnce, class Output, class Element>
FMHA_DEVICE float2 output_dots(const Matrix<Output>& outputs, const Matrix<Element>& grads) {
  float dots[2] = {};
  FMHA_NO_UNROLL
  for (int first = 0; first < grads.columns; first += kAtOnce) {
    FMHA_UNROLL
    for (int i = 0; i < kAtOnce / 16; ++i) {
      // Loads without a condition go out together.
      const int r = i % 2, row = min(lane_row() + 8 * r, grads.rows - 1);
      const int wanted = first + i / 2 * 32 + lane_index() % 4 * 8;
      const int column = min(wanted, grads.columns - 8);
      float out[8], grad[8], dot = 0.f;
      load_eight<Output>(out, outputs.first, row * outputs.stride + column, true);
      load_eight<Element>(grad, grads.first, row * grads.stride + column, true);
      FMHA_UNROLL
      for (int j = 0; j < 8; ++j) dot += out[j] * grad[j];
      dots[r] += column == wanted ? dot : 0.f;
    }
  }
  return {quad_sum(dots[0]), quad_sum(dots[1])};
}

// For a whole warp. Calls `keep(row, terms)` in one lane for each of the strip's rows.
// `outputs(element)` gives its rows of the output, whose elements are of that type.
template <class C, int kAtOnce, class Outputs, class Keep>
FMHA_DEVICE void find_row_terms(Sequences call, const Strip& strip, Outputs outputs,
                                const Matrix<typename C::Element>& grads, Keep keep) {
  using Element = typename C::Element;
  // Two lanes of each quad finish one of its rows each.
  const int lower = lane_index() % 2, own_row = lane_row() + 8 * lower;
  const bool owns_row = lane_index() % 4 < 2 && own_row < strip.rows();
  const int64_t own = strip.site.lse_index(call.problem, strip.row + own_row);
  const float lse = owns_row ? call.buffers.lse[own] : -kInfinity;
  const float grad_lse = owns_row && call.buffers.grad_lse ? call.buffers.grad_lse[own] : 0.f;

  const float2 dots = call.problem.out_is_float32
                          ? output_dots<32>(outputs(0.f), grads)
                          : output_dots<kAtOnce>(outputs(Element(0.f)), grads);
  RowTerms terms = RowTerms::of<C::kScores>(lse, (lower ? dots.y : dots.x) - grad_lse);
  if (FMHA_RARELY(__any_sync(kAllLanes, needs_recount<C>(lse)))) {
    Recount<C> recount(call, strip.site, strip.row);
    recount.add_all();
    recount.correct(terms, lower, lse);
  }
  if (!owns_row) return;
  if (call.buffers.row_terms) reinterpret_cast<RowTerms*>(call.buffers.row_terms)[own] = terms;
  keep(own_row, terms);
}

}  // namespace fmha::sm80
