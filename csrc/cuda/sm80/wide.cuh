// Forward and backward for heads of any size, in the passes that stream.cuh lists.
//
// A block holds a slice of one result in registers, and a wider head takes several blocks. So the
// backward needs no scratch for dQ, dK or dV, and without splits it adds in a fixed order.
#pragma once

#include "cuda/common/merge.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/sm80/row_passes.cuh"
#include "cuda/sm80/stream.cuh"

namespace fmha::sm80::wide {

template <class C>
struct Shared {
  Chunks<C> chunks;
  Tile<typename C::Element, C::kTileQueries, C::kTileKeys> weights;
  float row_parts[C::kPass == kOutput ? C::kOwned : 1][C::kWalkedWarps];
};

// The softmax of rows whose scores are spread over several warps.
template <class C>
class SharedSoftmax {
  using Grid = typename C::ScoreGrid;
  using Scores = WarpScores<C, Grid>;
  using Softmax =
      OnlineSoftmax<typename C::Element, Grid::kWidth, Scores::kNatural, /*kMayCoast=*/false>;

  Shared<C>& shared_;
  int warp_;
  Softmax rows_[Grid::kFragments];

 public:
  FMHA_DEVICE SharedSoftmax(Shared<C>& shared, int warp) : shared_(shared), warp_(warp) {
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) rows_[f].reset(kFragmentRows);
  }

  // Leaves the tile's probabilities in the weights, and rescales `output` to match.
  FMHA_DEVICE void add(Scores& scores, Sums<typename C::SumGrid>& output, float log2_scale,
                       const Dropout& dropout) {
    publish([&](int f, int r) { return row_max(scores[f], r); });
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) {
      Weights<typename C::Element, Grid::kWidth> weights;
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      const auto found =
          rows_[f].search(scores[f], log2_scale, gather(f, 0, larger), gather(f, 1, larger));
      rows_[f].add(scores[f], found, log2_scale, weights);
      if (!__all_sync(kAllLanes, found.factors[0] == 1.f && found.factors[1] == 1.f)) {
        output[f].scale_rows(found.factors);
      }
      scores.drop(dropout, f, weights);
      store_weights<Grid::kWidth>(shared_.weights, weights, Grid::row(warp_) + f * kFragmentRows,
                                  Grid::column(warp_));
    }
  }

  FMHA_DEVICE void pool_sums() {
    publish([&](int f, int r) { return quad_sum(rows_[f].sum(r)); });
    FMHA_UNROLL
    for (int i = 0; i < 2 * Grid::kFragments; ++i) {
      const float total = gather(i / 2, i % 2, [](float a, float b) { return a + b; });
      rows_[i / 2].sum(i % 2) = lane_column() == 0 ? total : 0.f;
    }
  }

  FMHA_DEVICE const Softmax& operator[](int f) const { return rows_[f]; }

 private:
  FMHA_DEVICE auto& parts(int f, int r) const {
    return shared_.row_parts[Grid::row(warp_) + f * kFragmentRows + 8 * r + lane_row()];
  }

  // The barriers of the chunks in between keep this from overtaking the last `gather`.
  template <class Part>
  FMHA_DEVICE void publish(Part part) {
    FMHA_UNROLL
    for (int i = 0; i < 2 * Grid::kFragments; ++i) {
      const float value = part(i / 2, i % 2);
      if (lane_column() == 0) parts(i / 2, i % 2)[Grid::column(warp_) / Grid::kWidth] = value;
    }
    __syncthreads();
  }

  template <class Combine>
  FMHA_DEVICE float gather(int f, int r, Combine combine) const {
    float result = parts(f, r)[0];
    FMHA_UNROLL
    for (int i = 1; i < C::kWalkedWarps; ++i) result = combine(result, parts(f, r)[i]);
    return result;
  }
};

template <class C>
FMHA_DEVICE void multiply_chunks(Sums<typename C::ScoreGrid>& products, Stream<C>& stream,
                                 Chunks<C>& chunks, Range which, int warp) {
  FMHA_NO_UNROLL
  for (int chunk = which.begin; chunk < which.end; ++chunk) {
    const int stage = stream.acquire();
    const auto& owned = chunks.owned(stage, chunk);
    if constexpr (C::kAxis == kQueryAxis) {
      multiply_rows<C::kChunk>(products, owned, chunks.ring[stage].walked, warp);
    } else {
      multiply_rows<C::kChunk>(products, chunks.ring[stage].walked, owned, warp);
    }
  }
}

template <class C>
FMHA_DEVICE void add_weighted(Sums<typename C::SumGrid>& sums, Stream<C>& stream, Shared<C>& shared,
                              int warp) {
  using Grid = typename C::SumGrid;
  FMHA_NO_UNROLL
  for (int first = 0; first < C::kWalked; first += C::kSummedRows) {
    const auto& summed = shared.chunks.ring[stream.acquire()].summed;
    const auto right = columns_of<kRight, Grid::kWidth>(summed, Grid::column(warp));
    if constexpr (C::kAxis == kQueryAxis) {
      multiply<C::kSummedRows>(sums, rows_of<kLeft>(shared.weights, Grid::row(warp), first), right);
    } else {
      multiply<C::kSummedRows>(
          sums, columns_of<kLeft, Grid::kHeight>(shared.weights, Grid::row(warp), first), right);
    }
  }
}

template <class C>
FMHA_DEVICE void write_slice(Sequences call, const Work& work, Sums<typename C::SumGrid>& sums,
                             SharedSoftmax<C>& softmax, int warp) {
  using Grid = typename C::SumGrid;
  using Element = typename C::Element;
  const fmha_problem& problem = call.problem;
  const int row = work.rows.begin + Grid::row(warp), dim = C::result_dim(problem);
  const int column = work.slice * C::kSlice + Grid::column(warp);
  if constexpr (C::kPass == kOutput) {
    softmax.pool_sums();
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) {
      write_share<C>(call, work.site, Pieces{call}.of(work.site.sequence, work.split),
                     row + f * kFragmentRows, column, sums[f], softmax[f]);
    }
  } else if constexpr (C::kPass == kQueryGradient) {
    write_gradient<Element>(
        sums, dq_factor(problem, work.site),
        query_destination(problem, call.buffers.dq, dim, work.site, row, column),
        problem.key_splits > 1);
  } else {
    void* const tensor = C::kPass == kKeyGradient ? call.buffers.dk : call.buffers.dv;
    const float keep_scale = C::kDropout ? problem.keep_scale : 1.f;
    write_gradient<Element>(sums, C::kPass == kKeyGradient ? problem.scale : keep_scale,
                            key_destination(problem, tensor, dim, work.site, row, column),
                            problem.accumulate_dkv);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_wide(const __grid_constant__ Params<C::kAxis, C::kOwned> params) {
  using ScoreGrid = typename C::ScoreGrid;
  const Sequences call = params.call();
  if constexpr (C::kPass == kOutput) {
    UnownedRows(call, threadIdx.x, C::kThreads).clear_output<typename C::Element>();
  }
  const Work work = params.schedule.work(call);
  if (work.rows.empty()) return;
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const Dropout dropout = Dropout::load<C::kDropout>(call.problem, call.buffers);

  Stream<C> stream(call, work, params.schedule.splits, shared.chunks);
  typename C::Steps walk(call, work, params.schedule.splits);
  SharedSoftmax<C> softmax(shared, warp);
  Sums<typename C::SumGrid> sums;
  for (Step step = walk.next(); step.exists(); step = walk.next()) {
    const Site site = walk.site(step);
    const int query = C::kAxis == kQueryAxis ? work.rows.begin : step.first;
    const int key = C::kAxis == kQueryAxis ? step.first : work.rows.begin;
    WarpScores<C, ScoreGrid> scores(call, site, query, key, warp);
    if constexpr (C::kPass != kOutput) {
      scores.read_row_terms(row_terms_of(call, site) + query + ScoreGrid::row(warp));
    }
    multiply_chunks(scores, stream, shared.chunks, {0, stream.key_chunks}, warp);
    scores.modify();
    scores.mask(step.partial);
    if constexpr (C::kPass == kOutput) {
      softmax.add(scores, sums, call.problem.scale * kLog2E, dropout);
    } else {
      scores.exponentiate();
      Sums<ScoreGrid> gradients;
      if constexpr (C::kProducts == 2) {
        multiply_chunks(gradients, stream, shared.chunks,
                        {stream.key_chunks, stream.product_chunks}, warp);
      }
      scores.differentiate(gradients, dropout);
      scores.undo(gradients, /*adds_shares=*/C::kPass == kKeyGradient && work.slice == 0);
      share(shared.weights, C::kProducts == 2 ? gradients : scores, warp);
    }
    add_weighted(sums, stream, shared, warp);
  }
  write_slice(call, work, sums, softmax, warp);
}

template <class Variant, Pass kPass>
Error run_pass(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<Variant, kPass>;
  static_assert(C::kScores != kStagedBias && (!C::kResident || C::kKeyDim >= C::kValueDim));
  const int splits = C::kAxis == kKeyAxis ? problem.query_splits : std::max(problem.key_splits, 1);
  FMHA_TRY(
      (launch_tiles<C, Shared<C>>(attention_wide<C>, {problem, buffers},
                                  ceil_div(C::result_dim(problem), C::kSlice), splits, stream)));
  if constexpr (kPass == kOutput)
    return merge_pieces<typename C::Element>(MergeParams::of<C>({problem, buffers}), stream);
  return nullptr;
}

template <class Variant>
Error run_backward(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  FMHA_TRY(launch_row_pass(attention_row_terms<Variant, false>, {problem, buffers}, stream));
  FMHA_TRY((run_pass<Variant, kQueryGradient>(problem, buffers, stream)));
  FMHA_TRY((run_pass<Variant, kKeyGradient>(problem, buffers, stream)));
  return run_pass<Variant, kValueGradient>(problem, buffers, stream);
}

}  // namespace fmha::sm80::wide
