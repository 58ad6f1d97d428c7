// A forward whose keys are split among blocks: where each leaves its piece.
//
// A piece keeps its peak and its sum apart. An LSE would round the sum away under a large peak.
#pragma once

#include "cuda/common/destinations.cuh"

namespace fmha {

// The workspace: `piece_rows` rows of all heads' outputs, which are not normalised, and then their
// peaks and sums. fmha/backends/_division.py sizes it with the same arithmetic.
//
// A piece has a row for each query of its sequence, and is known by the first.
struct Pieces {
  static constexpr int kWhole = -1;  // In place of a piece, for a sequence that has none.

  Sequences call;

  // Where the host has split every sequence alike: how many first rows of each batch entry.
  FMHA_HOST_DEVICE int split_rows() const {
    return call.problem.split_queries ? call.problem.split_queries : call.problem.queries;
  }

  FMHA_DEVICE int of(const Sequence& sequence, int split) const {
    const fmha_problem& p = call.problem;
    return p.key_splits > 1
               ? (split * p.batch + sequence.batch) * split_rows() + sequence.queries.start
               : kWhole;
  }

  FMHA_HOST_DEVICE int heads() const { return call.problem.groups * call.problem.heads; }

  FMHA_DEVICE int64_t index(const Site& site, int row) const {
    return int64_t{row} * heads() + site.flat_head(call.problem);
  }

  FMHA_DEVICE float* outputs() const { return static_cast<float*>(call.buffers.workspace); }

  FMHA_DEVICE float2* totals() const {
    const int64_t rows = int64_t{call.problem.piece_rows} * heads();
    return reinterpret_cast<float2*>(outputs() + rows * call.problem.value_dim);
  }

  FMHA_DEVICE Destination destination(const Site& site, int piece, int row, int column) const {
    const int dim = call.problem.value_dim;
    return {outputs(), index(site, piece + row) * dim + column, int64_t{heads()} * dim,
            site.sequence.queries.length - row, dim - column};
  }

  FMHA_DEVICE void store_total(const Site& site, int piece, int row, float2 total) const {
    totals()[index(site, piece + row)] = {total.x, site.sequence.broken ? kNaN : total.y};
  }

  // For the first `rows` of a fragment's rows. Two lanes of each quad write one of its rows each.
  template <class Softmax>
  FMHA_DEVICE void store_totals(const Site& site, int piece, int row, int rows,
                                const Softmax& softmax) const {
    const float2 upper = softmax.piece(0), lower = softmax.piece(1);
    const int own_row = lane_row() + lane_index() % 2 * 8;
    if (lane_index() % 4 < 2 && own_row < rows) {
      store_total(site, piece, row + own_row, lane_index() % 2 ? lower : upper);
    }
  }
};

}  // namespace fmha
