// The units of the backward's work, and which tiles of queries each visits.
#pragma once

#include "cuda/common/sparse_mask.cuh"

namespace fmha::sm90::backward {

// One tile of keys of one group.
struct Work {
  Site site;  // Of the group's first head. The sequence's index is negative when there is no more.
  BandMask mask;  // Rows are queries.
  int key_tile;
  int last_query_tile;
  int query_tiles;           // Some may turn out to be empty.
  int first_workspace_tile;  // Of the group's first head.
  int splits;        // Blocks that share the tile, and so take every `splits`-th tile of queries.
  bool accumulates;  // Its dK and dV are added to float32 sums.
  bool has_steps;
};

// One tile of queries of one head.
struct alignas(16) Step {
  int query_tile;  // Negative after the last.
  int head;
  int partial;  // The sparse mask hides some of it.
  int last;

  FMHA_DEVICE Site site(const Work& work) const {
    return {work.site.sequence, work.site.group, head};
  }

  FMHA_DEVICE int workspace_tile(const fmha_problem& problem, const Work& work) const {
    return work.first_workspace_tile + head * problem.query_tiles + query_tile;
  }
};

// LiveTiles where all are, in half the registers.
struct AllTiles {
  int count;
  int taken = 0;

  FMHA_DEVICE explicit AllTiles(int count) : count(count) {}

  template <class KindOf>
  FMHA_DEVICE LiveTiles::Tile next(KindOf) {
    return {taken < count ? taken++ : -1, false};
  }
};

// Query tiles go last to first. All key tiles of a head thus start at the same place, and find in
// L2 what the one ahead has fetched. Run by a whole warp.
template <class C>
class Steps {
  Sequences call_;
  const Work& work_;
  std::conditional_t<C::kSparse, LiveTiles, AllTiles> live_;

 public:
  FMHA_DEVICE Steps(Sequences call, const Work& work) : call_(call), work_(work), live_(count()) {}

  // Some may not be live.
  FMHA_DEVICE int count() const { return work_.query_tiles * call_.problem.heads; }

  // Outside these, no head of the group sees the key tile.
  FMHA_DEVICE static Range query_tiles(Sequences call, const Work& work, int key_tile) {
    const Range keys = keys_of(work, key_tile);
    Range queries = work.mask.transposed(work.site.sequence.queries.length).seen(keys);
    if (C::kSparse && call.problem.range_reach.head == 0) {
      queries = SparseMask{call, work.site}.seeing_queries(keys, queries);
    }
    return tiles_over<C::kTileQueries>(queries);
  }

  FMHA_DEVICE Step next() {
    const auto tile = live_.next([&](int index) { return kind(at(index), work_.key_tile); });
    if (tile.index < 0) return {-1};
    const Step step = at(tile.index);
    return {step.query_tile, step.head, tile.partial};
  }

  FMHA_DEVICE Step at(unsigned index) const {
    const fmha_problem& problem = call_.problem;
    const unsigned run = problem.head_by_head ? work_.query_tiles : problem.heads;
    const int outer = index / run, inner = index - outer * run;
    const int tiles_back = problem.head_by_head ? inner : outer;
    return {work_.last_query_tile - tiles_back * work_.splits,
            problem.head_by_head ? outer : inner};
  }

  FMHA_DEVICE bool is_live(const Step& step) const {
    return !C::kSparse || kind(step, work_.key_tile) & kSomeVisible;
  }

  // For one lane, without a sparse mask: the nearest earlier key tile that has this step, or -1.
  FMHA_DEVICE int previous_in_band(const Step& step) const {
    const int nearest = work_.key_tile - 1;
    return nearest >= 0 && reaches(nearest, step) ? nearest : -1;
  }

  // The same under a sparse mask, for which the whole warp searches.
  FMHA_DEVICE int previous_live(const Step& step) const {
    const int nearest = work_.key_tile - 1;
    const auto found = LiveTiles(work_.key_tile).next([&](int index) {
      return reaches(nearest - index, step) ? kind(step, nearest - index) : 0;
    });
    return found.index < 0 ? -1 : nearest - found.index;
  }

 private:
  FMHA_DEVICE static Range keys_of(const Work& work, int key_tile) {
    return {key_tile * C::kTileKeys, min((key_tile + 1) * C::kTileKeys, work.mask.columns)};
  }

  FMHA_DEVICE bool reaches(int key_tile, const Step& step) const {
    return query_tiles(call_, work_, key_tile).contains(step.query_tile);
  }

  FMHA_DEVICE Range queries_of(const Step& step) const {
    const int query = step.query_tile * C::kTileQueries;
    return {query, min(query + C::kTileQueries, work_.site.sequence.queries.length)};
  }

  FMHA_DEVICE uint32_t kind(const Step& step, int key_tile) const {
    const Site site = step.site(work_);
    return SparseMask{call_, site}.kind<C::kTileQueries, C::kTileKeys>(queries_of(step),
                                                                       keys_of(work_, key_tile));
  }
};

}  // namespace fmha::sm90::backward
