// Writes the output, the LSE and the gradients from registers.
#pragma once

#include "cuda/common/destinations.cuh"
#include "cuda/common/row_totals.cuh"
#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm80/scores.cuh"

namespace fmha::sm80 {

template <class Element, int kColumns>
FMHA_DEVICE void store_as(Fragment<kColumns>& fragment, const Destination& to) {
  if constexpr (kIsFloat<Element>) {
    store_floats</*kAdd=*/false>(fragment, to);
  } else {
    store_packed<Element>(narrow<Element>(fragment), to);
  }
}

// Adds to a float32 tensor, one value at a time: GPUs before sm90 have no wider atomics.
template <int kColumns>
FMHA_DEVICE void add_to(Fragment<kColumns>& fragment, const Destination& to) {
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row() + 8 * r;
    float* const first = to.row<float>(row) + lane_column();
    const int columns = row < to.rows ? to.columns : 0;
    FMHA_UNROLL
    for (int i = 0; i < fragment.kPerRow; ++i) {
      if (i / 2 * 8 < columns) atomicAdd(first + i / 2 * 8 + i % 2, fragment.at(r, i));
    }
  }
}

// With `accumulates`, several blocks add to the same rows of a zeroed float32 tensor.
template <class Element, class Grid>
FMHA_DEVICE void write_gradient(Sums<Grid>& sums, float factor, Destination to, bool accumulates) {
  FMHA_UNROLL
  for (int f = 0; f < Grid::kFragments; ++f) {
    sums[f].scale(factor);
    if (accumulates) {
      add_to(sums[f], to);
    } else {
      store_as<Element>(sums[f], to);
    }
    to.offset += kFragmentRows * to.row_stride;
    to.rows -= kFragmentRows;
  }
}

// Normalises 16 rows of output and writes them. The warp that has their first column adds the LSE.
template <class C, int kColumns>
FMHA_DEVICE void write_output(Sequences call, const Site& site, int row, int column,
                              Fragment<kColumns>& output, RowTotals totals) {
  const fmha_problem& problem = call.problem;
  totals.complete(call, site);
  const float keep_scale = C::kDropout ? problem.keep_scale : 1.f;
  output.scale_rows({totals.normalizer[0] * keep_scale, totals.normalizer[1] * keep_scale});
  const Destination to = output_destination(call, site, row, column);
  if (problem.out_is_float32) {
    store_as<float>(output, to);
  } else if constexpr (!kIsFloat<typename C::Element>) {
    store_as<typename C::Element>(output, to);
  }
  store_lse(call, site, row, column == 0 ? to.rows : 0, totals.lse);
}

}  // namespace fmha::sm80
