// Normalises a warp's 16 rows of output and writes them with their LSE, or leaves them as a piece.
#pragma once

#include "cuda/sm90/forward/layout.cuh"

namespace fmha::sm90::forward {

// Warps own their rows of the staging tile, so they need no barrier between them.
template <class C>
FMHA_DEVICE void store_through_shared(const Params<C>& params, typename C::OutputTile& staging,
                                      const PackedFragment<C::kValueDim>& output, int tile_row,
                                      TilePosition at) {
  cute::tma_store_wait<0>();
  __syncwarp();
  staging.store(output, tile_row);
  flush_shared_stores();
  if (cute::elect_one_sync()) params.out.store(staging, tile_row, at);
}

template <class C, class Softmax>
FMHA_DEVICE void write_output(const Params<C>& params, Shared<C>& shared, const Work& work,
                              int tile_row, Fragment<C::kValueDim>& output,
                              const Softmax& softmax) {
  using Element = typename C::Element;
  const fmha_problem& problem = params.problem;
  const Seat seat = shared.seats[tile_row / kFragmentRows];
  const int rows = warp_uniform(seat.rows(problem, work));
  if (rows <= 0) return;

  const Site site = seat.site(problem, work);
  const int row = work.rows.begin + seat.row;
  raise_max_scores(params.call(), site, row, rows, softmax);
  const bool is_piece = FMHA_RARELY(warp_uniform(work.piece) != Pieces::kWhole);
  if (is_piece) {
    Pieces{params.call()}.store_totals(site, work.piece, row, rows, softmax);
  } else {
    auto totals = softmax.finish(problem.scale);
    totals.complete(params.call(), site);
    const float keep_scale = C::kDropout ? problem.keep_scale : 1.f;
    output.scale_rows({totals.normalizer[0] * keep_scale, totals.normalizer[1] * keep_scale});
    store_lse(params.call(), site, row, rows, totals.lse);
  }

  Destination to = is_piece ? Pieces{params.call()}.destination(site, work.piece, row, 0)
                            : output_destination(params.call(), site, row, 0);
  to.rows = rows;
  if (is_piece || problem.out_is_float32) {
    store_floats(output, to);
  } else if constexpr (C::kStagesOutput) {
    TilePosition at = work.position.down(seat.row);
    at.head = site.head;
    store_through_shared(params, shared.out, narrow<Element>(output), tile_row, at);
  } else {
    store_packed<Element>(narrow<Element>(output), to);
  }
  __syncwarp();
}

}  // namespace fmha::sm90::forward
