// The backward in one pass, for heads whose dK and dV fit a block's registers.
//
// A block keeps a tile of keys and values, and streams the queries of every head in the group past
// it. P and dS go through shared memory, so each of the five products divides among the warps in
// the way that reads least.
#pragma once

#include "cuda/sm80/row_passes.cuh"

namespace fmha::sm80::backward {

template <class C>
struct Shared {
  template <int kRows, int kColumns>
  using Of = Tile<typename C::Element, kRows, kColumns>;

  struct Queries {
    Of<C::kTileQueries, C::kKeyDim> q;
    Of<C::kTileQueries, C::kValueDim> grad_out;
    RowTerms terms[C::kTileQueries];
  };

  Of<C::kTileKeys, C::kKeyDim> k;
  Of<C::kTileKeys, C::kValueDim> v;
  Of<C::kTileQueries, C::kTileKeys> probabilities, score_grads;
  Queries queries[C::kStages];
};

// sums += transpose(weights) * rows, where both have a row for each query.
template <int kQueries, class Grid, class WeightTile, class RowTile>
FMHA_DEVICE void sum_over_queries(Sums<Grid>& sums, const WeightTile& weights, const RowTile& rows,
                                  int warp) {
  multiply<kQueries>(sums, columns_of<kLeft, Grid::kHeight>(weights, Grid::row(warp)),
                     columns_of<kRight, Grid::kWidth>(rows, Grid::column(warp)));
}

// Without kSumsQueries it leaves dQ to another pass.
template <class C, bool kSumsQueries>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kResidentBlocks)
    attention_backward(const __grid_constant__ Params<kKeyAxis, C::kTileKeys> params) {
  using Element = typename C::Element;
  using ScoreGrid = WarpGrid<C::kTileQueries, C::kTileKeys, C::kScoreRowWarps, C::kWarps>;
  using DqGrid = WarpGrid<C::kTileQueries, C::kKeyDim, C::kQueryRowWarps, C::kWarps>;
  using DkGrid = WarpGrid<C::kTileKeys, C::kKeyDim, C::kKeyRowWarps, C::kWarps>;
  using DvGrid = WarpGrid<C::kTileKeys, C::kValueDim, C::kKeyRowWarps, C::kWarps>;
  constexpr int kThreads = C::kWarps * kWarpSize;
  constexpr bool kTwoStages = C::kStages == 2;

  const Sequences call = params.call();
  const fmha_problem& problem = params.problem;
  const Work work = params.schedule.work(call);
  if (work.rows.empty()) return;
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const int queries = work.site.sequence.queries.length;

  Walk<kKeyAxis, C::kTileQueries, C::kTileKeys, C::kSparse> walk(call, work,
                                                                 params.schedule.splits);
  const auto fetch = [&](typename Shared<C>::Queries& stage, const Step& step) {
    if (!step.exists()) return;
    const Site site = walk.site(step);
    const Inputs<Element> inputs{call, site};
    stage.q.template fill<kThreads>(inputs.q().from(step.first));
    stage.grad_out.template fill<kThreads>(inputs.grad_out().from(step.first));
    fill_row_terms<kThreads>(stage.terms, row_terms_of(call, site) + step.first,
                             queries - step.first);
    commit_copies();
  };
  Step step = walk.next();
  if (step.exists()) {
    const Inputs<Element> inputs{call, work.site};
    shared.k.template fill<kThreads>(inputs.k().from(work.rows.begin));
    shared.v.template fill<kThreads>(inputs.v().from(work.rows.begin));
  }
  fetch(shared.queries[0], step);

  const Dropout dropout = Dropout::load<C::kDropout>(problem, call.buffers);
  Sums<DkGrid> dk;
  Sums<DvGrid> dv;
  for (int stage = 0; step.exists(); stage = kTwoStages ? 1 - stage : 0) {
    const auto& own = shared.queries[stage];
    const Step next = walk.next();
    const Site site = walk.site(step);
    WarpScores<C, ScoreGrid> scores(call, site, step.first, work.rows.begin, warp);
    scores.fetch_bias();
    await_copies();
    if constexpr (kTwoStages) fetch(shared.queries[1 - stage], next);

    multiply_rows<C::kKeyDim>(scores, own.q, shared.k, warp);
    scores.spread_bias();
    scores.modify();
    scores.mask(step.partial);
    scores.read_row_terms(own.terms + ScoreGrid::row(warp));
    scores.exponentiate();
    Sums<ScoreGrid> gradients;
    multiply_rows<C::kValueDim>(gradients, own.grad_out, shared.v, warp);
    scores.differentiate(gradients, dropout);
    scores.undo(gradients, /*adds_shares=*/true);
    share(shared.probabilities, scores, warp);
    share(shared.score_grads, gradients, warp);
    __syncthreads();

    sum_over_queries<C::kTileQueries>(dv, shared.probabilities, own.grad_out, warp);
    sum_over_queries<C::kTileQueries>(dk, shared.score_grads, own.q, warp);
    if constexpr (!kTwoStages) {
      __syncthreads();
      fetch(shared.queries[0], next);
    }
    if constexpr (kSumsQueries) {
      Sums<DqGrid> dq;
      multiply<C::kTileKeys>(dq, rows_of<kLeft>(shared.score_grads, DqGrid::row(warp)),
                             columns_of<kRight, DqGrid::kWidth>(shared.k, DqGrid::column(warp)));
      FMHA_UNROLL
      for (int f = 0; f < DqGrid::kFragments; ++f) {
        const int row = step.first + DqGrid::row(warp) + f * kFragmentRows;
        query_sums<C>(call, site, row).write(dq[f], DqGrid::column(warp), [](auto* sum, auto part) {
          atomicAdd(sum, part);
        });
      }
    }
    step = next;
  }

  const int row = work.rows.begin + DkGrid::row(warp);
  write_gradient<Element>(dk, problem.scale,
                          key_destination(problem, call.buffers.dk, problem.key_dim, work.site, row,
                                          DkGrid::column(warp)),
                          problem.accumulate_dkv);
  write_gradient<Element>(dv, C::kDropout ? problem.keep_scale : 1.f,
                          key_destination(problem, call.buffers.dv, problem.value_dim, work.site,
                                          row, DvGrid::column(warp)),
                          problem.accumulate_dkv);
}

// Atomics add to dQ in any order, so the deterministic form leaves it to a pass of wide.cuh.
template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  constexpr bool kSumsQueries = !C::kDeterministic;
  const Sequences call{problem, buffers};
  FMHA_TRY(launch_row_pass(attention_row_terms<C, kSumsQueries>, call, stream));
  FMHA_TRY((launch_tiles<C, Shared<C>>(attention_backward<C, kSumsQueries>, call, 1,
                                       problem.query_splits, stream)));
  if constexpr (kSumsQueries) return launch_row_pass(attention_finish_dq<C>, call, stream);
  return nullptr;
}

}  // namespace fmha::sm80::backward
