// Merges the pieces that a forward has left, in a fixed order.
#pragma once

#include "cuda/common/entry.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/common/row_totals.cuh"

namespace fmha {

constexpr int kMergeThreads = 128, kMergeResident = 5;
// A merge takes as long as its rounds of loads, so a thread has this many of four columns in
// flight. They are of as many pieces or, where the rows are too many to run at once, of kBroad
// places.
constexpr int kMergedAtOnce = 8, kBroad = 4;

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

  FMHA_HOST_DEVICE unsigned row_threads(int places) const {
    return Pieces{call()}.heads() * problem.value_dim / 4 / places;
  }

  FMHA_HOST_DEVICE bool is_broad(int rows) const {
    const int64_t resident = problem.multiprocessors * kMergeResident * kMergeThreads;
    return int64_t{rows} * row_threads(1) > 2 * resident && problem.value_dim % (4 * kBroad) == 0;
  }
};

// Of kPlaces runs of four columns, spread evenly over one head of one row.
template <int kPlaces>
class Merge {
  static constexpr int kPieces = kMergedAtOnce / kPlaces;

  const MergeParams& params_;
  const unsigned apart_;  // From one place to the next, in fours of columns.
  const int head_;        // Among those of all groups.
  const int column_;
  float peak_ = -kInfinity, total_ = 0.f;
  float4 sums_[kPlaces] = {};

 public:
  // `thread` is one of the `row_threads` of a row.
  FMHA_DEVICE Merge(const MergeParams& params, unsigned thread)
      : params_(params),
        apart_(params.problem.value_dim / 4u / kPlaces),
        head_(thread / apart_),
        column_(4 * (thread - head_ * apart_)) {}

  // `count` rows of the pieces, `stride` apart.
  FMHA_DEVICE void add(int row, int stride, int count) {
    const Pieces pieces{params_.call()};
    const int64_t index = int64_t{row} * pieces.heads() + head_;
    const unsigned step = stride * pieces.heads(), dim = params_.problem.value_dim;
    const float2* next_totals = pieces.totals() + index;
    const float4* next_part = reinterpret_cast<float4*>(pieces.outputs() + index * dim + column_);
    const float factor = params_.unit * kLog2E;
    FMHA_NO_UNROLL
    for (int first = 0; first < count; first += kPieces) {
      float2 own[kPieces];
      float4 parts[kPieces][kPlaces];
      FMHA_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const bool exists = first + i < count;
        own[i] = exists ? *next_totals : float2{-kInfinity, 0.f};
        FMHA_UNROLL
        for (int j = 0; j < kPlaces; ++j) parts[i][j] = exists ? next_part[j * apart_] : float4{};
        next_totals += step, next_part += uint64_t{step} * (dim / 4);
      }
      // One piece after another, so that the bits do not depend on kPlaces.
      FMHA_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const float raised = fmaxf(peak_, own[i].x);
        const float reference = raised == -kInfinity ? 0.f : raised;
        const float kept = fast_exp2((peak_ - reference) * factor);
        const float weight = fast_exp2((own[i].x - reference) * factor);
        const auto mixed = [&](float sum, float part) {
          return fmaf(part, weight, __fmul_rn(sum, kept));
        };
        total_ = mixed(total_, own[i].y);
        FMHA_UNROLL
        for (int j = 0; j < kPlaces; ++j) {
          const float4 sum = sums_[j], part = parts[i][j];
          sums_[j] = {mixed(sum.x, part.x), mixed(sum.y, part.y), mixed(sum.z, part.z),
                      mixed(sum.w, part.w)};
        }
        peak_ = raised;
      }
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
    const Destination to = output_destination(call, site, query, column_);
    FMHA_UNROLL
    for (int j = 0; j < kPlaces; ++j) {
      const float4 sums{sums_[j].x * scale, sums_[j].y * scale, sums_[j].z * scale,
                        sums_[j].w * scale};
      if (call.problem.out_is_float32) {
        reinterpret_cast<float4*>(to.row<float>(0))[j * apart_] = sums;
      } else if constexpr (sizeof(Element) == 2) {
        reinterpret_cast<uint2*>(to.row<Element>(0))[j * apart_] = {pack<Element>(sums.x, sums.y),
                                                                    pack<Element>(sums.z, sums.w)};
      }
    }
    if (column_ == 0 && call.buffers.lse) {
      call.buffers.lse[site.lse_index(call.problem, query)] = totals.lse[0];
    }
  }
};

// Where the host has split every sequence alike.
template <class Element, int kPlaces>
__global__ void __launch_bounds__(kMergeThreads, kMergeResident)
    attention_merge_pieces(const __grid_constant__ MergeParams params) {
  let_next_kernel_start();
  const fmha_problem& problem = params.problem;
  const unsigned thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const unsigned row_threads = params.row_threads(kPlaces);
  const unsigned row = thread / row_threads, split_rows = Pieces{params.call()}.split_rows();
  const unsigned rows = problem.batch * split_rows;
  const int batch = row / split_rows, query = row % split_rows;
  Merge<kPlaces> merge(params, thread % row_threads);
  wait_for_previous_kernel();
  if (row >= rows) return;
  const Boundaries starts = params.call().packed_queries();
  if (params.call().ragged() && (query < starts[0] || query >= starts[problem.sequences])) return;
  merge.add(row, rows, problem.key_splits);
  merge.template write<Element>({batch, batch, {0, problem.queries}}, query);
}

// Follows a forward, if that was split.
template <class Element>
Error merge_pieces(const MergeParams& params, cudaStream_t stream, bool overlaps_previous = false) {
  const fmha_problem& problem = params.problem;
  if (problem.key_splits <= 1) return nullptr;
  const int rows = problem.batch * Pieces{params.call()}.split_rows();
  const bool is_broad = params.is_broad(rows);
  const unsigned blocks = ceil_div(rows * params.row_threads(is_broad ? kBroad : 1), kMergeThreads);
  return launch(
      is_broad ? attention_merge_pieces<Element, kBroad> : attention_merge_pieces<Element, 1>,
      params, {blocks, kMergeThreads, 0, overlaps_previous}, stream);
}

}  // namespace fmha
