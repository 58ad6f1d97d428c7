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
constexpr int kMergedAtOnce = 8;  // A merge takes as long as its rounds of loads.

struct MergeParams {
  fmha_problem problem;
  fmha_buffers buffers;
  float unit;  // From a peak to a score.
  float keep_scale;
};

// A thread merges four columns of a row, in the order of the splits.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads, 6)
    attention_merge_pieces(const __grid_constant__ MergeParams params) {
  const fmha_problem& problem = params.problem;
  const Sequences call{problem, params.buffers};
  const Pieces pieces{call};
  const unsigned thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const unsigned heads = problem.groups * problem.heads, index = thread / (problem.value_dim / 4);
  const int column = 4 * thread - index * problem.value_dim, head = index % heads;
  const int batch = index / heads / problem.queries, row = index / heads % problem.queries;
  const Site site{{batch, batch, {0, problem.queries}}, head / problem.heads, head % problem.heads};
  const int64_t lse_index = site.lse_index(problem, row);

  const Destination to = output_destination(call, site, row, column);
  const float factor = params.unit * kLog2E;
  float peak = -kInfinity, total = 0.f;
  float4 sums{};
  const unsigned rows = pieces.rows();
  const float2* next_totals = pieces.totals(0) + lse_index;
  const float4* next_part = reinterpret_cast<const float4*>(pieces.outputs(0)) + thread;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  if (index >= pieces.rows()) return;
  const Boundaries starts = call.packed_queries();
  if (call.ragged() && (row < starts[0] || row >= starts[problem.sequences])) return;
  FMHA_NO_UNROLL
  for (int first = 0; first < problem.key_splits; first += kMergedAtOnce) {
    float2 own[kMergedAtOnce];
    float4 parts[kMergedAtOnce];
    float raised = peak;
    FMHA_UNROLL
    for (int i = 0; i < kMergedAtOnce; ++i) {
      const bool exists = first + i < problem.key_splits;
      own[i] = exists ? *next_totals : float2{-kInfinity, 0.f};
      parts[i] = exists ? *next_part : float4{};
      next_totals += rows, next_part += rows * (problem.value_dim / 4);
      raised = fmaxf(raised, own[i].x);
    }
    const float reference = raised == -kInfinity ? 0.f : raised;
    const float kept = fast_exp2((peak - reference) * factor);
    total *= kept;
    sums = {sums.x * kept, sums.y * kept, sums.z * kept, sums.w * kept};
    FMHA_UNROLL
    for (int i = 0; i < kMergedAtOnce; ++i) {
      const float weight = fast_exp2((own[i].x - reference) * factor);
      total += own[i].y * weight;
      sums = {sums.x + parts[i].x * weight, sums.y + parts[i].y * weight,
              sums.z + parts[i].z * weight, sums.w + parts[i].w * weight};
    }
    peak = raised;
  }

  RowTotals totals{{total == 0.f ? 0.f : __fdividef(1.f, total)},
                   {fmaf(peak, params.unit, __logf(total))}};
  totals.complete(call, site);
  const float scale = totals.normalizer[0] * params.keep_scale;
  sums = {sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale};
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
