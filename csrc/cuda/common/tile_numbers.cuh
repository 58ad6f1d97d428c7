// Numbers the tiles of all sequences in one run, as grids and workspaces need.
#pragma once

#include "cuda/common/sequence.cuh"

namespace fmha {

// Of sequences that lie end to end. Each sequence gets one tile to spare for rounding.
struct PackedTiles {
  Boundaries starts;
  unsigned tile_rows;

  FMHA_HOST_DEVICE int count() const { return starts.rows / tile_rows + starts.sequences; }

  FMHA_DEVICE int first(int sequence) const { return starts[sequence] / tile_rows + sequence; }

  FMHA_DEVICE int sequence_of(int tile) const {
    int low = 0;
    for (int high = starts.sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first(middle) <= tile ? low : high) = middle;
    }
    return low;
  }
};

// Of one head's queries, in any layout.
template <int kTile>
struct QueryTiles {
  Sequences call;

  FMHA_HOST_DEVICE int64_t count() const {
    return call.ragged() ? packed().count() : int64_t{call.problem.batch} * per_entry();
  }

  FMHA_DEVICE int first(int sequence) const {
    return call.ragged() ? packed().first(sequence) : sequence * per_entry();
  }

  FMHA_DEVICE int sequence_of(int tile) const {
    return call.ragged() ? packed().sequence_of(tile) : tile / per_entry();
  }

 private:
  FMHA_HOST_DEVICE PackedTiles packed() const { return {call.packed_queries(), kTile}; }

  FMHA_HOST_DEVICE int per_entry() const { return ceil_div(call.problem.queries, kTile); }
};

}  // namespace fmha
