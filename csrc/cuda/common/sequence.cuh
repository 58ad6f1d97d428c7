// Where a sequence lies in the tensors.
#pragma once

#include "cuda/common/base.cuh"
#include "include/fmha_params.h"

namespace fmha {

// Rows `start` to `start + length` of one batch entry.
struct Span {
  int start;
  int length;
};

struct Sequence {
  int index;
  int batch;
  Span queries;
  Span keys;
};

// One query head of one sequence.
struct Site {
  Sequence sequence;
  int group;
  int head;  // Within the group.

  FMHA_DEVICE int flat_head(const fmha_problem& problem) const {
    return group * problem.heads + head;
  }

  // The index in `lse` of one of the sequence's queries.
  FMHA_DEVICE int64_t lse_index(const fmha_problem& problem, int query) const {
    const int64_t heads_before =
        int64_t{sequence.batch} * problem.groups * problem.heads + flat_head(problem);
    return heads_before * problem.queries + sequence.queries.start + query;
  }

  // Unsigned indices halve the instructions.
  template <class Strides>
  FMHA_DEVICE int64_t offset(const Strides& strides) const {
    return uint32_t(sequence.batch) * strides.batch + uint32_t(group) * strides.group +
           uint32_t(head) * strides.head;
  }
};

// A view of the launch parameters that finds sequences in any layout.
struct Sequences {
  const fmha_problem& problem;
  const fmha_buffers& buffers;

  FMHA_HOST_DEVICE bool ragged() const { return buffers.q_start != nullptr; }

  FMHA_DEVICE Span queries(int index) const {
    if (!ragged()) return {0, problem.queries};
    return within(problem.queries, buffers.q_start[index],
                  buffers.q_start[index + 1] - buffers.q_start[index]);
  }

  FMHA_DEVICE Span keys(int index) const {
    if (!ragged()) return {0, problem.keys};
    const int start = buffers.k_start[index];
    return within(problem.keys, start,
                  buffers.k_len ? buffers.k_len[index] : buffers.k_start[index + 1] - start);
  }

  FMHA_DEVICE Sequence operator[](int index) const {
    return {index, ragged() ? 0 : index, queries(index), keys(index)};
  }

  // Lengths can be rewritten on the device, where no host check sees them.
  FMHA_DEVICE static Span within(int rows, int start, int length) {
    start = clamp(start, 0, rows);
    return {start, clamp(length, 0, rows - start)};
  }
};

}  // namespace fmha
