// The scratch memory that the three backward kernels share, in tiles of queries.
//
// fmha/backends/cutlass/_sm90/backward.py allocates it with the same arithmetic.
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
  float shift[kQueries];  // What is subtracted after the change to base 2.
  float delta[kQueries];
  bool has_offsets;  // A row was recounted, so the tile's `offsets` are to be subtracted first.
  bool is_large;     // Instead, some LSE exceeds kSmallScore, so the shifts are in base e.

  // Ordered so that the four queries a lane holds of 16 columns are one 16-byte load.
  FMHA_DEVICE static int slot(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

template <int kQueries>
struct TileTerms {
  RowStatistics<kQueries> statistics;
  float offsets[kQueries];  // In the same order. They are too rare to take shared memory.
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

template <int kQueries, int kKeyDim>
struct Workspace {
  using Half = DqHalf<kQueries, kKeyDim>;
  using Terms = TileTerms<kQueries>;
  using Tiles = QueryTiles<kQueries>;  // Each head has `problem.query_tiles` of them.

  Half (*dq)[kWarpgroups];
  Terms* terms;
  // One more than the key tile that last reported on this half; 0 while `dq` is unwritten.
  int (*progress)[kWarpgroups];

  static Workspace carve(const fmha_problem& problem, const fmha_buffers& buffers) {
    const int64_t heads = int64_t{problem.groups} * problem.heads;
    const int64_t tiles = heads * problem.query_tiles;
    const int64_t dq_bytes = heads * problem.batch * problem.queries * problem.key_dim * 2;
    Workspace workspace;
    workspace.dq = static_cast<decltype(dq)>(buffers.workspace);
    // The terms are dead before the result is written, so they lie there if they fit.
    const bool fit = tiles * int64_t{sizeof(Terms)} <= dq_bytes;
    Terms* const after_dq = reinterpret_cast<Terms*>(workspace.dq + tiles);
    workspace.terms = fit ? static_cast<Terms*>(buffers.dq) : after_dq;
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
