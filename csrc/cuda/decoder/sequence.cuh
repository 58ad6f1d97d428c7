// One sequence's queries and keys, read on the device. Whatever the length tensors hold, every row
// that comes out of here lies inside its tensor.
#pragma once

#include "config.cuh"

namespace fmha::decoder {

struct Range {
  int begin, end;

  FMHA_DEVICE int size() const { return max(end - begin, 0); }
  FMHA_DEVICE bool contains(int x) const { return begin <= x && x < end; }
  FMHA_DEVICE bool differs(Range other) const { return begin != other.begin || end != other.end; }
  FMHA_DEVICE bool is_broken() const { return end < begin; }  // Of the result of `checked`.
};

// The stated span if it is possible, and otherwise an empty one that is broken.
FMHA_DEVICE Range checked(int begin, int end, int limit, int most) {
  const bool is_possible = 0 <= begin && begin <= end && end <= limit && end - begin <= most;
  return is_possible ? Range{begin, end} : Range{0, -1};
}

// `kEarly` is that of `load_word`.
template <bool kEarly = false>
FMHA_DEVICE Range query_rows(const Params& p, int sequence) {
  const int32_t* starts = p.buffers.q_start;
  if (starts == nullptr) return {0, p.queries};
  return checked(load_word<kEarly>(starts + sequence), load_word<kEarly>(starts + sequence + 1),
                 p.queries, p.max_queries);
}

// Rows of the cache or, if it is paged, positions within the sequence's pages.
template <bool kEarly>
FMHA_DEVICE Range key_positions(const Params& p, int sequence) {
  const fmha_decode_buffers& b = p.buffers;
  if (b.q_start == nullptr) return {0, p.keys};
  const int limit = b.pages ? p.max_keys : p.keys;
  const int start = b.k_start ? load_word<kEarly>(b.k_start + sequence) : 0;
  const int length_or_end = load_word<kEarly>((b.k_len ? b.k_len : b.k_start + 1) + sequence);
  // A sum that wraps ends before its start.
  const int end = static_cast<unsigned>(length_or_end) + (b.k_len && !b.pages ? start : 0);
  return checked(start, end, limit, p.max_keys);
}

struct Sequence {
  int index, batch;
  Range queries, keys;

  // The positions that the sequence's `query`-th query sees.
  FMHA_DEVICE Range visible(const Params& p, int query) const {
    const int count = keys.size();
    const int diagonal = query + (p.bottom_right ? count - queries.size() : 0);
    const bool cuts_left = p.window_left >= 0 && p.window_left < diagonal;
    const bool cuts_right = p.window_right >= 0 && p.window_right < count - diagonal;
    return {keys.begin + (cuts_left ? min(diagonal - p.window_left, count) : 0),
            keys.begin + (cuts_right ? max(diagonal + p.window_right + 1, 0) : count)};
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
