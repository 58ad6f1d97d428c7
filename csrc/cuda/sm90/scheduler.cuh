// Deals tiles to persistent blocks, each of which stays on its multiprocessor and works on many.
//
// A block gets its next tile by drawing a ticket: a number from a counter that all blocks share. So
// a block that finishes early takes more. The scheduler maps a ticket to a sequence, a head, and a
// place among that head's tiles. Callers put the longest tile in place 0, and for one head an
// earlier place always has an earlier ticket.
//
// A section is a few heads whose operands fit in the L2 cache together. Tickets go through one
// section at a time, place by place, heads fastest, so neighbouring tickets share operands.
//
// The card should end on short tiles, or it would wait for one long one. So the last sections take
// turns, each dealing a quarter of the tiles that it has left. Turns of single tiles would balance
// better, but part the neighbours.
//
// In a deterministic backward, a tile waits for the place before it, and should start well after
// that one. With `spaced`, all sections form bundles that take turns of single tiles.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>

#include "cuda/common/sequence.cuh"

namespace fmha::sm90 {

struct Assignment {
  int sequence;  // Negative when the work has run out.
  int head;
  int place;
};

// Heads with equally many tiles, and a ticket counted from the first of those.
struct Share {
  int sequence;  // Negative when the work has run out.
  int heads;
  int tiles;
  int ticket;
};

// A block finds its first tile from a cold instruction cache, and a plain division is long.
using Divisor = cutlass::FastDivmod;

struct Schedule {
  uint32_t* counters;  // Tickets drawn, and blocks finished.
  int sequences;
  Divisor batch;
  int heads;
  Divisor section_heads;  // Divides `heads`.
  Divisor run_heads;      // So many go through all sequences before the next do.
  int drain_slots;        // The sections that take turns hold at least this many places.
  int tiles;              // Of each sequence, unless they are ragged.
  bool ragged;
  bool spaced = false;
  int whole_sections = 0;  // So many come first with only their first head. None may take turns.

  static Schedule of(Sequences call, int heads, int section_heads, int tiles) {
    const fmha_problem& problem = call.problem;
    return {call.buffers.counters,
            problem.sequences,
            problem.batch,
            heads,
            section_heads,
            problem.batch_fastest ? section_heads : heads,
            ceil_div(problem.drain_tiles, section_heads),
            tiles,
            call.ragged()};
  }

  // The persistent blocks that have work.
  unsigned blocks(const fmha_problem& problem) const {
    const int64_t most_work = int64_t{problem.sequences} * heads * tiles;
    return std::clamp<int64_t>(most_work, 1, problem.multiprocessors);
  }
};

// Run by one whole warp of each block. Without kMaySpace, it has no code for `spaced`.
template <bool kMaySpace>
class Scheduler {
  // Ragged sequences are searched 32 at a time. Tickets only grow, so the search never goes back.
  int window_sequence_ = 0;
  int window_ticket_ = 0;

 public:
  // Valid in lane 0. The latency is paid only when `assign` reads the ticket.
  FMHA_DEVICE static int draw(const Schedule& schedule) {
    return lane_index() == 0 ? atomicAdd(&schedule.counters[0], 1) : 0;
  }

  // After a block's last draw. The last block to call it leaves both counters zero.
  FMHA_DEVICE static void retire(const Schedule& schedule) {
    if (lane_index() == 0 && atomicInc(&schedule.counters[1], gridDim.x - 1) == gridDim.x - 1) {
      schedule.counters[0] = 0;
    }
  }

  // `count_tiles(sequence)` is asked only about ragged sequences.
  template <class CountTiles>
  FMHA_DEVICE Assignment assign(const Schedule& schedule, int ticket, CountTiles count_tiles) {
    const Share share = schedule.ragged ? find_sequence(schedule, warp_uniform(ticket), count_tiles)
                                        : whole_batch(schedule, warp_uniform(ticket));
    if (share.sequence < 0) return {-1};
    const Assignment found = locate(schedule, share);
    if (schedule.ragged) return found;
    const int runs = schedule.run_heads.divide(found.head), passes = schedule.batch.divide(runs);
    return {runs - passes * schedule.batch, found.head - (runs - passes) * schedule.run_heads,
            found.place};
  }

  FMHA_DEVICE static Assignment locate(const Schedule& schedule, const Share& share) {
    const unsigned tiles = share.tiles, sections = schedule.section_heads.divide(share.heads);
    const unsigned draining = min(ceil_div(schedule.drain_slots, tiles), sections);
    const unsigned slot = schedule.section_heads.divide(share.ticket);  // One place of one section.
    unsigned section = slot / tiles, place = slot % tiles;
    if (kMaySpace && schedule.spaced && draining > 1) {
      // The last bundle also takes the sections that are left over.
      const unsigned first = min(section / draining, sections / draining - 1) * draining;
      const unsigned bundle = sections - first < 2 * draining ? sections - first : draining;
      const unsigned within = slot - first * tiles;
      section = first + within % bundle;
      place = within / bundle;
    } else if (section >= sections - draining) {
      unsigned within = slot - (sections - draining) * tiles, turn;
      for (place = 0; turn = ceil_div(tiles - place, 4), within >= turn * draining; place += turn) {
        within -= turn * draining;
      }
      section = sections - draining + within / turn;
      place += within % turn;
    }
    const int head = share.ticket + (int(section) - int(slot)) * schedule.section_heads;
    return {share.sequence, head, int(place)};
  }

 private:
  // With equal lengths, the batch is more heads of one sequence.
  FMHA_DEVICE static Share whole_batch(const Schedule& schedule, int ticket) {
    const int heads = schedule.batch * schedule.heads;
    ticket += min(ticket, schedule.whole_sections * schedule.tiles) * (schedule.section_heads - 1);
    return {ticket < heads * schedule.tiles ? 0 : -1, heads, schedule.tiles, ticket};
  }

  template <class CountTiles>
  FMHA_DEVICE Share find_sequence(const Schedule& schedule, int ticket, CountTiles count_tiles) {
    for (; window_sequence_ < schedule.sequences; window_sequence_ += kWarpSize) {
      const int own = window_sequence_ + lane_index();
      const int tiles = own < schedule.sequences ? count_tiles(own) : 0;
      const int end = window_ticket_ + running_total(tiles) * schedule.heads;
      const int passed = __popc(__ballot_sync(kAllLanes, end <= ticket));
      if (passed < kWarpSize) {
        const int found_tiles = __shfl_sync(kAllLanes, tiles, passed);
        const int begin = __shfl_sync(kAllLanes, end, passed) - found_tiles * schedule.heads;
        return {window_sequence_ + passed, schedule.heads, found_tiles, ticket - begin};
      }
      window_ticket_ = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return {-1};
  }
};

}  // namespace fmha::sm90
