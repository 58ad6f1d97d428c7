// The two memory-bound kernels around the backward, each with one block for a tile of queries.
#pragma once

#include <algorithm>

#include "cuda/common/destinations.cuh"
#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm80/recount.cuh"
#include "cuda/sm90/backward/workspace.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fmha::sm90::backward {

constexpr int kRowPassThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kAsideThreads = 1024;
// Keeps the recount from taking more registers than reading the output does, unless it is common.
template <class C, class Output>
constexpr int kRowPassResidentBlocks =
    C::kValueDim * sizeof(Output) > 512                                 ? 2
    : C::kNatural || C::kValueDim > 64 || std::is_same_v<Output, float> ? 3
                                                                        : 4;

template <class C>
struct RowPassParams {
  fmha_problem problem;
  fmha_buffers buffers;
  typename C::Scratch workspace;
};

template <class C>
unsigned key_pass_blocks(const RowPassParams<C>& params) {
  return std::min<int64_t>(params.workspace.dk_values / (4 * kRowPassThreads) + 1,
                           4 * params.problem.multiprocessors);
}

// Where dK and dV have float32 sums, all blocks share those out, and there may be more for that.
template <class C>
unsigned row_pass_blocks(const RowPassParams<C>& params) {
  const fmha_problem& problem = params.problem;
  return std::max<unsigned>(problem.groups * problem.heads * problem.query_tiles,
                            key_pass_blocks(params));
}

// Calls `visit(index)` for this thread's share of the runs of four among `values`.
template <class Visit>
FMHA_DEVICE void for_each_run(int64_t values, Visit visit) {
  const int64_t threads = int64_t{gridDim.x} * kRowPassThreads;
#pragma unroll 2
  for (int64_t run = int64_t{blockIdx.x} * kRowPassThreads + threadIdx.x; run < values / 4;
       run += threads) {
    visit(run);
  }
}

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
    rows = 0;
    if (tile >= problem.query_tiles) return;
    site = {call[tiles.sequence_of(tile)], head / problem.heads, head % problem.heads};
    index = head * problem.query_tiles + tile;
    first_row = (tile - tiles.first(site.sequence.index)) * C::kTileQueries;
    rows = first_row < 0 ? 0 : site.sequence.queries.length - first_row;
  }

  // The calling warp's. Each warpgroup of the block takes a half.
  FMHA_DEVICE static int own_half() { return threadIdx.x / kWarpgroupThreads % kWarpgroups; }
  FMHA_DEVICE static int own_strip() {
    return threadIdx.x / kWarpSize % kWarpgroupWarps * kFragmentRows;
  }

  FMHA_DEVICE auto own_sums(const RowPassParams<C>& params) const {
    const int half = own_half();
    float* const sums = params.workspace.dq_half(site.lse_index(params.problem, first_row), half);
    return C::Dq::strip(sums, rows - C::Dq::first_row(half), own_strip());
  }

  FMHA_DEVICE int64_t offset(const fmha_strides& strides, int row) const {
    return site.offset(strides) + (site.sequence.queries.start + first_row + row) * strides.row;
  }
};

// To the recount, a key mask is a sparse mask like any other.
template <class C>
struct ForRecount : C {
  static constexpr bool kSparse = C::kSparse || C::kKeyMask;
};

template <class C>
struct RecountTiles {
  static constexpr int kDim = round_up(C::kKeyDim, 32);
  static constexpr bool kIsTuned = C::kNatural && kDim <= 128;  // Biases make recounts common.
  static constexpr int kKeysAtOnce = kIsTuned && kDim <= 64 ? 64 : 32;
  static constexpr int kKeys = kIsTuned || kDim <= 64 ? 2 * kKeysAtOnce : kKeysAtOnce;
  sm80::Tile<typename C::Element, C::kTileQueries, kDim> q;
  sm80::Tile<typename C::Element, kKeys, kDim> k[kIsTuned ? 2 : 1];
};

// For the whole block: gives the tile's records offsets. Padding by a huge bias makes that common,
// so the warps share the keys that they load.
template <class C>
FMHA_DEVICE void recount(const RowPassParams<C>& params, const QueryTileOfBlock<C>& tile) {
  constexpr int kKeys = RecountTiles<C>::kKeys;
  using Recount = sm80::Recount<ForRecount<C>, RecountTiles<C>::kKeysAtOnce>;
  const Sequences call{params.problem, params.buffers};
  RecountTiles<C>& shared = shared_storage<RecountTiles<C>>();
  const int first = warp_uniform(threadIdx.x / kWarpSize) * kFragmentRows;
  const int lower = lane_index() % 2, row = first + lane_row() + 8 * lower;
  const bool has_row = row < min(tile.rows, C::kTileQueries);
  const int64_t own = tile.site.lse_index(params.problem, tile.first_row + row);
  const float lse = has_row ? params.buffers.lse[own] : -kInfinity;
  const bool takes_part = __any_sync(kAllLanes, sm80::needs_recount<C>(lse));

  const sm80::Inputs<typename C::Element> inputs{call, tile.site};
  const Range keys = tiles_over<kKeys>(
      Recount::keys_of(call, tile.site, {tile.first_row, tile.first_row + C::kTileQueries}));
  Recount recount(call, tile.site, tile.first_row + first);
  constexpr int kStages = std::extent_v<decltype(shared.k)>;
  const auto fetch = [&](int index) {
    if (index >= keys.end) return;
    shared.k[index % kStages].template fill<kRowPassThreads>(inputs.k().from(index * kKeys));
    sm80::commit_copies();
  };
  if (!keys.empty()) shared.q.template fill<kRowPassThreads>(inputs.q().from(tile.first_row));
  fetch(keys.begin);
  FMHA_NO_UNROLL
  for (int index = keys.begin; index < keys.end; ++index) {
    sm80::await_copies();
    if (kStages > 1) fetch(index + 1);
    FMHA_NO_UNROLL
    for (int down = 0; takes_part && down < kKeys; down += Recount::kKeys) {
      recount.add_tile(index * kKeys + down, [&](auto& products) {
        sm80::multiply<C::kKeyDim>(products, sm80::rows_of<sm80::kLeft>(shared.q, first),
                                   sm80::rows_of<sm80::kRight>(shared.k[index % kStages], down));
      });
    }
    if (kStages == 1) __syncthreads(), fetch(index + 1);
  }

  RowTerms terms = RowTerms::of<C::kScores>(lse, 0.f);
  recount.correct(terms, lower, lse);
  if (lane_index() % 4 >= 2 || !has_row) return;
  params.workspace.records[own].offset = terms.offset;
  params.workspace.records[own].shift = terms.log2_divisor;
  if (C::kNatural && params.buffers.row_terms) {
    RowTerms& kept = reinterpret_cast<RowTerms*>(params.buffers.row_terms)[own];
    kept.offset = terms.offset;
    kept.log2_divisor = terms.log2_divisor;
  }
}

template <class C, class Output>
__global__ void __launch_bounds__(kRowPassThreads, kRowPassResidentBlocks<C, Output>)
    attention_row_statistics(const __grid_constant__ RowPassParams<C> params) {
  constexpr int kRowLanes = C::kValueDim <= 32 ? 4 : 8;  // Each takes eight columns at a time.
  constexpr int kRowsAtOnce = kRowPassThreads / kRowLanes;
  constexpr int kPasses = C::kTileQueries / kRowsAtOnce;
  const fmha_problem& problem = params.problem;
  const fmha_buffers& buffers = params.buffers;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const auto& workspace = params.workspace;
  for_each_run(workspace.dk_values + workspace.dv_values,
               [&](int64_t run) { reinterpret_cast<float4*>(workspace.dk)[run] = {}; });
  // Last to first, which leaves in L2 what the main kernel starts on.
  const QueryTileOfBlock<C> tile(params, gridDim.x - 1 - blockIdx.x);
  if (tile.rows <= 0) return;
  const bool zeroes = C::kSparse && C::Scratch::starts_zeroed({problem, buffers});
  if (threadIdx.x < kWarpgroups) params.workspace.progress[tile.index][threadIdx.x] = zeroes;
  if (zeroes) tile.own_sums(params).clear();

  // Lane `pass` among those of a row finishes the row of that pass.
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
    float dot = quad_sum(dots[pass]);
    if constexpr (kRowLanes > 4) dot += __shfl_xor_sync(kAllLanes, dot, 4);
    if (lane == pass) delta += dot;
  }

  const RowTerms terms = RowTerms::of<C::kScores>(lse, delta);
  const bool has_offsets = __syncthreads_or(sm80::needs_recount<C>(lse));
  const bool is_large =
      C::kNatural &&
      __syncthreads_or(lse != -kInfinity && fabsf(lse) > kSmallScore<typename C::Element>);
  if (owns_row) {
    const float shift = C::kNatural ? terms.offset * (is_large ? 1.f : kLog2E) : terms.log2_divisor;
    const uint32_t flags = has_offsets ? kHasOffsets : is_large ? kIsLarge : 0;
    workspace.records[own] = {shift, terms.delta, 0.f, flags};
    if (C::kNatural && buffers.row_terms)
      reinterpret_cast<RowTerms*>(buffers.row_terms)[own] = terms;
  }
  if (!FMHA_RARELY(has_offsets)) return;
  __syncthreads();  // Other threads amend these records.
  recount(params, tile);
}

template <class C>
FMHA_DEVICE void narrow_key_sums(const RowPassParams<C>& params) {
  using Element = typename C::Element;
  const fmha_problem& problem = params.problem;
  const auto narrow_all = [&](const float* sums, int64_t values, void* gradient, int dim) {
    for_each_run(values, [&](uint64_t run) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(sums) + run);
      const uint64_t row = run / unsigned(dim / 4), own = row / unsigned(problem.keys);
      const unsigned strand = own + problem.whole_strands, batch = strand / problem.groups;
      const int64_t key = (batch - own) * problem.keys + row;
      const int64_t moved = key * problem.groups + strand % problem.groups - row;
      static_cast<uint2*>(gradient)[run + moved * (dim / 4)] = {pack<Element>(four.x, four.y),
                                                                pack<Element>(four.z, four.w)};
    });
  };
  narrow_all(params.workspace.dk, params.workspace.dk_values, params.buffers.dk, problem.key_dim);
  narrow_all(params.workspace.dv, params.workspace.dv_values, params.buffers.dv, problem.value_dim);
}

template <class C>
__global__ void __launch_bounds__(kRowPassThreads)
    attention_finish_dkv(const __grid_constant__ RowPassParams<C> params) {
  wait_for_previous_kernel();
  narrow_key_sums(params);
}

// For one warp: scales and narrows its strip of the accumulated dQ.
template <class C>
FMHA_DEVICE void narrow_dq(const RowPassParams<C>& params, const QueryTileOfBlock<C>& tile) {
  using Dq = typename C::Dq;
  const fmha_problem& problem = params.problem;
  const int half = tile.own_half(), row = Dq::first_row(half) + tile.own_strip();
  if (row >= tile.rows) return;

  Fragment<Dq::kColumns> dq = tile.own_sums(params).read();
  if (params.workspace.progress[tile.index][half] == 0) dq.clear();  // No key reached these rows.
  dq.scale(dq_factor(problem, tile.site));

  store_packed<typename C::Element>(
      narrow<typename C::Element>(dq),
      query_destination(problem, params.buffers.dq, problem.key_dim, tile.site,
                        tile.first_row + row, Dq::first_column(half)));
}

// Narrows dQ, and any sums for dK and dV that are not in its way.
template <class C>
__global__ void __launch_bounds__(kRowPassThreads)
    attention_finish_dq(const __grid_constant__ RowPassParams<C> params) {
  const fmha_problem& problem = params.problem;
  wait_for_previous_kernel();
  UnownedRows({problem, params.buffers}, threadIdx.x, kRowPassThreads)
      .clear_gradients<typename C::Element>();
  if (!C::Scratch::keeps_sums_in_dq(problem)) narrow_key_sums(params);
  narrow_dq(params, {params, gridDim.x - 1 - blockIdx.x});  // The last are still in L2.
}

// The same on a few multiprocessors, one block each, while a bias gets its gradient on the others.
// Only for batched sequences whose dK and dV have no sums.
template <class C>
__global__ void __launch_bounds__(kAsideThreads, 1)
    attention_finish_dq_aside(const __grid_constant__ RowPassParams<C> params) {
  constexpr int kTilesAtOnce = kAsideThreads / kRowPassThreads;
  const fmha_problem& problem = params.problem;
  let_next_kernel_start();
  wait_for_previous_kernel();
  int left = problem.groups * problem.heads * problem.query_tiles - 1 -
             (blockIdx.x * kTilesAtOnce + threadIdx.x / kRowPassThreads);
  QueryTileOfBlock<C> next(params, max(left, 0));
  FMHA_NO_UNROLL
  while (left >= 0) {
    const QueryTileOfBlock<C> tile = next;
    left -= gridDim.x * kTilesAtOnce;
    next = {params, unsigned(max(left, 0))};
    next.own_sums(params).prefetch();
    narrow_dq(params, tile);
  }
}

}  // namespace fmha::sm90::backward
