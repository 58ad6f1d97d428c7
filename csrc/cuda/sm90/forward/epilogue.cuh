// Normalises a warp's 16 rows of output and writes them with their LSE.
#pragma once

#include "cuda/common/destinations.cuh"
#include "cuda/sm90/forward/layout.cuh"

namespace fmha::sm90::forward {

// Warps own their rows of the staging tile, so they need no barrier between them.
template <class C>
FMHA_DEVICE void store_through_shared(const Params<C>& params, typename C::OutputTile& staging,
                                      const PackedFragment<C::kValueDim>& output, int tile_row,
                                      TilePosition tile) {
  cute::tma_store_wait<0>();
  __syncwarp();
  staging.store(output, tile_row);
  flush_shared_stores();
  if (cute::elect_one_sync()) params.out.store(staging, tile_row, tile.down(tile_row));
}

template <class C, class Softmax>
FMHA_DEVICE void write_output(const Params<C>& params, Shared<C>& shared, const Work& work,
                              int tile_row, Fragment<C::kValueDim>& output,
                              const Softmax& softmax) {
  using Element = typename C::Element;
  const fmha_problem& problem = params.problem;
  const int rows = warp_uniform(work.rows.end - work.rows.begin - tile_row);
  if (rows <= 0) return;

  const int row = work.rows.begin + tile_row;
  auto totals = softmax.finish(problem.scale);
  totals.complete(params.call(), work.site);
  const float keep_scale = C::kDropout ? problem.keep_scale : 1.f;
  output.scale_rows({totals.normalizer[0] * keep_scale, totals.normalizer[1] * keep_scale});

  Destination to = output_destination(params.call(), work.site, row, 0);
  to.rows = rows;
  if (problem.out_is_float32) {
    store_floats</*kAdd=*/false>(output, to);
  } else if constexpr (C::kStagesOutput) {
    store_through_shared(params, shared.out, narrow<Element>(output), tile_row, work.position);
  } else {
    store_packed<Element>(narrow<Element>(output), to);
  }
  store_lse(params.call(), work.site, row, rows, totals.lse);
  __syncwarp();
}

}  // namespace fmha::sm90::forward
