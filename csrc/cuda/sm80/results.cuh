// Writes the output, the LSE and the gradients from registers.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/common/row_totals.cuh"
#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm80/scores.cuh"

namespace fmha::sm80 {

template <class Element, int kColumns>
FMHA_DEVICE void store_as(Fragment<kColumns>& fragment, const Destination& to) {
  if constexpr (kIsFloat<Element>) {
    store_floats(fragment, to);
  } else {
    store_packed<Element>(narrow<Element>(fragment), to);
  }
}

// Adds to a float32 tensor, one value at a time: GPUs before sm90 have no wider atomics.
template <int kColumns>
FMHA_DEVICE void add_to(Fragment<kColumns>& fragment, const Destination& to) {
  for_each_pair(fragment, to, [](float2* sums, float2 pair, bool is_inside) {
    if (!is_inside) return;
    atomicAdd(&sums->x, pair.x);
    atomicAdd(&sums->y, pair.y);
  });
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

// Normalises 16 rows of output and writes them. One of the warps that share them adds the LSE.
template <class C, int kColumns>
FMHA_DEVICE void write_output(Sequences call, const Site& site, int row, const Destination& to,
                              bool has_lse, Fragment<kColumns>& output, RowTotals totals) {
  const fmha_problem& problem = call.problem;
  totals.complete(call, site);
  const float keep_scale = C::kDropout ? problem.keep_scale : 1.f;
  output.scale_rows({totals.normalizer[0] * keep_scale, totals.normalizer[1] * keep_scale});
  if (problem.out_is_float32) {
    store_as<float>(output, to);
  } else if constexpr (!kIsFloat<typename C::Element>) {
    store_as<typename C::Element>(output, to);
  }
  store_lse(call, site, row, has_lse ? to.rows : 0, totals.lse);
}

// The same, unless the sequence's rows have a `piece` to go to.
template <class C, int kColumns, class Softmax>
FMHA_DEVICE void write_share(Sequences call, const Site& site, int piece, int row, int column,
                             Fragment<kColumns>& output, const Softmax& softmax) {
  raise_max_scores(call, site, row, column == 0 ? site.sequence.queries.length - row : 0, softmax);
  if (piece == Pieces::kWhole) {
    return write_output<C>(call, site, row, output_destination(call, site, row, column),
                           column == 0, output, softmax.finish(call.problem.scale));
  }
  const Destination to = Pieces{call}.destination(site, piece, row, column);
  store_as<float>(output, to);
  Pieces{call}.store_totals(site, piece, row, column == 0 ? to.rows : 0, softmax);
}

}  // namespace fmha::sm80
