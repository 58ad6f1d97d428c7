// Addresses in few instructions. A strip has so little to compute that they would take most of its
// time.
#pragma once

#include "cuda/common/entry.cuh"
#include "cuda/common/store.cuh"
#include "cuda/sm80/tile.cuh"

namespace fmha::short_keys {

// Divides numbers below 2^31 by one multiplication.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while (uint64_t{1} << shift < value) ++shift;
    return {value, uint32_t((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  FMHA_DEVICE uint32_t into(uint32_t number) const {
    return (uint32_t(uint64_t{number} * multiplier >> 32) + number) >> shift;
  }
};

// A tensor whose strides count runs of eight elements, so that they fit in 32 bits.
struct Tensor {
  void* data;
  uint32_t batch, row, group, head;
  int columns;

  Error describe(const void* tensor, const fmha_strides& strides, int dim) {
    const auto runs = [](int64_t stride) { return uint32_t(stride / 8); };
    *this = {const_cast<void*>(tensor), runs(strides.batch), runs(strides.row),
             runs(strides.group),       runs(strides.head),  dim};
    if ((strides.batch | strides.row | strides.group | strides.head) / 8 <= UINT32_MAX)
      return nullptr;
    return fail("%s", "a tensor has a stride of 2^35 elements or more; make it contiguous");
  }

  Error describe_contiguous(void* tensor, int64_t rows, int64_t groups, int64_t heads, int dim) {
    const int64_t group = heads * dim;
    return describe(tensor, {rows * groups * group, groups * group, group, dim}, dim);
  }

  // From `first` of the rows of `span`.
  template <class T>
  FMHA_DEVICE sm80::Matrix<T> matrix(const Site& site, Span span, int first) const {
    const auto times = [](uint32_t index, uint32_t stride) { return uint64_t{index} * stride; };
    const uint64_t runs = times(site.sequence.batch, batch) + times(span.start + first, row) +
                          times(site.group, group) + times(site.head, head);
    return {static_cast<const T*>(data) + 8 * runs, 8 * int64_t{row}, span.length - first, columns};
  }

  template <class T>
  FMHA_DEVICE Destination destination(const Site& site, Span span, int first) const {
    const sm80::Matrix<T> rows = matrix<T>(site, span, first);
    return {const_cast<T*>(rows.first), 0, rows.stride, rows.rows, columns};
  }
};

}  // namespace fmha::short_keys
