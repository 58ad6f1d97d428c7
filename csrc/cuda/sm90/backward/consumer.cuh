// What the two backward main loops share: their place in the pipelines and in the tensors.
#pragma once

#include "cuda/common/destinations.cuh"
#include "cuda/common/row_terms.cuh"
#include "cuda/sm90/backward/gradients.cuh"
#include "cuda/sm90/backward/layout.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmha::sm90::backward {

template <class C>
struct ConsumerState : WorkReceiver<C> {
  using WorkReceiver<C>::shared, WorkReceiver<C>::work, WorkReceiver<C>::key_at;

  const Params<C>& params;
  const int warpgroup;
  const int warp_row;  // This warp's first row among the warpgroup's 64.
  const Dropout dropout;
  Cursor<C::kQueryStages> query_at;
  Cursor<C::kGradStages> grad_at;
  Cursor<Shared<C>::kScoreStages> score_at;
  Cursor<C::kBiasStages> bias_at;
  Cursor<C::DqSink::kStages> dq_at;

  FMHA_DEVICE ConsumerState(const Params<C>& params, Shared<C>& shared, int warp)
      : WorkReceiver<C>{shared},
        params(params),
        warpgroup(warp / kWarpgroupWarps),
        warp_row(warp % kWarpgroupWarps * kFragmentRows),
        dropout(Dropout::load<C::kDropout>(params.problem, params.buffers)) {}

  FMHA_DEVICE auto& k() const { return shared.k[key_at.stage()]; }
  FMHA_DEVICE auto& v() const { return shared.v[key_at.stage()]; }
  FMHA_DEVICE auto& q() const { return shared.q[query_at.stage()]; }
  FMHA_DEVICE auto& grad_out() const { return shared.grad_out[grad_at.stage()]; }
  FMHA_DEVICE auto& statistics() const { return shared.statistics[query_at.stage()]; }
  FMHA_DEVICE const Step& step() const { return shared.steps[query_at.stage()]; }
  FMHA_DEVICE auto& score_grads() const { return shared.score_grads[score_at.stage()]; }

  FMHA_DEVICE void next_stages() {
    query_at.advance();
    grad_at.advance();
    score_at.advance();
  }

  FMHA_DEVICE ScorePosition position(int row, int column) const {
    const Site site = step().site(work());
    return {site.sequence.index, site.flat_head(params.problem), row, column};
  }

  // A function from a row of the step's tile to its offset, which is subtracted from the scores
  // before `normalize`. The copy of the statistics has brought the records into the L1 cache.
  FMHA_DEVICE auto offsets() const {
    const Site site = step().site(work());
    const int query = step().query_tile * C::kTileQueries;
    const RowRecord* const records =
        params.workspace.records + site.lse_index(params.problem, query);
    const int rows = site.sequence.queries.length - query;
    return [=](int row) { return row < rows ? records[row].offset : 0.f; };
  }

  // Turns scores into the base-2 logarithms of their probabilities. `shift(i)` belongs to the
  // fragment's i-th value.
  template <int kColumns, class Shift>
  FMHA_DEVICE void normalize(Fragment<kColumns>& scores, uint32_t flags, Shift shift) const {
    const bool late = C::kNatural && flags & kIsLarge;  // The base changes after the subtraction.
    const float factor = !C::kNatural ? params.log2_scale : late ? 1.f : kLog2E;
    FMHA_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      scores.values[i] = fmaf(scores.values[i], factor, -shift(i));
    }
    if (FMHA_RARELY(late)) scores.scale(kLog2E);
  }

  FMHA_DEVICE float dv_scale() const { return C::kDropout ? params.problem.keep_scale : 1.f; }

  // In dk or dv, from `key` of the current tile and `column` on.
  FMHA_DEVICE Destination destination(bool of_values, int key, int column) const {
    const fmha_problem& problem = params.problem;
    return key_destination(problem, of_values ? params.buffers.dv : params.buffers.dk,
                           of_values ? problem.value_dim : problem.key_dim, work().site,
                           work().key_tile * C::kTileKeys + key, column);
  }

  // The same in their sums, for a work that accumulates.
  FMHA_DEVICE Destination sums(bool of_values, int key, int column) const {
    const fmha_problem& problem = params.problem;
    const Span keys = work().site.sequence.keys;
    const int row = work().key_tile * C::kTileKeys + key;
    const int dim = of_values ? problem.value_dim : problem.key_dim;
    const int64_t strand = C::Scratch::strand(problem, work().site);
    return {of_values ? params.workspace.dv : params.workspace.dk,
            (strand * problem.keys + keys.start + row) * dim + column, dim, keys.length - row,
            dim - column};
  }
};

}  // namespace fmha::sm90::backward
