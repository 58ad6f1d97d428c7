// The two memory-bound kernels around the backward, each with one block for a tile of queries.
#pragma once

#include "cuda/common/destinations.cuh"
#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm80/recount.cuh"
#include "cuda/sm90/backward/workspace.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fmha::sm90::backward {

constexpr int kRowPassThreads = kWarpgroups * kWarpgroupThreads;
// Keeps the rare recount from taking more registers than reading the output does.
template <class Output>
constexpr int kRowPassResidentBlocks = std::is_same_v<Output, float> ? 3 : 4;

template <class C>
struct RowPassParams {
  fmha_problem problem;
  fmha_buffers buffers;
  typename C::Scratch workspace;
};

template <class C>
struct QueryTileOfBlock {
  Site site;
  int index;  // In the workspace.
  int first_row;
  int rows;  // Not positive in a spare tile.

  // Heads go fastest, as they do in memory.
  FMHA_DEVICE QueryTileOfBlock(const RowPassParams<C>& params, unsigned block) {
    const fmha_problem& problem = params.problem;
    const Sequences call{problem, params.buffers};
    const unsigned heads = problem.groups * problem.heads;
    const int tile = block / heads, head = block % heads;
    const typename C::Scratch::Tiles tiles{call};
    site = {call[tiles.sequence_of(tile)], head / problem.heads, head % problem.heads};
    index = head * problem.query_tiles + tile;
    first_row = (tile - tiles.first(site.sequence.index)) * C::kTileQueries;
    rows = first_row < 0 ? 0 : site.sequence.queries.length - first_row;
  }

  FMHA_DEVICE int64_t offset(const fmha_strides& strides, int row) const {
    return site.offset(strides) + (site.sequence.queries.start + first_row + row) * strides.row;
  }
};

// For a whole warp: replaces the terms of 16 of the tile's rows with ones that have offsets.
template <class C>
FMHA_DEVICE void recount(const RowPassParams<C>& params, const QueryTileOfBlock<C>& tile,
                         int first) {
  const int lower = lane_index() % 2, row = first + lane_row() + 8 * lower;
  const int64_t own = tile.site.lse_index(params.problem, tile.first_row + row);
  const float lse = row < tile.rows ? params.buffers.lse[own] : -kInfinity;
  RowTerms terms = RowTerms::of<C::kScores>(lse, 0.f);
  if (__any_sync(kAllLanes, sm80::needs_recount<C>(lse))) {
    sm80::Recount<C>({params.problem, params.buffers}, tile.site, tile.first_row + first)
        .correct(terms, lower, lse);
  }
  if (lane_index() % 4 >= 2) return;
  auto& [statistics, offsets] = params.workspace.terms[tile.index];
  offsets[statistics.slot(row)] = terms.offset;
  statistics.shift[statistics.slot(row)] = terms.log2_divisor;
  if (C::kNatural && row < tile.rows && params.buffers.row_terms) {
    RowTerms& kept = reinterpret_cast<RowTerms*>(params.buffers.row_terms)[own];
    kept.offset = terms.offset;
    kept.log2_divisor = terms.log2_divisor;
  }
}

template <class C, class Output>
__global__ void __launch_bounds__(kRowPassThreads, kRowPassResidentBlocks<Output>)
    attention_row_statistics(const __grid_constant__ RowPassParams<C> params) {
  constexpr int kRowLanes = 8;
  constexpr int kRowsAtOnce = kRowPassThreads / kRowLanes;
  constexpr int kPasses = C::kTileQueries / kRowsAtOnce;
  const fmha_problem& problem = params.problem;
  const fmha_buffers& buffers = params.buffers;
  let_next_kernel_start();
  wait_for_previous_kernel();
  // Last to first, which leaves in L2 what the main kernel starts on.
  const QueryTileOfBlock<C> tile(params, gridDim.x - 1 - blockIdx.x);
  if (tile.rows <= 0) return;
  const bool zeroes = C::kSparse && C::Scratch::starts_zeroed({problem, buffers});
  if (threadIdx.x < kWarpgroups) params.workspace.progress[tile.index][threadIdx.x] = zeroes;
  if (zeroes) {
    auto& half = params.workspace.dq[tile.index][threadIdx.x / kWarpgroupThreads];
    for (auto& block : half.blocks) block[threadIdx.x % kWarpgroupThreads] = {};
  }

  // Lane `pass` of each eight finishes the row of that pass.
  const int lane = threadIdx.x % kRowLanes;
  const int own_row = lane * kRowsAtOnce + threadIdx.x / kRowLanes;
  const int64_t own = tile.site.lse_index(problem, tile.first_row + own_row);
  const bool owns_row = lane < kPasses && own_row < tile.rows;
  const float lse = owns_row ? buffers.lse[own] : -kInfinity;
  float delta = owns_row && buffers.grad_lse ? -buffers.grad_lse[own] : 0.f;

  float dots[kPasses] = {};
  FMHA_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * kRowsAtOnce + threadIdx.x / kRowLanes;
    FMHA_UNROLL
    for (int first = 0; first < C::kValueDim; first += 8 * kRowLanes) {
      const int column = first + 8 * lane;
      const bool present = row < tile.rows && column < problem.value_dim;
      float out[8], grad[8];
      load_eight<Output>(out, buffers.out, tile.offset(problem.out, row) + column, present);
      load_eight<typename C::Element>(grad, buffers.grad_out,
                                      tile.offset(problem.grad_out, row) + column, present);
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) dots[pass] += out[i] * grad[i];
    }
  }
  FMHA_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const float half = quad_sum(dots[pass]);
    const float dot = half + __shfl_xor_sync(kAllLanes, half, 4);
    if (lane == pass) delta += dot;
  }

  auto& statistics = params.workspace.terms[tile.index].statistics;
  const RowTerms terms = RowTerms::of<C::kScores>(lse, delta);
  const bool is_large =
      C::kNatural && __syncthreads_or(lse != -kInfinity && fabsf(lse) > kSmallScore);
  if (C::kNatural && owns_row && buffers.row_terms) {
    reinterpret_cast<RowTerms*>(buffers.row_terms)[own] = terms;
  }
  if (lane < kPasses) {
    statistics.shift[statistics.slot(own_row)] =
        C::kNatural ? terms.offset * (is_large ? 1.f : kLog2E) : terms.log2_divisor;
    statistics.delta[statistics.slot(own_row)] = terms.delta;
  }

  const bool has_offsets = __syncthreads_or(sm80::needs_recount<C>(lse));
  if (threadIdx.x == 0) {
    statistics.has_offsets = has_offsets;
    statistics.is_large = is_large && !has_offsets;
  }
  if (!FMHA_RARELY(has_offsets)) return;
  const int first = warp_uniform(threadIdx.x / kWarpSize) * kFragmentRows;
  if (first < C::kTileQueries) recount(params, tile, first);
}

// Scales and narrows the accumulated dQ.
template <class C>
__global__ void __launch_bounds__(kRowPassThreads)
    attention_finish_dq(const __grid_constant__ RowPassParams<C> params) {
  using Dq = typename C::Dq;
  const fmha_problem& problem = params.problem;
  wait_for_previous_kernel();
  UnownedRows({problem, params.buffers}, threadIdx.x, kRowPassThreads)
      .clear_gradients<typename C::Element>();
  const QueryTileOfBlock<C> tile(params, gridDim.x - 1 - blockIdx.x);  // The last are still in L2.
  const int half = threadIdx.x / kWarpgroupThreads, thread = threadIdx.x % kWarpgroupThreads;
  const int row = Dq::first_row(half) + thread / kWarpSize * kFragmentRows;
  if (row >= tile.rows) return;

  Fragment<Dq::kColumns> dq;
  FMHA_UNROLL
  for (int block = 0; block < Dq::kColumns / 8; ++block) {
    const float4 sums = __ldcs(&params.workspace.dq[tile.index][half].blocks[block][thread]);
    dq.set_block(block, sums);
  }
  if (params.workspace.progress[tile.index][half] == 0) dq.clear();  // No key reached these rows.
  dq.scale(dq_factor(problem, tile.site));

  store_packed<typename C::Element>(
      narrow<typename C::Element>(dq),
      query_destination(problem, params.buffers.dq, problem.key_dim, tile.site,
                        tile.first_row + row, Dq::first_column(half)));
}

}  // namespace fmha::sm90::backward
