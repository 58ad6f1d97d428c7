// The scratch memory that the three backward kernels share, in tiles of queries.
//
// fmha/backends/cutlass/_backward.py allocates it with the same arithmetic.
#pragma once

#include "cuda/common/sparse_mask.cuh"
#include "cuda/common/tile_numbers.cuh"
#include "cuda/sm90/tile.cuh"

namespace fmha::sm90::backward {

constexpr int kWarpgroups = 2;
constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;

// As RowTerms, for a tile of queries. Rows past the end of the sequence count as rows without keys.
template <int kQueries>
struct alignas(16) RowStatistics {
  float shift[kQueries];  // The LSE, in base 2.
  float delta[kQueries];

  // Ordered so that the four queries a lane holds of 16 columns are one 16-byte load.
  FMHA_DEVICE static int slot(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

template <int kQueries>
struct BiasedRowStatistics : RowStatistics<kQueries> {
  bool is_large;  // Some LSE exceeds kSmallScore, so all are left in base e.
  bool has_ties;  // Some row's `log2_ties` is not 0, which is too rare to stage them for.
};

// Each warpgroup computes half of a dQ tile: 64 of 128 queries, or else half of the columns.
template <int kQueries, int kKeyDim>
struct alignas(128) DqHalf {
  static constexpr bool kByRows = kQueries == kWarpgroups * kWarpgroupRows;
  static constexpr int kColumns = kByRows ? kKeyDim : kKeyDim / kWarpgroups;

  // In register order, which makes every access to it contiguous.
  float4 blocks[kColumns / 8][kWarpgroupThreads];

  FMHA_DEVICE static int first_row(int half) { return kByRows ? half * kWarpgroupRows : 0; }
  FMHA_DEVICE static int first_column(int half) { return kByRows ? 0 : half * kColumns; }
};

template <int kQueries, int kKeyDim, class Statistics>
struct Workspace {
  using Half = DqHalf<kQueries, kKeyDim>;
  using Tiles = QueryTiles<kQueries>;  // Each head has `problem.query_tiles` of them.

  Half (*dq)[kWarpgroups];
  Statistics* statistics;
  // One more than the key tile that last reported on this half; 0 while `dq` is unwritten.
  int (*progress)[kWarpgroups];

  static Workspace carve(const fmha_problem& problem, const fmha_buffers& buffers) {
    const int64_t heads = int64_t{problem.groups} * problem.heads;
    const int64_t tiles = heads * problem.query_tiles;
    const int64_t dq_bytes = heads * problem.batch * problem.queries * problem.key_dim * 2;
    Workspace workspace;
    workspace.dq = static_cast<decltype(dq)>(buffers.workspace);
    // The statistics are dead before the result is written, so they lie there if they fit.
    const bool fit = tiles * int64_t{sizeof(Statistics)} <= dq_bytes;
    Statistics* const after_dq = reinterpret_cast<Statistics*>(workspace.dq + tiles);
    workspace.statistics = fit ? static_cast<Statistics*>(buffers.dq) : after_dq;
    workspace.progress = reinterpret_cast<decltype(progress)>(after_dq + (fit ? 0 : tiles));
    return workspace;
  }

  // Under a sparse mask, finding the first key tile to reach a half and waiting for it costs more
  // than zeros do.
  FMHA_DEVICE static bool starts_zeroed(Sequences call) {
    return SparseMask::present(call.buffers) && !call.problem.deterministic;
  }
};

}  // namespace fmha::sm90::backward
