// The scratch memory that the three backward kernels share.
//
// fmha/backends/cutlass/_sm90/backward.py allocates it with the same arithmetic.
#pragma once

#include "cuda/common/sparse_mask.cuh"
#include "cuda/common/strip_sums.cuh"
#include "cuda/common/tile_numbers.cuh"
#include "cuda/sm90/tile.cuh"

namespace fmha::sm90::backward {

constexpr int kWarpgroups = 2;
constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;

// What holds for all the rows of a tile of queries.
enum TileFlags : uint32_t {
  kHasOffsets = 1,  // A row was recounted, so each row's `offset` is to be subtracted first.
  kIsLarge = 2,     // Instead, some LSE exceeds kSmallScore, so the shifts are in base e.
};

// RowTerms, as this family's main kernel takes them.
struct alignas(16) RowRecord {
  float shift;  // What is subtracted after the change to base 2.
  float delta;
  float offset;
  uint32_t flags;
};

// A tile's records in shared memory. Offsets are too rare to take room there.
template <int kQueries>
struct alignas(16) RowStatistics {
  float shift[kQueries];
  float delta[kQueries];
  uint32_t flags;

  // Ordered so that the four queries a lane holds of 16 columns are one 16-byte load.
  FMHA_DEVICE static int slot(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

// Each warpgroup computes half of a dQ tile: 64 of 128 queries, or else half of the columns, which
// are then whole panels.
template <int kQueries, int kKeyDim>
struct alignas(128) DqHalf {
  static constexpr bool kByRows = kQueries == kWarpgroups * kWarpgroupRows;
  static constexpr int kColumns = kByRows ? kKeyDim : round_up(kKeyDim, 32) / kWarpgroups;

  float values[kWarpgroupRows * kColumns];

  FMHA_DEVICE static int first_row(int half) { return kByRows ? half * kWarpgroupRows : 0; }
  FMHA_DEVICE static int first_column(int half) { return kByRows ? 0 : half * kColumns; }

  // The strip at `row` of a half that starts at `sums` and has `rows` rows.
  FMHA_DEVICE static StripSums<kColumns> strip(float* sums, int rows, int row) {
    return {sums + row * kColumns, rows - row};
  }
};

template <int kQueries, int kKeyDim>
struct Workspace {
  using Half = DqHalf<kQueries, kKeyDim>;
  using Tiles = QueryTiles<kQueries>;  // Each head has `problem.query_tiles` of them.
  static constexpr int kPlanes = Half::kByRows ? 1 : kWarpgroups;

  // Rows are in the order of the LSE. The records are dead before dQ is written, so they lie there.
  RowRecord* records;
  float* dq;  // [kPlanes][rows][Half::kColumns]
  int64_t rows;
  float *dk, *dv;  // [strands][keys][dim], for the strands in which several blocks add to them.
  int64_t dk_values, dv_values;
  // One more than the key tile that last reported on this half; 0 while it is unwritten.
  int (*progress)[kWarpgroups];

  static Workspace carve(const fmha_problem& problem, const fmha_buffers& buffers) {
    const int64_t keys =
        (int64_t{problem.batch} * problem.groups - problem.whole_strands) * problem.keys;
    Workspace workspace;
    workspace.records = static_cast<RowRecord*>(buffers.dq);
    workspace.rows = int64_t{problem.batch} * problem.queries * problem.groups * problem.heads;
    workspace.dk_values = problem.accumulate_dkv ? keys * problem.key_dim : 0;
    workspace.dv_values = problem.accumulate_dkv ? keys * problem.value_dim : 0;
    workspace.dq = static_cast<float*>(buffers.workspace);
    float* const after_dq = workspace.dq + kPlanes * workspace.rows * Half::kColumns;
    const bool in_dq = keeps_sums_in_dq(problem);
    workspace.dk = in_dq ? reinterpret_cast<float*>(workspace.records + workspace.rows) : after_dq;
    workspace.dv = workspace.dk + workspace.dk_values;
    workspace.progress =
        reinterpret_cast<decltype(progress)>(in_dq ? after_dq : workspace.dv + workspace.dv_values);
    return workspace;
  }

  // A long call splits only its last few strands. Their sums fit beside the records, where they
  // cost no memory, but must be narrowed before dQ is written.
  FMHA_HOST_DEVICE static bool keeps_sums_in_dq(const fmha_problem& problem) {
    return problem.whole_strands > 0;
  }

  // Its place among the strands that may be split; negative for one that is whole.
  FMHA_DEVICE static int strand(const fmha_problem& problem, const Site& site) {
    return site.sequence.batch * problem.groups + site.group - problem.whole_strands;
  }

  // Of the tile whose first query has this index in the LSE.
  FMHA_DEVICE float* dq_half(int64_t first, int half) const {
    return dq + (first + half * (Half::kByRows ? kWarpgroupRows : rows)) * Half::kColumns;
  }

  // Under a sparse mask, finding the first key tile to reach a half and waiting for it costs more
  // than zeros do.
  FMHA_DEVICE static bool starts_zeroed(Sequences call) {
    return SparseMask::present(call.buffers) && !call.problem.deterministic;
  }
};

}  // namespace fmha::sm90::backward
