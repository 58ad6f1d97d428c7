// The works of a Hopper forward, and how a ticket becomes one: by the host's division of the call,
// or for a cache by its agenda.
#pragma once

#include "cuda/cache/agenda.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/tma.cuh"

namespace fmha::sm90 {

// Every `stride`-th, from `tile` down to no less than `least`.
struct KeyTiles {
  int tile, least, stride;

  FMHA_DEVICE bool has(int count) const { return tile - (count - 1) * stride >= least; }
  FMHA_DEVICE void advance() { tile -= stride; }
};

// One tile of queries, of the site's head and the next `packed_heads - 1`, over one split of keys.
struct alignas(16) Work {
  Site site;   // Its sequence's index is negative when there is no more.
  Range rows;  // In the sequence. The tile starts at `rows.begin` and may reach past their end.
  BandMask mask;
  TilePosition position;  // Of the tile in q and out.
  int split, splits;
  int piece;      // Or Pieces::kWhole.
  int first_key;  // Those before it are hidden. Only a cache has any, all in its first tile.
  // No other work reads its keys, and they would push those that others share out of the L2 cache.
  bool evicts_first;

  FMHA_DEVICE static Work none() { return {{{-1}}}; }
  FMHA_DEVICE bool exists() const { return site.sequence.index >= 0; }
  FMHA_DEVICE Range readable() const { return {first_key, mask.columns}; }

  // Under its band: at least one. Rows that see nothing visit a tile past the end.
  //
  // Short splits take turns at the tiles, so that all begin with the last keys: see head_start.cuh.
  // Long ones would gain nothing by that, and neighbouring tiles share the page table's lines.
  template <int kTileKeys>
  FMHA_DEVICE KeyTiles key_tiles() const {
    constexpr int kMostTurns = 128;
    const Range all = tiles_over<kTileKeys>(mask.seen(rows));
    const int past_end = ceil_div(mask.columns, kTileKeys);
    KeyTiles own{all.end - 1 - split, all.begin, splits};
    if (all.size() > kMostTurns * splits) {
      const Range run = all.share(split, splits);
      own = {run.end - 1, run.begin, 1};
    }
    if (!own.has(1)) own = {past_end, past_end, 1};
    return {warp_uniform(own.tile), warp_uniform(own.least), warp_uniform(own.stride)};
  }
};

// What the host says of the works. Equal ones may leave their last round nearly empty. Then only
// the last few places of each head are split, and all whole works go first.
struct Dealing {
  Schedule schedule;
  Schedule whole;
  int whole_works;
  Divisor tile_rows;  // Of each head in a tile.
  Divisor key_splits;

  static Dealing of(Sequences call, int tile_queries) {
    const fmha_problem& problem = call.problem;
    const int tile_rows = tile_queries / problem.packed_heads;
    const int packs = ceil_div(problem.heads, problem.packed_heads);
    const int splits = std::max(problem.key_splits, 1);
    const int tiles = ceil_div(problem.max_queries, tile_rows);
    const int whole =
        problem.split_queries ? tiles - ceil_div(problem.split_queries, tile_rows) : 0;
    Dealing dealing{Schedule::of(call, problem.groups * splits * packs, packs, tiles - whole),
                    Schedule::of(call, problem.groups * packs, packs, whole),
                    problem.batch * problem.groups * packs * whole, tile_rows, splits};
    if (call.buffers.agenda) dealing.schedule.counters = cache::Agenda{call}.summary()->counters;
    return dealing;
  }

  // Of so many that could run at once, those that may have work.
  unsigned workers(Sequences call, unsigned most) const {
    return call.buffers.agenda ? most : std::min(whole_works + schedule.blocks(call.problem), most);
  }

  FMHA_DEVICE int tiles_of(int rows) const { return tile_rows.divide(rows + tile_rows - 1); }
};

// Run by one whole warp of each block.
template <bool kCache>
class Dealer {
  using Tickets = Scheduler</*kMaySpace=*/false>;

  Sequences call_;
  const Dealing& dealing_;
  Tickets tickets_;

 public:
  FMHA_DEVICE Dealer(Sequences call, const Dealing& dealing) : call_(call), dealing_(dealing) {}

  // Valid in lane 0, and counted from the first ticket that no block starts with.
  FMHA_DEVICE int draw() const { return Tickets::draw(dealing_.schedule); }
  FMHA_DEVICE void retire() const { Tickets::retire(dealing_.schedule); }

  // Tiles are laid from the last row back, so a short one comes where a causal mask is cheapest.
  // With `from_first_row` they start at multiples of their size instead.
  FMHA_DEVICE Work work(int ticket, bool from_first_row) {
    if constexpr (kCache) {
      const cache::Agenda agenda{call_};
      const auto place = agenda.find(warp_uniform(ticket));
      if (place.entry < 0) return Work::none();
      const cache::Entry& entry = agenda.entries()[place.entry];
      const int heads = cache::strands_of(call_.problem) * entry.splits;
      const Assignment assignment =
          Tickets::locate(dealing_.schedule, {place.entry, heads, entry.tiles, place.number});
      const int section = packs().divide(assignment.head), group = unsigned(section) / entry.splits;
      Work work =
          tile_of(agenda.sequence_of(place.entry), assignment, section, group, from_first_row);
      work.split = section - group * entry.splits, work.splits = entry.splits;
      work.piece = entry.piece(work.split);
      work.evicts_first = entry.is_flat() && packs() == 1 && agenda.summary()->tall_works > 0;
      work.first_key = entry.readable.begin, work.mask.columns = entry.readable.end;
      return work;
    } else {
      const Assignment assignment = assign(ticket);
      return assignment.sequence < 0 ? Work::none() : describe(assignment, from_first_row);
    }
  }

  // The same in two steps, where the host has divided the call.
  FMHA_DEVICE Assignment assign(int ticket) {
    const bool is_whole = warp_uniform(ticket) < dealing_.whole_works;
    Assignment assignment =
        tickets_.assign(is_whole ? dealing_.whole : dealing_.schedule,
                        is_whole ? ticket : ticket - dealing_.whole_works,
                        [&](int index) { return dealing_.tiles_of(call_.queries(index).length); });
    if (!is_whole) assignment.place += dealing_.whole.tiles;
    return assignment;
  }

  FMHA_DEVICE Work describe(const Assignment& assignment, bool from_first_row) const {
    const Sequence sequence = without_leading_keys(call_, assignment.sequence);
    const bool is_whole = assignment.place < dealing_.whole.tiles;
    const int section = packs().divide(assignment.head);
    const int group = is_whole ? section : dealing_.key_splits.divide(section);
    Work work = tile_of(sequence, assignment, section, group, from_first_row);
    work.splits = is_whole ? 1 : int(dealing_.key_splits);
    work.split = section - group * work.splits;
    work.piece = is_whole ? Pieces::kWhole : Pieces{call_}.of(sequence, work.split);
    return work;
  }

 private:
  // A section is the heads of one group, over one split of its keys.
  FMHA_DEVICE const Divisor& packs() const { return dealing_.schedule.section_heads; }

  FMHA_DEVICE Work tile_of(const Sequence& sequence, const Assignment& assignment, int section,
                           int group, bool from_first_row) const {
    const int length = sequence.queries.length, tile_rows = dealing_.tile_rows;
    const int end =
        (from_first_row ? dealing_.tiles_of(length) * tile_rows : round_up(length, kFragmentRows)) -
        assignment.place * tile_rows;
    const int head = (assignment.head - section * packs()) * call_.problem.packed_heads;
    Work work{{sequence, group, head}, {max(end - tile_rows, 0), min(end, length)}};
    work.mask = BandMask::of(call_.problem, sequence);
    work.position = TilePosition::of(call_, work.site, sequence.queries).down(work.rows.begin);
    return work;
  }
};

}  // namespace fmha::sm90
