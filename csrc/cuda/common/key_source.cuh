// Which keys a sequence has, which of them its band shows, and where they are stored.
//
// The training kernels and the decoder both ask here. A key has a position in its sequence's
// storage. In a contiguous tensor that is its row; in a paged cache, a table maps it to one.
#pragma once

#include "cuda/common/positions.cuh"

namespace fmha {

// The key tensors of a layout. A kernel that passes no `pages` compiles to the contiguous case.
struct KeySource {
  const int32_t* starts;           // Null where every paged sequence starts at position 0.
  const int32_t* lengths;          // Null if sequences lie end to end. With pages, end positions.
  const int32_t* pages = nullptr;  // [sequences, table width]

  // The positions that the tensors state, unchecked. `load` reads one of their words.
  template <class Load>
  FMHA_DEVICE Range positions(int sequence, Load load) const {
    const int start = pages && !starts ? 0 : load(starts + sequence);
    const int length_or_end = load((lengths ? lengths : starts + 1) + sequence);
    // A sum that wraps round ends before it starts.
    return {start, int(unsigned(length_or_end) + (lengths && !pages ? start : 0))};
  }

  FMHA_DEVICE const int32_t* table(int sequence, int width) const {
    return pages + int64_t{sequence} * width;
  }
};

// Among a sequence's `keys`, those that the band shows to any of `rows`, which are some of its
// `queries`. A server may have given the others away, and a weight of zero does not hide NaN, so
// kernels never read them. If none is shown, the range may run backwards.
template <class Problem>
FMHA_HOST_DEVICE Range keys_in_band(const Problem& problem, Range rows, int queries, int keys) {
  const int diagonal = problem.bottom_right ? keys - queries : 0;
  const int begin = problem.window_left < 0 ? 0 : diagonal + rows.begin - problem.window_left;
  const int end = problem.window_right < 0 ? keys : diagonal + rows.end + problem.window_right;
  return {begin > 0 ? begin : 0, end < keys ? end : keys};
}

}  // namespace fmha
