// A forward whose keys are split among blocks: where each leaves its piece, and the merge.
//
// A piece keeps its peak and its sum apart. An LSE would round the sum away under a large peak.
#pragma once

#include "cuda/common/destinations.cuh"
#include "cuda/common/entry.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/common/row_totals.cuh"

namespace fmha {

// The workspace: for each split an output that is not normalised, then for each the peaks and sums
// of its rows. fmha/backends/_division.py sizes it with the same arithmetic.
struct Pieces {
  Sequences call;

  FMHA_HOST_DEVICE int64_t rows() const {
    const fmha_problem& p = call.problem;
    return int64_t{p.batch} * p.queries * p.groups * p.heads;
  }

  FMHA_DEVICE float* outputs(int split) const {
    return static_cast<float*>(call.buffers.workspace) + split * rows() * call.problem.value_dim;
  }

  // In the order of the LSE.
  FMHA_DEVICE float2* totals(int split) const {
    return reinterpret_cast<float2*>(outputs(call.problem.key_splits)) + split * rows();
  }

  FMHA_DEVICE Destination destination(const Site& site, int split, int row, int column) const {
    return query_destination(call.problem, outputs(split), call.problem.value_dim, site, row,
                             column);
  }

  // For the first `rows` of a fragment's rows. Two lanes of each quad write one of its rows each.
  template <class Softmax>
  FMHA_DEVICE void store_totals(const Site& site, int split, int row, int rows,
                                const Softmax& softmax) const {
    const float2 upper = softmax.piece(0), lower = softmax.piece(1);
    const float2 own = lane_index() % 2 ? lower : upper;
    const int own_row = lane_row() + lane_index() % 2 * 8;
    if (lane_index() % 4 < 2 && own_row < rows) {
      totals(split)[site.lse_index(call.problem, row + own_row)] = {
          own.x, site.sequence.broken ? kNaN : own.y};
    }
  }
};

constexpr int kMergeThreads = 128;

struct MergeParams {
  fmha_problem problem;
  fmha_buffers buffers;
  float unit;  // From a peak to a score.
  float keep_scale;
};

// A thread merges four columns of a row, in the order of the splits.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads)
    attention_merge_pieces(const __grid_constant__ MergeParams params) {
  const fmha_problem& problem = params.problem;
  const Sequences call{problem, params.buffers};
  const Pieces pieces{call};
  const unsigned thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const unsigned heads = problem.groups * problem.heads, index = thread / (problem.value_dim / 4);
  const int column = 4 * thread - index * problem.value_dim, head = index % heads;
  const int batch = index / heads / problem.queries, row = index / heads % problem.queries;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  if (index >= pieces.rows()) return;
  const Boundaries starts = call.packed_queries();
  if (call.ragged() && (row < starts[0] || row >= starts[problem.sequences])) return;
  const Site site{{batch, batch, {0, problem.queries}}, head / problem.heads, head % problem.heads};
  const int64_t lse_index = site.lse_index(problem, row);

  const float factor = params.unit * kLog2E;
  float peak = -kInfinity, total = 0.f;
  float4 sums{};
#pragma unroll 8
  for (int split = 0; split < problem.key_splits; ++split) {
    const float2 own = pieces.totals(split)[lse_index];
    const float4 part = reinterpret_cast<const float4*>(pieces.outputs(split))[thread];
    const float raised = fmaxf(peak, own.x), reference = raised == -kInfinity ? 0.f : raised;
    const float kept = fast_exp2((peak - reference) * factor);
    const float weight = fast_exp2((own.x - reference) * factor);
    total = total * kept + own.y * weight;
    sums = {sums.x * kept + part.x * weight, sums.y * kept + part.y * weight,
            sums.z * kept + part.z * weight, sums.w * kept + part.w * weight};
    peak = raised;
  }

  RowTotals totals{{total == 0.f ? 0.f : __fdividef(1.f, total)},
                   {fmaf(peak, params.unit, __logf(total))}};
  totals.complete(call, site);
  const float scale = totals.normalizer[0] * params.keep_scale;
  sums = {sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale};
  const Destination to = output_destination(call, site, row, column);
  if (problem.out_is_float32) {
    *reinterpret_cast<float4*>(to.row<float>(0)) = sums;
  } else if constexpr (sizeof(Element) == 2) {
    *reinterpret_cast<uint2*>(to.row<Element>(0)) = {pack<Element>(sums.x, sums.y),
                                                     pack<Element>(sums.z, sums.w)};
  }
  if (column == 0 && call.buffers.lse) call.buffers.lse[lse_index] = totals.lse[0];
}

// Follows a forward of configuration C, if that was split. Only small calls are.
template <class C>
Error merge_pieces(Sequences call, cudaStream_t stream, bool overlaps_previous = false) {
  const fmha_problem& problem = call.problem;
  if (problem.key_splits <= 1) return nullptr;
  const unsigned blocks = ceil_div(Pieces{call}.rows() * problem.value_dim / 4, kMergeThreads);
  return launch(attention_merge_pieces<typename C::Element>,
                {problem, call.buffers, C::kScores == kPlain ? problem.scale : 1.f,
                 C::kDropout ? problem.keep_scale : 1.f},
                {blocks, kMergeThreads, 0, overlaps_previous}, stream);
}

}  // namespace fmha
