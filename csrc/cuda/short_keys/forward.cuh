// The forward over keys that a team holds all at once. After they land, no warp waits for another.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/short_keys/team.cuh"

namespace fmha::short_keys::forward {

template <class C>
using Queries = Tile<typename C::Element, kFragmentRows, C::kKeyDim>;

template <class C>
class StripAttention {
  using Element = typename C::Element;
  using Scores = WarpScores<C, WarpGrid<kFragmentRows, C::kTileKeys, 1, 1>>;

  Sequences call_;
  const StripOf<C>& strip_;
  Sums<WarpGrid<kFragmentRows, C::kValueDim, 1, 1>> output_;
  OnlineSoftmax<Element, C::kTileKeys, Scores::kNatural, /*kMayCoast=*/false> softmax_;

 public:
  RegisterOperand<Element, 1, C::kKeyDim> queries;

  FMHA_DEVICE StripAttention(Sequences call, const StripOf<C>& strip) : call_(call), strip_(strip) {
    softmax_.reset(strip.rows());
  }

  // The tile of `slabs` starts at `key` of the sequence.
  FMHA_DEVICE void add(const Slab<C>* slabs, int key, const Dropout& dropout) {
    const float log2_scale = call_.problem.scale * kLog2E;
    Scores scores(call_, strip_.site, strip_.row, key, /*warp=*/0);
    scores.fetch_bias();
    multiply<C::kKeyDim>(scores, queries, SlabRows<C>{slabs});
    scores.spread_bias();
    scores.modify();
    if constexpr (C::kStripsOfHeads) {
      static_assert(C::kScores == kPlain && !C::kSparse && !C::kDropout);
      mask_heads(call_.problem, strip_, key, scores[0]);
    } else {
      scores.mask(SparseMask::present(call_.buffers));
    }

    RegisterOperand<Element, 1, C::kTileKeys> probabilities;
    const auto found = softmax_.search(scores[0], log2_scale);
    output_[0].scale_rows(found.factors);
    softmax_.add(scores[0], found, log2_scale, probabilities.fragments[0]);
    scores.drop(dropout, 0, probabilities.fragments[0]);
    multiply<C::kTileKeys>(output_, probabilities, ValueColumns<C>{slabs});
  }

  FMHA_DEVICE void write(const Tensor& out) {
    const Destination to = call_.problem.out_is_float32 ? destination_in<float>(out, strip_)
                                                        : destination_in<Element>(out, strip_);
    const RowTotals totals = softmax_.finish(call_.problem.scale);
    if constexpr (C::kStripsOfHeads) {
      write_heads<Element>(call_, strip_, to, output_[0], totals);
    } else {
      raise_max_scores(call_, strip_.site, strip_.row, to.rows, softmax_);
      write_output<C>(call_, strip_.site, strip_.row, to, /*has_lse=*/true, output_[0], totals);
    }
  }
};

template <class C>
__global__ void __launch_bounds__(C::kResidentWarps* kWarpSize, 1)
    attention_short_forward(const __grid_constant__ Params params) {
  using Element = typename C::Element;
  const Sequences call{params.problem, params.buffers};
  UnownedRows(call, threadIdx.x, blockDim.x).clear_output<Element>();
  const Team<C> team(params);
  if (!team.exists() || !team.has(team.first_round())) return;
  Queries<C>& queries = team.template rest<Queries<C>>()[team.warp];
  const auto fetch_queries = [&](int round) {
    const StripOf<C> strip = team.strip(round);
    // A strip that sees nothing needs no queries.
    if (team.loads() == 1 ? team.seen(strip, 0).empty() : strip.rows() <= 0) return;
    queries.template fill<kWarpSize>(rows_in<Element>(params.q, strip));
  };
  const auto await = [&](bool whole_team) {
    commit_copies();
    await_own_copies();
    whole_team ? team.sync() : __syncwarp();
  };

  team.fill_slabs(0);
  fetch_queries(team.first_round());
  const Dropout dropout = Dropout::load<C::kDropout>(call.problem, call.buffers);
  const int loads = team.loads();
  FMHA_NO_UNROLL
  for (int round = team.first_round(); team.has(round); round = team.after(round)) {
    const StripOf<C> strip = team.strip(round);
    StripAttention<C> attention(call, strip);
    await(/*whole_team=*/round == team.first_round());
    attention.queries.load(queries, 0);
    __syncwarp();
    if (team.has(team.after(round))) fetch_queries(team.after(round));

    FMHA_NO_UNROLL
    for (int load = 0; load < loads; ++load) {
      if (FMHA_RARELY(loads > 1)) {
        team.sync();
        team.fill_slabs(load);
        await(/*whole_team=*/true);
      }
      const Range seen = team.seen(strip, load);
      FMHA_NO_UNROLL
      for (int key = seen.begin; key < seen.end; key += C::kTileKeys) {
        attention.add(team.slabs(key), load * team.room() + key, dropout);
      }
    }
    if (strip.rows() > 0) attention.write(params.out);
  }
}

template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  return launch_teams<C>(attention_short_forward<C>, {problem, buffers}, sizeof(Queries<C>),
                         stream);
}

}  // namespace fmha::short_keys::forward
