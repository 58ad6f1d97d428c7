// The warp that draws work and loads its tiles.
#pragma once

#include "cuda/sm90/backward/layout.cuh"

namespace fmha::sm90::backward {

// Stands in for the rows past the end of a sequence: a row without keys.
static __device__ const RowRecord kNoRow{kInfinity, 0.f, 0.f, 0};

template <class C>
class Loader {
  const Params<C>& params_;
  Shared<C>& shared_;
  Scheduler</*kMaySpace=*/true> scheduler_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kGradStages> grad_at_;
  Cursor<C::kBiasStages> bias_at_;
  Cursor<Shared<C>::kWorkSlots> work_at_;

 public:
  FMHA_DEVICE Loader(const Params<C>& params, Shared<C>& shared)
      : params_(params), shared_(shared) {}

  FMHA_DEVICE void run() {
    // Even the first ticket is drawn: blocks wait for earlier tickets, which must be running.
    int drawn = scheduler_.draw(params_.schedule);
    while (true) {
      const Assignment assignment = scheduler_.assign(params_.schedule, drawn, [&](int index) {
        return ceil_div(without_leading_keys(call(), index).keys.length, C::kTileKeys);
      });
      if (assignment.sequence < 0) break;

      Work& work = post(describe(assignment));
      if (cute::elect_one_sync()) {
        params_.k.prefetch(key_position(work));
        params_.v.prefetch(key_position(work));
      }
      Steps<C> steps(call(), work);
      Step step = steps.next();
      if (lane_index() == 0) work.has_steps = step.query_tile >= 0;
      __syncwarp();

      // A stage of queries is free before the previous work has finished with its keys.
      bool needs_keys = true;
      FMHA_NO_UNROLL
      do {
        const Step following = steps.next();
        step.last = following.query_tile < 0;
        // Late, so that work goes to the block that will be free first.
        if (step.last) drawn = scheduler_.draw(params_.schedule);
        if (step.query_tile >= 0) load_step(work, step);
        if (needs_keys) load_keys(key_position(work));
        if (C::kNarrow && work.key_tile == 0 && !step.last) prefetch_step(work, following);
        needs_keys = false;
        step = following;
      } while (step.query_tile >= 0);
    }
    post(Work{{{-1}}});
    shared_.keys.produce(key_at_, 0, [](int, uint64_t*) {});
    scheduler_.retire(params_.schedule);
  }

 private:
  FMHA_DEVICE Sequences call() const { return params_.call(); }

  FMHA_DEVICE Work describe(const Assignment& assignment) const {
    const fmha_problem& problem = params_.problem;
    const Sequence sequence = without_leading_keys(call(), assignment.sequence);
    const int group = params_.schedule.section_heads.divide(assignment.head);
    const int split = assignment.head - group * problem.query_splits;
    Work work{{sequence, group, 0}, BandMask::of(problem, sequence), assignment.place};
    const Range tiles = Steps<C>::query_tiles(call(), work, work.key_tile);

    // A split takes the query tiles of one residue, the same for every key tile.
    const bool is_whole = C::Scratch::strand(problem, work.site) < 0;
    const int splits = work.splits = is_whole ? 1 : problem.query_splits;
    work.accumulates = problem.accumulate_dkv && !is_whole;
    const int own_end = ceil_div(max(tiles.end - split, 0), splits);
    const int own_begin = ceil_div(max(tiles.begin - split, 0), splits);
    work.last_query_tile = (own_end - 1) * splits + split;
    work.query_tiles = own_end - own_begin;
    work.first_workspace_tile = group * problem.heads * problem.query_tiles +
                                typename C::Scratch::Tiles{call()}.first(sequence.index);
    return work;
  }

  // The others read it once the next stage of keys is full.
  FMHA_DEVICE Work& post(const Work& work) {
    Work& slot = shared_.work[work_at_.stage()];
    if (lane_index() == 0) slot = work;
    work_at_.advance();
    __syncwarp();
    return slot;
  }

  FMHA_DEVICE TilePosition key_position(const Work& work) const {
    return TilePosition::of_keys(call(), work.site).down(work.key_tile * C::kTileKeys);
  }

  FMHA_DEVICE void load_keys(TilePosition at) {
    constexpr int kBytes = C::KeyTile::kBytes + C::ValueTile::kBytes;
    shared_.keys.produce(key_at_, kBytes, [&](int stage, uint64_t* barrier) {
      params_.k.load(shared_.k[stage], at, barrier, CacheHint::EVICT_FIRST);
      params_.v.load(shared_.v[stage], at, barrier, CacheHint::EVICT_FIRST);
    });
  }

  // Into the next stage of queries.
  FMHA_DEVICE void load_statistics(const Site& site, int query) {
    const RowRecord* const records =
        params_.workspace.records + site.lse_index(params_.problem, query);
    const int rows = site.sequence.queries.length - query;
    auto& statistics = shared_.statistics[query_at_.stage()];
    if (lane_index() == 0) copy_word(&statistics.flags, &records->flags);
    FMHA_NO_UNROLL
    for (int first = 0; first < C::kTileQueries; first += kWarpSize) {
      const int row = first + lane_index(), slot = first + statistics.slot(lane_index());
      const RowRecord* const record = row < rows ? records + row : &kNoRow;
      copy_word(statistics.shift + slot, &record->shift);
      copy_word(statistics.delta + slot, &record->delta);
    }
  }

  // For the first tile of keys, which finds its queries in DRAM while the others wait for its dQ.
  FMHA_DEVICE void prefetch_step(const Work& work, const Step& step) {
    const Site site = step.site(work);
    const int query = step.query_tile * C::kTileQueries;
    const TilePosition at = TilePosition::of(call(), site, site.sequence.queries).down(query);
    if (cute::elect_one_sync()) {
      params_.q.prefetch(at);
      params_.grad_out.prefetch(at);
    }
  }

  FMHA_DEVICE void load_step(const Work& work, const Step& step) {
    const Site site = step.site(work);
    const int query = step.query_tile * C::kTileQueries, key = work.key_tile * C::kTileKeys;
    if (C::kSparse && step.partial) {
      if constexpr (C::kNarrow) {
        SparseMask{call(), site}.prefetch<C::kTileKeys, /*kTransposed=*/true>(key, query);
      } else {
        SparseMask{call(), site}.prefetch<C::kTileQueries>(query, key);
      }
    }
    const TilePosition at = TilePosition::of(call(), site, site.sequence.queries).down(query);
    shared_.queries.produce_with_words(
        query_at_, C::QueryTile::kBytes,
        [&](int stage, uint64_t* barrier) {
          params_.q.load(shared_.q[stage], at, barrier);
          shared_.steps[stage] = step;
        },
        [&] { load_statistics(site, query); });
    shared_.grads.produce(grad_at_, C::GradTile::kBytes, [&](int stage, uint64_t* barrier) {
      params_.grad_out.load(shared_.grad_out[stage], at, barrier);
    });
    if constexpr (C::kStagesBias) {
      shared_.biases.produce(bias_at_, C::BiasTile::kBytes, [&](int stage, uint64_t* barrier) {
        params_.bias.load(shared_.bias[stage], TilePosition::of_bias(site, query, key), barrier);
      });
    }
  }
};

}  // namespace fmha::sm90::backward
