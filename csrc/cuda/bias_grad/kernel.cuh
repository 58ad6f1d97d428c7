// The gradient of an additive bias, on mma.sync: any shape, dtype and head size, for both families.
//
// A block owns a tile of the gradient. It recomputes dS for every tile of scores that the bias is
// broadcast to, adds them up in registers and writes once. So the result repeats bit for bit, and
// nothing is stored for each batch entry.
#pragma once

#include "cuda/bias_grad/output.cuh"

namespace fmha::bias_grad {

template <class Variant>
struct Config : Variant {
  static constexpr bool kSparse = true;
  static constexpr int kThreads = Variant::kWarps * kWarpSize;
  using Grid = sm80::WarpGrid<Variant::kTileQueries, Variant::kTileKeys, Variant::kRowWarps,
                              Variant::kWarps>;
};

template <class C>
struct Params {
  fmha_problem problem;
  fmha_buffers buffers;
  Schedule<C::kTileQueries, C::kTileKeys> schedule;
};

// A step that has something visible, with its addresses worked out.
template <class Element>
struct LiveStep : Step {
  bool partial;
  const Element *q, *k, *v, *grad_out;
  const RowTerms* terms;
};

// One warp fills this, a step for each lane, which keeps divisions out of the main loop.
template <class C>
struct StepList {
  static constexpr int kCapacity = 2 * kWarpSize;

  LiveStep<typename C::Element> steps[kCapacity];
  int count;
  int resume;  // The first index that has not been looked at.

  FMHA_DEVICE void fill(const Params<C>& params, Work work) {
    const Sequences call{params.problem, params.buffers};
    int found = 0;
    for (; found <= kCapacity - kWarpSize && !work.steps.empty(); work.steps.begin += kWarpSize) {
      const int index = work.steps.begin + lane_index();
      const Step step = params.schedule.step(call, work, min(index, work.steps.end - 1));
      const uint32_t kind = index < work.steps.end ? params.schedule.kind(call, step) : 0;
      const uint32_t live = __ballot_sync(kAllLanes, kind & kSomeVisible);
      if (kind & kSomeVisible) {
        const sm80::Inputs<typename C::Element> inputs{call, step.site};
        steps[found + __popc(live & bits_between(0, lane_index()))] = {
            step,
            (kind & kSomeHidden) != 0,
            inputs.q().from(step.query).first,
            inputs.k().from(step.key).first,
            inputs.v().from(step.key).first,
            inputs.grad_out().from(step.query).first,
            sm80::row_terms_of(call, step.site) + step.query};
      }
      found += __popc(live);
    }
    if (lane_index() == 0) {
      count = found;
      resume = work.steps.begin;
    }
  }
};

// kChunk columns of all four inputs.
template <class C>
struct Stage {
  sm80::Tile<typename C::Element, C::kTileQueries, C::kChunk> q, grad_out;
  sm80::Tile<typename C::Element, C::kTileKeys, C::kChunk> k, v;
  RowTerms terms[C::kTileQueries];

  FMHA_DEVICE void fill(const fmha_problem& problem, const LiveStep<typename C::Element>& step,
                        int column) {
    const int queries = step.site.sequence.queries.length - step.query;
    const Range seen = keys_in_band(problem, step.site.sequence);
    const Range keys{seen.begin - step.key, seen.end - step.key};
    const auto fill_tile = [&](auto& tile, auto first, int64_t stride, Range rows, int dim) {
      tile.template fill<C::kThreads>({first + column, stride, rows.end, dim - column, rows.begin});
    };
    fill_tile(q, step.q, problem.q.row, {0, queries}, problem.key_dim);
    fill_tile(k, step.k, problem.k.row, keys, problem.key_dim);
    fill_tile(grad_out, step.grad_out, problem.grad_out.row, {0, queries}, problem.value_dim);
    fill_tile(v, step.v, problem.v.row, keys, problem.value_dim);
    sm80::fill_row_terms<C::kThreads>(terms, step.terms, queries);
  }
};

template <class C>
struct Shared {
  using BiasTile = sm80::Tile<typename C::Element, C::kTileQueries, C::kTileKeys>;

  union {
    Stage<C> ring[C::kStages];
    Spread<C> spread;
  };
  std::conditional_t<C::kScores == kStagedBias, BiasTile, char> bias;
  StepList<C> list;
};

// Adds the steps of the list to `sums`.
template <class C>
FMHA_DEVICE void add_steps(sm80::Sums<typename C::Grid>& sums, Sequences call, Shared<C>& shared,
                           int warp) {
  using Grid = typename C::Grid;
  const fmha_problem& problem = call.problem;
  const Dropout dropout = Dropout::load<C::kDropout>(problem, call.buffers);
  const int count = shared.list.count;
  const int columns = C::kOneChunk ? C::kChunk : max(problem.key_dim, problem.value_dim);

  int next_step = 0, next_column = 0, next_stage = 0;
  const auto fill_next = [&] {
    if (next_step < count) {
      shared.ring[next_stage].fill(problem, shared.list.steps[next_step], next_column);
    }
    sm80::commit_copies();
    next_stage = next_stage + 1 == C::kStages ? 0 : next_stage + 1;
    next_column = C::kOneChunk || next_column + C::kChunk >= columns ? 0 : next_column + C::kChunk;
    next_step += next_column == 0;
  };
  const auto acquire = [&]() -> const Stage<C>& {
    sm80::await_copies<C::kStages - 2>();
    fill_next();
    return shared.ring[next_stage];
  };
  FMHA_NO_UNROLL
  for (int ahead = 1; ahead < C::kStages; ++ahead) fill_next();

  FMHA_NO_UNROLL
  for (int index = 0; index < count; ++index) {
    const auto& step = shared.list.steps[index];
    sm80::WarpScores<C, Grid> scores(call, step.site, step.query, step.key, warp);
    sm80::Sums<Grid> gradients;
    FMHA_NO_UNROLL
    for (int column = C::kChunk; column < columns; column += C::kChunk) {
      const Stage<C>& stage = acquire();
      sm80::multiply_rows<C::kChunk>(scores, stage.q, stage.k, warp);
      sm80::multiply_rows<C::kChunk>(gradients, stage.grad_out, stage.v, warp);
    }
    const Stage<C>& last = acquire();
    sm80::multiply_rows<C::kChunk>(scores, last.q, last.k, warp);
    if constexpr (C::kScores == kStagedBias) {
      scores.bias.load(shared.bias, Grid::row(warp), Grid::column(warp));
    }
    scores.modify();
    scores.mask(step.partial);
    scores.read_row_terms(last.terms + Grid::row(warp));
    scores.exponentiate();
    sm80::multiply_rows<C::kChunk>(gradients, last.grad_out, last.v, warp);
    scores.differentiate(gradients, dropout);
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) {
      FMHA_UNROLL
      for (int i = 0; i < sums[f].kSize; ++i) sums[f].values[i] += gradients[f].values[i];
    }
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    attention_bias_gradient(const __grid_constant__ Params<C> params) {
  using Element = typename C::Element;
  const Sequences call{params.problem, params.buffers};
  Shared<C>& shared = sm80::shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  Work work = params.schedule.work(blockIdx.x);
  const Destination to = destination<C>(call, work);
  if (to.rows <= 0 || to.columns <= 0) return;

  sm80::Sums<typename C::Grid> sums;
  for (bool has_bias = false; !work.steps.empty();) {
    if (warp == 0) shared.list.fill(params, work);
    __syncthreads();
    work.steps.begin = shared.list.resume;
    if constexpr (C::kScores == kStagedBias) {
      if (!has_bias && shared.list.count > 0) {
        const auto& step = shared.list.steps[0];
        const int64_t stride = call.problem.bias.row;
        const Element* const bias = static_cast<const Element*>(call.buffers.bias) +
                                    step.site.offset(call.problem.bias) + step.query * stride;
        shared.bias.template fill<C::kThreads>({bias + step.key, stride, to.rows, to.columns});
        has_bias = true;
      }
    }
    add_steps<C>(sums, call, shared, warp);
    __syncthreads();
  }

  if (is_summed(call.problem, kQueryAxis) || is_summed(call.problem, kKeyAxis)) {
    shared.spread.write(sums, call.problem, to, warp);
  } else {
    write_directly<Element>(sums, call, to, C::Grid::row(warp), C::Grid::column(warp));
  }
}

template <class Variant>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<Variant>;
  static_assert(sizeof(Shared<C>) <= C::kSharedLimit,
                "the tiles exceed the target's shared memory");
  Params<C> params{problem, buffers};
  FMHA_TRY(params.schedule.plan(problem));
  return launch(attention_bias_gradient<C>, params,
                {params.schedule.works, C::kThreads, sizeof(Shared<C>)}, stream);
}

}  // namespace fmha::bias_grad
