// Where a sequence lies in the tensors.
#pragma once

#include "cuda/common/base.cuh"
#include "cuda/common/key_source.cuh"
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
  // Its lengths are impossible; see fmha/_spec/sequences.py. It sees no key, and its output, LSE
  // and dQ are NaN. Its spans still lie within the tensors.
  bool broken;
#ifdef FMHA_FUNCTION
  int dropped_keys;  // A score function counts from the key that was first before any was dropped.
#endif

  // The diagonal stays where it was. A negative count adds keys, which the caller must hide.
  FMHA_DEVICE void drop_first_keys(int count) {
    keys = {keys.start + count, keys.length - count};
#ifdef FMHA_FUNCTION
    dropped_keys += count;
#endif
  }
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

// Where sequences that lie end to end in `rows` rows meet.
struct Boundaries {
  const int32_t* starts;
  int sequences;
  int rows;

  // One that lies outside the tensor breaks the sequences on both sides. It is moved back to the
  // boundary before it, so that those two keep their rows between them and take nobody else's.
  FMHA_DEVICE int operator[](int index) const {
    FMHA_NO_UNROLL
    for (; index >= 0; --index) {
      if (unsigned(starts[index]) <= unsigned(rows)) return starts[index];
      if (index == sequences) return rows;
    }
    return 0;
  }

  FMHA_DEVICE Span span(int index) const {
    const int start = (*this)[index];
    return {start, max((*this)[index + 1] - start, 0)};
  }
};

// A view of the launch parameters that finds sequences in any layout.
struct Sequences {
  const fmha_problem& problem;
  const fmha_buffers& buffers;

  FMHA_HOST_DEVICE bool ragged() const { return buffers.q_start != nullptr; }

  FMHA_HOST_DEVICE Boundaries packed_queries() const {
    return {buffers.q_start, problem.sequences, problem.queries};
  }

  FMHA_HOST_DEVICE Boundaries packed_keys() const {
    return {buffers.k_start, problem.sequences, problem.keys};
  }

  FMHA_DEVICE Span queries(int index) const {
    return ragged() ? packed_queries().span(index) : Span{0, problem.queries};
  }

  // Lengths can be rewritten on the device, where no host check sees them.
  FMHA_DEVICE Sequence operator[](int index) const {
    if (!ragged()) return {index, index, {0, problem.queries}, {0, problem.keys}, false};
    const Range rows{buffers.q_start[index], buffers.q_start[index + 1]};
    const bool packed = buffers.k_len == nullptr;
    const Range keys = KeySource{buffers.k_start, buffers.k_len}.positions(
        index, [](const int32_t* word) { return *word; });
    if (fits(rows, keys)) {
      return {index, 0, {rows.begin, rows.end - rows.begin}, {keys.begin, keys.end - keys.begin}};
    }
    // Packed keys are owed a gradient of zero. In a cache, they may be another sequence's.
    return {index, 0, queries(index), packed ? packed_keys().span(index) : Span{}, true};
  }

  // Keys that are not paged.
  FMHA_DEVICE bool fits(Range rows, Range keys) const {
    return fits(rows, problem.queries, problem.query_limit) &&
           fits(keys, problem.keys, problem.key_limit);
  }

 private:
  FMHA_DEVICE static bool fits(Range range, int rows, int limit) {
    return range.fits(rows) && (limit == 0 || range.end - range.begin <= limit);
  }
};

}  // namespace fmha
