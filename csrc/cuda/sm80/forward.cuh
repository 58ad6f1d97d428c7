// The forward for heads that fit a warp's registers. A block owns a tile of queries, and each warp
// some of its rows, so probabilities go from one product to the next without leaving registers.
// The warps may serve different heads of a group, which then share the keys that the block loads.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm80/cache.cuh"
#include "cuda/sm80/results.cuh"

namespace fmha::sm80::forward {

template <class C>
struct Shared {
  Tile<typename C::Element, C::kTileQueries / C::kWarps, C::kKeyDim> q[C::kWarps];
  Tile<typename C::Element, C::kTileKeys, C::kKeyDim> k[C::kStages];
  Tile<typename C::Element, C::kTileKeys, C::kValueDim> v[C::kStages];
};

template <class C>
FMHA_DEVICE Share share_of(const Params<kQueryAxis, C::kTileQueries>& params) {
  const Sequences call = params.call();
  if constexpr (C::kCache) return share_of_cache(call, C::kTileQueries / call.problem.packed_heads);
  return {params.schedule.work(call), params.schedule.splits, Pieces::kWhole, INT_MAX};
}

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
  constexpr bool kMayCoast = !kReportsMaxScores && (C::kScores != kStagedBias || C::kKeyDim > 64);

  const Sequences call = params.call();
  UnownedRows(call, threadIdx.x, kThreads).clear_output<Element>();
  const Share share = share_of<C>(params);
  const Work& work = share.work;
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
  const auto look_up = [&](const Step& step) {
    if constexpr (C::kCache) {
      return CacheStep<C::kTileKeys, kThreads>(call, share, step);
    } else {
      return step;
    }
  };
  const auto fetch = [&](auto& tile, bool of_keys, const auto& step) {
    if constexpr (C::kCache) {
      if (step.exists()) step.fill(tile, call, site.group, of_keys);
    } else {
      if (step.exists()) tile.template fill<kThreads>((of_keys ? k : v).from(step.first));
    }
    commit_copies();
  };
  constexpr bool kKeys = true, kValues = false;

  if (has_rows) shared.q[warp].template fill<kWarpSize>(inputs.q().from(row));
  Walk<kQueryAxis, C::kTileQueries, C::kTileKeys, C::kSparse> walk(call, work, share.splits,
                                                                   share.end_key);
  auto step = look_up(walk.next());
  fetch(shared.k[0], kKeys, step);
  if constexpr (kTwoStages) fetch(shared.v[0], kValues, step);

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
    const auto next = look_up(walk.next());
    if constexpr (kTwoStages) fetch(shared.k[1 - stage], kKeys, next);
    fetch(shared.v[kTwoStages ? 1 - stage : 0], kValues, kTwoStages ? next : step);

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
      fetch(shared.k[0], kKeys, next);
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
  const int piece = C::kCache ? share.piece : Pieces{call}.of(site.sequence, work.split);
  FMHA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    write_share<C>(call, site, piece, row + f * kFragmentRows, 0, output[f], softmax[f]);
  }
}

template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  const Sequences call{problem, buffers};
  const MergeParams merge = MergeParams::of<C>(call);
  if constexpr (C::kCache) {
    static_assert(sizeof(Shared<C>) <= C::kSharedLimit);
    const cache::Tiling tiling = tiling_of_cache(problem, C::kTileQueries, C::kTileKeys,
                                                 C::kResidentBlocks * problem.multiprocessors);
    Params<kQueryAxis, C::kTileQueries> params{problem, buffers};
    params.schedule.packed_heads = problem.packed_heads;
    FMHA_TRY(cache::plan</*kOverlaps=*/false>(call, tiling, stream));
    FMHA_TRY(launch(attention_forward<C>, params,
                    {unsigned(tiling.most_works), C::kWarps * kWarpSize, sizeof(Shared<C>)},
                    stream));
    return cache::merge<typename C::Element>(merge, stream, /*overlaps_previous=*/false);
  } else {
    const int splits = std::max(problem.key_splits, 1);
    FMHA_TRY((launch_tiles<C, Shared<C>>(attention_forward<C>, call, 1, splits, stream)));
    return merge_pieces<typename C::Element>(merge, stream);
  }
}

}  // namespace fmha::sm80::forward
