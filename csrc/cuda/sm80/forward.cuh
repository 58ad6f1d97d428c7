// The forward for heads that fit a warp's registers. A block owns a tile of queries, and each warp
// some of its rows, so probabilities go from one product to the next without leaving registers.
// The warps may serve different heads of a group, which then share the keys that the block loads.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm80/results.cuh"
#include "cuda/sm80/schedule.cuh"

namespace fmha::sm80::forward {

template <class C>
struct Shared {
  Tile<typename C::Element, C::kTileQueries / C::kWarps, C::kKeyDim> q[C::kWarps];
  Tile<typename C::Element, C::kTileKeys, C::kKeyDim> k[C::kStages];
  Tile<typename C::Element, C::kTileKeys, C::kValueDim> v[C::kStages];
};

// With two stages, the next keys and values arrive during a whole step, behind one barrier. With
// one, values arrive during Q K^T and the next keys during P V, which takes two.
template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kResidentBlocks)
    attention_forward(const __grid_constant__ Params<kQueryAxis, C::kTileQueries> params) {
  using Element = typename C::Element;
  using ScoreGrid = WarpGrid<C::kTileQueries, C::kTileKeys, C::kWarps, C::kWarps>;
  using OutputGrid = WarpGrid<C::kTileQueries, C::kValueDim, C::kWarps, C::kWarps>;
  using Scores = WarpScores<C, ScoreGrid>;
  constexpr int kThreads = C::kWarps * kWarpSize, kFragments = ScoreGrid::kFragments;
  constexpr bool kTwoStages = C::kStages == 2;
  // A bias mostly makes rows peaked, and searches that no branch separates overlap each other.
  // Wider heads have no registers for that.
  constexpr bool kMayCoast = C::kScores != kStagedBias || C::kKeyDim > 64;

  const Sequences call = params.call();
  UnownedRows(call, threadIdx.x, kThreads).clear_output<Element>();
  const Work work = params.schedule.work(call);
  if (work.rows.empty()) return;
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const int head_warps = C::kWarps / params.schedule.packed_heads;
  const int head = work.site.head + warp / head_warps;
  const int row = work.rows.begin + warp % head_warps * ScoreGrid::kHeight;
  const bool has_rows = row < work.rows.end && head < call.problem.heads;
  const Site site{work.site.sequence, work.site.group, head};
  const Inputs<Element> inputs{call, site};
  const Matrix<Element> k = inputs.k(), v = inputs.v();
  const auto fetch = [&](auto& tile, const Matrix<Element>& matrix, const Step& step) {
    if (step.exists()) tile.template fill<kThreads>(matrix.from(step.first));
    commit_copies();
  };

  if (has_rows) shared.q[warp].template fill<kWarpSize>(inputs.q().from(row));
  Walk<kQueryAxis, C::kTileQueries, C::kTileKeys, C::kSparse> walk(call, work,
                                                                   params.schedule.splits);
  Step step = walk.next();
  fetch(shared.k[0], k, step);
  if constexpr (kTwoStages) fetch(shared.v[0], v, step);

  const Dropout dropout = Dropout::load<C::kDropout>(call.problem, call.buffers);
  const float log2_scale = call.problem.scale * kLog2E;
  // A warp sits out the tiles that lie outside the band for all of its rows.
  Range seen = BandMask::of(call.problem, work.site.sequence).seen({row, row + ScoreGrid::kHeight});
  seen = {seen.begin - C::kTileKeys + 1, has_rows ? seen.end : 0};
  Sums<OutputGrid> output;
  OnlineSoftmax<Element, C::kTileKeys, Scores::kNatural, kMayCoast> softmax[kFragments];
  bool coasts[kFragments] = {};
  FMHA_UNROLL
  for (int f = 0; f < kFragments; ++f) softmax[f].reset(work.rows.end - row - f * kFragmentRows);

  await_copies();
  RegisterOperand<Element, kFragments, C::kKeyDim> held_queries;
  if constexpr (C::kHoldsQueries) held_queries.load(shared.q[warp], 0);

  for (int stage = 0; step.exists(); stage = kTwoStages ? 1 - stage : 0) {
    const Step next = walk.next();
    if constexpr (kTwoStages) fetch(shared.k[1 - stage], k, next);
    fetch(shared.v[kTwoStages ? 1 - stage : 0], v, kTwoStages ? next : step);

    const bool takes_part = seen.contains(step.first);
    Scores scores(call, site, row, step.first, /*warp=*/0);
    if (takes_part) {
      scores.fetch_bias();
      if constexpr (C::kHoldsQueries) {
        multiply<C::kKeyDim>(scores, held_queries, rows_of<kRight>(shared.k[stage], 0));
      } else {
        multiply_rows<C::kKeyDim>(scores, shared.q[warp], shared.k[stage], /*warp=*/0);
      }
    }
    if constexpr (!kTwoStages) {
      await_copies();
      fetch(shared.k[0], k, next);
    }
    if (takes_part) {
      scores.spread_bias();
      scores.modify();
      scores.mask(step.partial);

      RegisterOperand<Element, kFragments, C::kTileKeys> probabilities;
      FMHA_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        auto& own = probabilities.fragments[f];
        if (!kMayCoast ||
            FMHA_RARELY(!coasts[f] || !softmax[f].try_add(scores[f], log2_scale, own))) {
          const auto found = softmax[f].search(scores[f], log2_scale);
          output[f].scale_rows(found.factors);
          softmax[f].add(scores[f], found, log2_scale, own);
          if constexpr (kMayCoast) coasts[f] = softmax[f].choose() == SoftmaxWay::kCoast;
        }
        scores.drop(dropout, f, own);
      }
      multiply<C::kTileKeys>(output, probabilities,
                             columns_of<kRightOfRegisters, C::kValueDim>(shared.v[stage], 0));
    }
    step = next;
    if (step.exists()) await_copies();
  }

  if (!has_rows) return;
  FMHA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    write_share<C>(call, site, work.split, row + f * kFragmentRows, 0, output[f], softmax[f]);
  }
}

template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  const Sequences call{problem, buffers};
  const int splits = std::max(problem.key_splits, 1);
  FMHA_TRY((launch_tiles<C, Shared<C>>(attention_forward<C>, call, 1, splits, stream)));
  return merge_pieces<C>(call, stream);
}

}  // namespace fmha::sm80::forward
