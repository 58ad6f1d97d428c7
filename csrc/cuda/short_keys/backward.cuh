// The backward over keys that a team holds all at once: one kernel, and no workspace.
//
// In a round, each warp finds P and dS for its strip, and from those the strip's whole dQ. Then it
// adds the P and dS of every warp to the dK and dV of one slab. Every sum has a fixed order.
#pragma once

#define FMHA_FORGETS_LANE_INDEX
#include "cuda/short_keys/team.cuh"

namespace fmha::short_keys::backward {

// Where one load can take both, nvcc 13.0 makes a main loop that is 4% slower.
static_assert(offsetof(fmha_problem, team_warps) / 8 != offsetof(fmha_problem, team_keys) / 8);

// A warp's strip in the current round.
template <class C>
struct Queries {
  Tile<typename C::Element, kFragmentRows, C::kKeyDim> q;
  Tile<typename C::Element, kFragmentRows, C::kValueDim> grad_out;
  RowTerms terms[kFragmentRows];
  Range seen;  // The keys that it has Weights for.
};

// P, and beside it dS, for one strip and one slab.
template <class C>
using SlabWeights = Tile<typename C::Element, kFragmentRows, 2 * kBlockSize>;

template <class C>
class Warp {
  using Element = typename C::Element;
  using ScoreGrid = WarpGrid<kFragmentRows, C::kTileKeys, 1, 1>;
  using KeySums = Sums<WarpGrid<kFragmentRows, C::kKeyDim, 1, 1>>;
  using ValueSums = Sums<WarpGrid<kFragmentRows, C::kValueDim, 1, 1>>;

  const Params& params_;
  Sequences call_;
  const Team<C>& team_;
  const Dropout dropout_;

 public:
  FMHA_DEVICE Warp(const Params& params, const Team<C>& team)
      : params_(params),
        call_{params.problem, params.buffers},
        team_(team),
        dropout_(Dropout::load<C::kDropout>(params.problem, params.buffers)) {}

  // Keys that outgrew the room take a sweep over the rounds for each load, and then, for dQ, one
  // over the loads for each round.
  FMHA_DEVICE void run() {
    const int loads = team_.loads();
    int load = 0, round = team_.first_round();
    FMHA_NO_UNROLL
    for (int sweep = 0; sweep < loads || (loads > 1 && team_.has(round)); ++sweep) {
      const bool sums_queries = FMHA_RARELY(sweep >= loads);
      KeySums sums;  // dK, or else dQ.
      ValueSums dv;
      FMHA_NO_UNROLL
      for (bool is_first = true; sums_queries ? load < loads : team_.has(round); is_first = false) {
        const Strip strip = team_.strip(round);
        if (sweep > 0 || !is_first) team_.sync();
        if (is_first || sums_queries) team_.fill_slabs(load);
        fetch(strip);
        find_weights(strip, load, /*adds_shares=*/!sums_queries);
        if (sums_queries) {
          add_to_query_gradient(sums);
          ++load;
          continue;
        }
        if (loads == 1) {
          KeySums dq;
          add_to_query_gradient(dq);
          write_query_gradient(dq, strip);
        }
        add_to_key_gradients(sums, dv);
        round = team_.after(round);
      }
      if (sums_queries) {
        write_query_gradient(sums, team_.strip(round));
      } else {
        write_key_gradients(sums, dv, load);
      }
      load = sweep + 1 < loads ? sweep + 1 : 0;
      round = sums_queries ? team_.after(round) : team_.first_round();
    }
  }

 private:
  FMHA_DEVICE Queries<C>& queries(int warp) const {
    return team_.template rest<Queries<C>>()[warp];
  }

  FMHA_DEVICE SlabWeights<C>& weights(int warp, int key) const {
    auto* const all = reinterpret_cast<SlabWeights<C>*>(&queries(team_.warps()));
    return all[unsigned(warp * team_.room() + key) / kBlockSize];
  }

  FMHA_DEVICE void fetch(const Strip& strip) const {
    Queries<C>& own = queries(team_.warp);
    if (strip.rows() > 0) {
      const Matrix<Element> grads = rows_in<Element>(params_.grad_out, strip);
      own.q.template fill<kWarpSize>(rows_in<Element>(params_.q, strip));
      own.grad_out.template fill<kWarpSize>(grads);
      const auto outputs = [&](auto element) {
        return rows_in<decltype(element)>(params_.out, strip);
      };
      find_row_terms<C, C::kValueDim>(call_, strip, outputs, grads,
                                      [&](int row, RowTerms terms) { own.terms[row] = terms; });
    }
    commit_copies();
    await_own_copies();
    team_.sync();
  }

  FMHA_DEVICE void find_weights(const Strip& strip, int load, bool adds_shares) const {
    Queries<C>& own = queries(team_.warp);
    const Range seen = team_.seen(strip, load);
    if (lane_index() == 0) own.seen = seen;
    FMHA_NO_UNROLL
    for (int key = seen.begin; key < seen.end; key += C::kTileKeys) {
      WarpScores<C, ScoreGrid> scores(call_, strip.site, strip.row, load * team_.room() + key, 0);
      Sums<ScoreGrid> gradients;
      scores.fetch_bias();
      multiply<C::kKeyDim>(scores, rows_of<kLeft>(own.q, 0), SlabRows<C>{team_.slabs(key)});
      multiply<C::kValueDim>(gradients, rows_of<kLeft>(own.grad_out, 0),
                             SlabRows<C, /*kValues=*/true>{team_.slabs(key)});
      scores.spread_bias();
      scores.modify();
      scores.mask(SparseMask::present(call_.buffers));
      scores.read_row_terms(own.terms);
      scores.exponentiate();
      scores.differentiate(gradients, dropout_);
      scores.undo(gradients, adds_shares);
      store(scores[0], key, 0);
      store(gradients[0], key, kBlockSize);
    }
    team_.sync();
  }

  FMHA_DEVICE void store(const Fragment<C::kTileKeys>& fragment, int key, int column) const {
    const PackedFragment<C::kTileKeys> packed = narrow<Element>(fragment);
    FMHA_UNROLL
    for (int slab = 0; slab < C::kTileKeys / kBlockSize; ++slab) {
      const uint32_t* const words = packed.words + 4 * slab;
      store_weights<kBlockSize>((&weights(team_.warp, key)) [slab],
                                {
                                  {
                                    words[0], words[1], words[2], words[3]
                                  }
                                },
                                0, column);
    }
  }

  FMHA_DEVICE void add_to_query_gradient(KeySums& dq) const {
    const Range seen = queries(team_.warp).seen;
    FMHA_NO_UNROLL
    for (int key = seen.begin; key < seen.end; key += C::kTileKeys) {
      FMHA_UNROLL
      for (int slab = 0; slab < C::kTileKeys / kBlockSize; ++slab) {
        multiply<kBlockSize>(dq, rows_of<kLeft>((&weights(team_.warp, key))[slab], 0, kBlockSize),
                             columns_of<kRight, C::kKeyDim>(team_.slabs(key)[slab].k, 0));
      }
    }
  }

  FMHA_DEVICE void add_to_key_gradients(KeySums& dk, ValueSums& dv) const {
    const int key = team_.warp * kBlockSize;
    FMHA_NO_UNROLL
    for (int warp = 0; warp < team_.warps(); ++warp) {
      const Queries<C>& other = queries(warp);
      if (!other.seen.contains(key)) continue;
      multiply<kFragmentRows>(dv, columns_of<kLeft, kBlockSize>(weights(warp, key), 0),
                              columns_of<kRight, C::kValueDim>(other.grad_out, 0));
      multiply<kFragmentRows>(dk, columns_of<kLeft, kBlockSize>(weights(warp, key), kBlockSize),
                              columns_of<kRight, C::kKeyDim>(other.q, 0));
    }
  }

  FMHA_DEVICE void write_query_gradient(KeySums& dq, const Strip& strip) const {
    if (strip.rows() <= 0) return;
    dq[0].scale(dq_factor(call_.problem, strip.site));
    store_as<Element>(dq[0], destination_in<Element>(params_.dq, strip));
  }

  FMHA_DEVICE void write_key_gradients(KeySums& dk, ValueSums& dv, int load) const {
    if (team_.warp * kBlockSize >= team_.room()) return;
    const fmha_problem& problem = call_.problem;
    const Site& site = team_.site();
    const int key = load * team_.room() + team_.warp * kBlockSize;
    dk[0].scale(problem.scale);
    if constexpr (C::kDropout) dv[0].scale(problem.keep_scale);
    if (problem.accumulate_dkv) {
      add_to(dk[0], params_.dk.destination<float>(site, site.sequence.keys, key));
      add_to(dv[0], params_.dv.destination<float>(site, site.sequence.keys, key));
    } else {
      store_as<Element>(dk[0], params_.dk.destination<Element>(site, site.sequence.keys, key));
      store_as<Element>(dv[0], params_.dv.destination<Element>(site, site.sequence.keys, key));
    }
  }
};

template <class C>
__global__ void __launch_bounds__(C::kResidentWarps* kWarpSize, 1)
    attention_short_backward(const __grid_constant__ Params params) {
  const Sequences call{params.problem, params.buffers};
  UnownedRows(call, threadIdx.x, blockDim.x).clear_gradients<typename C::Element>();
  const Team<C> team(params);
  if (team.exists()) Warp<C>(params, team).run();
}

// A team has a warp for each of its slabs, or more.
template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  const int weights = problem.team_keys / kBlockSize * sizeof(SlabWeights<C>);
  return launch_teams<C>(attention_short_backward<C>, {problem, buffers},
                         sizeof(Queries<C>) + weights, stream);
}

}  // namespace fmha::short_keys::backward
