// Where each key may have its own scales, the producer's spare warps also bring those of each tile.
//
// They lie far apart as a rule. If every consumer warp loaded them itself, the L1 cache would set
// the kernel's pace.
#pragma once

#include "cuda/sm90/fp8/transposer.cuh"

namespace fmha::sm90::fp8 {

// Run by each of those warps, in place of `Transposer::run`.
//
// It reads works and steps beside the consumers, and releases nothing. They stay in place, since no
// consumer releases a tile's keys or queries before the tile is full in `transposed`.
template <class C>
class ScaleCopier {
  static constexpr int kThreads = C::kTransposingWarps * kWarpSize;

  const Params<C>& params_;
  Shared<C>& shared_;

 public:
  FMHA_DEVICE ScaleCopier(const Params<C>& params, Shared<C>& shared)
      : params_(params), shared_(shared) {}

  FMHA_DEVICE void run(int warp) {
    Cursor<C::kQueryStages> query_at;
    Cursor<C::kKeyStages> at;
    FMHA_NO_UNROLL
    for (Cursor<Shared<C>::kWorkSlots> work_at;; work_at.advance(), query_at.advance()) {
      shared_.queries.wait(query_at);
      const Work& work = shared_.work[work_at.stage()];
      if (warp_uniform(work.site.sequence.index) < 0) return;
      FMHA_NO_UNROLL
      for (bool is_last = false; !is_last; at.advance()) {
        shared_.keys.wait(at);
        const Step step(shared_.steps[at.stage()]);
        is_last = step.last();
        shared_.values.acquire(at);  // The scales' buffer is free when that of the values is.
        copy(work, step.key(), shared_.scales[at.stage()], warp);
        hold_for_words(shared_.transposed.full[at.stage()]);
        shared_.values.wait(at);
        Transposer<C>(shared_).take_share(warp, at);
      }
    }
  }

 private:
  FMHA_DEVICE void copy(const Work& work, int first_key, ScalesOfTile<C>& to, int warp) const {
    const Sequence sequence = work.site.sequence;
    const int group = work.site.group;
    const Runs& runs = params_.runs;
    const KeySource source{nullptr, nullptr, C::kCache ? params_.buffers.pages : nullptr};
    const Range used = intersect(work.mask.seen(work.rows), work.readable());
    if (used.empty()) return;  // The consumers then drop the tile's scores.
    // The last warp has the fewest strips to transpose.
    const int first = C::kTransposingWarps > 1 ? kThreads - (warp + 1) * kWarpSize : 0;
    FMHA_UNROLL
    for (int round = 0; round < C::kTileKeys; round += kThreads) {
      if (round + first >= C::kTileKeys) break;
      const int index = round + first + lane_index();
      // The scales of unused slots may be NaN, so those take a neighbour's.
      const int key = clamp(first_key + index, used.begin, used.end - 1);
      int entry = sequence.batch, row = sequence.keys.start + key;
      if (source.pages) {
        const int column = runs.page_size.divide(row);
        const int page = __ldg(source.table(sequence.index, params_.problem.table_width) + column);
        entry = clamp(page, 0, runs.page_count - 1), row -= column * runs.page_size;
      }
      const auto of = [&](const ScaleTensor& scales) {
        return scales.at(entry, scales.block.divide(row), group);
      };
      copy_word(&to.keys[to.place_of(index)], of(params_.k_scale));
      copy_word(&to.values[to.place_of(index)], of(params_.v_scale));
    }
  }
};

}  // namespace fmha::sm90::fp8
