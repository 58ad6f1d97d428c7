// One sequence's queries and keys, read on the device. Whatever the length tensors hold, every row
// that comes out of here lies inside its tensor.
#pragma once

#include "config.cuh"
#include "cuda/common/key_source.cuh"

namespace fmha::decoder {

// The stated range if it is possible. Otherwise one that runs backwards, and so is empty.
FMHA_DEVICE Range checked(Range stated, int rows, int most) {
  return stated.fits(rows) && stated.end - stated.begin <= most ? stated : Range{0, -1};
}

FMHA_DEVICE KeySource key_source(const Params& p) {
  return {p.buffers.k_start, p.buffers.k_len, p.buffers.pages};
}

// `kEarly` is that of `load_word`.
template <bool kEarly = false>
FMHA_DEVICE Range query_rows(const Params& p, int sequence) {
  const int32_t* starts = p.buffers.q_start;
  if (starts == nullptr) return {0, p.queries};
  return checked({load_word<kEarly>(starts + sequence), load_word<kEarly>(starts + sequence + 1)},
                 p.queries, p.max_queries);
}

// Rows of the cache or, if it is paged, positions within the sequence's pages.
template <bool kEarly>
FMHA_DEVICE Range key_positions(const Params& p, int sequence) {
  if (p.buffers.q_start == nullptr) return {0, p.keys};
  const Range stated = key_source(p).positions(
      sequence, [](const int32_t* word) { return load_word<kEarly>(word); });
  return checked(stated, p.buffers.pages ? p.max_keys : p.keys, p.max_keys);
}

struct Sequence {
  int index, batch;
  Range queries, keys;

  // The positions that the sequence's `query`-th query sees.
  FMHA_DEVICE Range visible(const Params& p, int query) const {
    const int count = keys.size();
    const Range seen = keys_in_band(p, {query, query + 1}, queries.size(), count);
    return {keys.begin + min(seen.begin, count), keys.begin + max(seen.end, 0)};
  }

  // The positions that any query sees. No others are read.
  FMHA_DEVICE Range needed(const Params& p) const {
    if (queries.size() == 0) return {0, 0};
    return {visible(p, 0).begin, visible(p, queries.size() - 1).end};
  }
};

template <bool kEarly = false>
FMHA_DEVICE Sequence read_sequence(const Params& p, int index) {
  return {index, p.buffers.q_start ? 0 : index, query_rows<kEarly>(p, index),
          key_positions<kEarly>(p, index)};
}

}  // namespace fmha::decoder
