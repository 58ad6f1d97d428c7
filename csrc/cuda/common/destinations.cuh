// Where a sequence's results go. The output has strides; the LSE and gradients are contiguous.
#pragma once

#include "cuda/common/sequence.cuh"
#include "cuda/common/store.cuh"

namespace fmha {

// From `row` of the sequence and `column` on.
FMHA_DEVICE Destination output_destination(Sequences call, const Site& site, int row, int column) {
  const fmha_strides& strides = call.problem.out;
  const Span queries = site.sequence.queries;
  return {call.buffers.out,
          site.offset(strides) + uint32_t(queries.start + row) * strides.row + column, strides.row,
          queries.length - row, call.problem.value_dim - column};
}

// Likewise, in a contiguous tensor shaped like the queries.
FMHA_DEVICE Destination query_destination(const fmha_problem& problem, void* tensor, int dim,
                                          const Site& site, int row, int column) {
  const Sequence& sequence = site.sequence;
  const int64_t heads = problem.groups * problem.heads;
  const int64_t first = int64_t{sequence.batch} * problem.queries + sequence.queries.start + row;
  return {tensor, (first * heads + site.flat_head(problem)) * dim + column, heads * dim,
          sequence.queries.length - row, dim - column};
}

FMHA_DEVICE Destination key_destination(const fmha_problem& problem, void* tensor, int dim,
                                        const Site& site, int row, int column) {
  const Sequence& sequence = site.sequence;
  const int64_t first = int64_t{sequence.batch} * problem.keys + sequence.keys.start + row;
  return {tensor, (first * problem.groups + site.group) * dim + column,
          int64_t{problem.groups} * dim, sequence.keys.length - row, dim - column};
}

// The last factor of dQ.
FMHA_DEVICE float dq_factor(const fmha_problem& problem, const Site& site) {
  return site.sequence.broken ? kNaN : problem.scale;
}

// For the first `rows` of a fragment's rows. Two lanes of each quad write one of its rows each.
FMHA_DEVICE void store_lse(Sequences call, const Site& site, int row, int rows,
                           const float (&lse)[2]) {
  const int lower = lane_index() % 2, own_row = lane_row() + 8 * lower;
  if (lane_index() % 4 < 2 && own_row < rows && call.buffers.lse) {
    call.buffers.lse[site.lse_index(call.problem, row + own_row)] = lower ? lse[1] : lse[0];
  }
}

}  // namespace fmha
