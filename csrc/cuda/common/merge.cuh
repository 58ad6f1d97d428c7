// Merges the pieces that a forward has left, in a fixed order. A thread takes four columns of a
// row.
#pragma once

#include "cuda/common/entry.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/common/row_totals.cuh"

namespace fmha {

constexpr int kMergeThreads = 128, kMergeResident = 6;
constexpr int kMergedAtOnce = 8;  // A merge takes as long as its rounds of loads.

struct MergeParams {
  fmha_problem problem;
  fmha_buffers buffers;
  float unit;  // From a peak to a score.
  float keep_scale;

  // After a forward of configuration C.
  template <class C>
  static MergeParams of(Sequences call) {
    return {call.problem, call.buffers, C::kScores == kPlain ? call.problem.scale : 1.f,
            C::kDropout ? call.problem.keep_scale : 1.f};
  }

  FMHA_HOST_DEVICE Sequences call() const { return {problem, buffers}; }
  FMHA_HOST_DEVICE int row_threads() const {
    return Pieces{call()}.heads() * problem.value_dim / 4;
  }
};

class Merge {
  const MergeParams& params_;
  int head_, column_;  // The head is among those of all groups.
  float peak_ = -kInfinity, total_ = 0.f;
  float4 sums_{};

 public:
  // `thread` is one of the `row_threads()` of a row.
  FMHA_DEVICE Merge(const MergeParams& params, unsigned thread)
      : params_(params),
        head_(thread / (params.problem.value_dim / 4)),
        column_(4 * thread - head_ * params.problem.value_dim) {}

  // `count` rows of the pieces, `stride` apart.
  FMHA_DEVICE void add(int row, int stride, int count) {
    const Pieces pieces{params_.call()};
    const int64_t index = int64_t{row} * pieces.heads() + head_;
    const unsigned apart = stride * pieces.heads(), dim = params_.problem.value_dim;
    const float2* next_totals = pieces.totals() + index;
    const float4* next_part = reinterpret_cast<float4*>(pieces.outputs() + index * dim + column_);
    const float factor = params_.unit * kLog2E;
    FMHA_NO_UNROLL
    for (int first = 0; first < count; first += kMergedAtOnce) {
      float2 own[kMergedAtOnce];
      float4 parts[kMergedAtOnce];
      float raised = peak_;
      FMHA_UNROLL
      for (int i = 0; i < kMergedAtOnce; ++i) {
        const bool exists = first + i < count;
        own[i] = exists ? *next_totals : float2{-kInfinity, 0.f};
        parts[i] = exists ? *next_part : float4{};
        next_totals += apart, next_part += uint64_t{apart} * (dim / 4);
        raised = fmaxf(raised, own[i].x);
      }
      const float reference = raised == -kInfinity ? 0.f : raised;
      const float kept = fast_exp2((peak_ - reference) * factor);
      total_ *= kept;
      sums_ = {sums_.x * kept, sums_.y * kept, sums_.z * kept, sums_.w * kept};
      FMHA_UNROLL
      for (int i = 0; i < kMergedAtOnce; ++i) {
        const float weight = fast_exp2((own[i].x - reference) * factor);
        total_ += own[i].y * weight;
        sums_ = {sums_.x + parts[i].x * weight, sums_.y + parts[i].y * weight,
                 sums_.z + parts[i].z * weight, sums_.w + parts[i].w * weight};
      }
      peak_ = raised;
    }
  }

  // As the result of the sequence's `query`.
  template <class Element>
  FMHA_DEVICE void write(const Sequence& sequence, int query) const {
    const Sequences call = params_.call();
    const int group = unsigned(head_) / call.problem.heads;
    const Site site{sequence, group, head_ - group * call.problem.heads};
    RowTotals totals{{total_ == 0.f ? 0.f : __fdividef(1.f, total_)},
                     {fmaf(peak_, params_.unit, __logf(total_))}};
    totals.complete(call, site);
    const float scale = totals.normalizer[0] * params_.keep_scale;
    const float4 sums{sums_.x * scale, sums_.y * scale, sums_.z * scale, sums_.w * scale};
    const Destination to = output_destination(call, site, query, column_);
    if (call.problem.out_is_float32) {
      *reinterpret_cast<float4*>(to.row<float>(0)) = sums;
    } else if constexpr (sizeof(Element) == 2) {
      *reinterpret_cast<uint2*>(to.row<Element>(0)) = {pack<Element>(sums.x, sums.y),
                                                       pack<Element>(sums.z, sums.w)};
    }
    if (column_ == 0 && call.buffers.lse) {
      call.buffers.lse[site.lse_index(call.problem, query)] = totals.lse[0];
    }
  }
};

// Where the host has split every sequence alike.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kMergeResident)
    attention_merge_pieces(const __grid_constant__ MergeParams params) {
  let_next_kernel_start();
  const fmha_problem& problem = params.problem;
  const unsigned thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const unsigned row = thread / params.row_threads(), rows = problem.batch * problem.queries;
  const int batch = row / problem.queries, query = row % problem.queries;
  Merge merge(params, thread % params.row_threads());
  wait_for_previous_kernel();
  if (row >= rows) return;
  const Boundaries starts = params.call().packed_queries();
  if (params.call().ragged() && (query < starts[0] || query >= starts[problem.sequences])) return;
  merge.add(row, rows, problem.key_splits);
  merge.write<Element>({batch, batch, {0, problem.queries}}, query);
}

// Follows a forward, if that was split. Only small calls are.
template <class Element>
Error merge_pieces(const MergeParams& params, cudaStream_t stream, bool overlaps_previous = false) {
  const fmha_problem& problem = params.problem;
  if (problem.key_splits <= 1) return nullptr;
  const unsigned blocks =
      ceil_div(problem.batch * problem.queries * params.row_threads(), kMergeThreads);
  return launch(attention_merge_pieces<Element>, params,
                {blocks, kMergeThreads, 0, overlaps_previous}, stream);
}

}  // namespace fmha
