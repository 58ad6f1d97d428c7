// A lane's two rows of a work. Unlike the narrow kernel's, a warp's rows may be of several heads.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/common/row_totals.cuh"
#include "cuda/sm90/wide/layout.cuh"

namespace fmha::sm90::wide {

template <class C>
class LaneRows {
  using Element = typename C::Element;
  using Scores = Fragment<C::kTileKeys>;

  const Params<C>& params_;
  const Work& work_;
  int index_;  // Of the upper row, among the work's.

 public:
  FMHA_DEVICE LaneRows(const Params<C>& params, const Work& work, int warp)
      : params_(params),
        work_(work),
        index_(params.first_row() + warp * kFragmentRows + lane_row()) {}

  // The first keys of the tiles that the warp need not mask.
  FMHA_DEVICE Range unmasked() const {
    const Range all = intersect(seen(0), seen(1));
    return {__reduce_max_sync(kAllLanes, all.begin),
            __reduce_min_sync(kAllLanes, all.end) - C::kTileKeys + 1};
  }

  FMHA_DEVICE void mask(Scores& scores, int key) const {
    const auto from_key = [&](Range keys) { return Range{keys.begin - key, keys.end - key}; };
    hide(scores, keep_columns<C::kTileKeys>(from_key(seen(0)), from_key(seen(1))), -kInfinity);
  }

  // The scale, softcap and any function, then ALiBi, as in modifiers.cuh.
  FMHA_DEVICE void modify(Scores& scores, int key) const {
    const fmha_problem& problem = params_.problem;
#ifdef FMHA_FUNCTION
    apply_function(scores, key);
    if (params_.buffers.alibi_slopes == nullptr) return;
    const float factor = 1.f;
#else
    if (problem.softcap != 0) squash<Element>(scores, problem);
    const float factor = problem.softcap != 0 ? problem.softcap : problem.scale;
#endif
    const Sequence& sequence = work_.site.sequence;
    const float* const slopes = params_.buffers.alibi_slopes;
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int head = site(r).flat_head(problem);
      const float slope =
          slopes ? slopes[sequence.index * problem.alibi_sequence_stride + head] : 0;
      const float distance =
          query(r) + sequence.keys.length - sequence.queries.length - key - lane_column();
      FMHA_UNROLL
      for (int i = 0; i < scores.kPerRow; ++i) {
        const float scaled = __fmul_rn(scores.at(r, i), factor);
        scores.at(r, i) = fmaf(-slope, fabsf(distance - (i / 2 * 8 + i % 2)), scaled);
      }
    }
  }

  // From each row's peak and sum, stores the LSE or a piece's totals. Returns the last factors on
  // the output.
  FMHA_DEVICE float2 finish(const float2 (&sums)[2]) const {
    const Sequences call = params_.call();
    const bool is_piece = work_.piece != Pieces::kWhole;
    const int r = lane_index() % 2;  // Half of a quad takes each row.
    const float2 own = r ? sums[1] : sums[0];
    RowTotals totals{{own.y == 0.f ? 0.f : __fdividef(1.f, own.y)},
                     {fmaf(own.x, params_.unit, __logf(own.y))}};
    totals.complete(call, site(r));
    if (exists(r) && lane_index() % 4 < 2 && (!params_.merges() || params_.rank() == 0)) {
#ifdef FMHA_FUNCTION
      if constexpr (kReportsMaxScores) function::raise_max_score(call, site(r), query(r), own);
#endif
      if (is_piece) {
        Pieces{call}.store_total(site(r), work_.piece, query(r), own);
      } else if (call.buffers.lse) {
        call.buffers.lse[site(r).lse_index(call.problem, query(r))] = totals.lse[0];
      }
    }
    const float factor = is_piece ? 1.f : totals.normalizer[0];
    const float other = __shfl_xor_sync(kAllLanes, factor, 1);
    return r ? float2{other, factor} : float2{factor, other};
  }

  FMHA_DEVICE bool has_any() const { return exists(0); }

  // The output's columns from `column` on.
  FMHA_DEVICE void store(Fragment<kHalfColumns>& output, int column) const {
    const Sequences call = params_.call();
    const bool is_piece = work_.piece != Pieces::kWhole;
    const auto destination = [&](int r) {
      return is_piece ? Pieces{call}.destination(site(r), work_.piece, query(r), column)
                      : output_destination(call, site(r), query(r), column);
    };
    // A destination of the lane's own, in which its two rows are eight apart. Rows start at
    // multiples of eight elements, and the lower exists only if the upper does.
    Destination to = destination(0);
    to.row_stride = (destination(1).offset - to.offset) / 8;
    to.offset -= lane_row() * to.row_stride;
    to.rows = 8 * (exists(0) + exists(1));
    if (!is_piece && !call.problem.out_is_float32) {
      store_packed<Element>(narrow<Element>(output), to);
    } else {
      store_floats(output, to);
    }
  }

 private:
#ifdef FMHA_FUNCTION
  FMHA_DEVICE void apply_function(Scores& scores, int key) const {
    const auto& function = params_.buffers.function;
    const Sequence& sequence = work_.site.sequence;
    const int first = sequence.dropped_keys + key + lane_column();
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const function::Row row(function, sequence.index, site(r).flat_head(params_.problem),
                              query(r));
      FMHA_UNROLL
      for (int i = 0; i < scores.kPerRow; ++i) {
        scores.at(r, i) = row.score(function, first + i / 2 * 8 + i % 2, scores.at(r, i));
      }
    }
  }
#endif

  FMHA_DEVICE Row row(int r) const { return Row::of(index_ + 8 * r, params_.dealing.tile_rows); }
  FMHA_DEVICE int query(int r) const { return work_.rows.begin + row(r).query; }
  FMHA_DEVICE int head(int r) const { return work_.site.head + row(r).head; }

  FMHA_DEVICE bool exists(int r) const {
    return query(r) < work_.rows.end && head(r) < params_.problem.heads;
  }

  // A row that does not exist borrows from one that does.
  FMHA_DEVICE Site site(int r) const {
    return {work_.site.sequence, work_.site.group, min(head(r), params_.problem.heads - 1)};
  }

  FMHA_DEVICE Range seen(int r) const {
    const int own = min(query(r), work_.rows.end - 1);
    return intersect(work_.mask.seen({own, own + 1}), work_.readable());
  }
};

}  // namespace fmha::sm90::wide
