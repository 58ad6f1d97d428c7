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

#include "cuda/common/base.cuh"

namespace fmha::sm90 {

struct Assignment {
  int sequence;  // Negative when the work has run out.
  int head;
  int place;
};

struct Schedule {
  uint32_t* counters;  // Tickets drawn, and blocks finished.
  int sequences;
  int heads;
  int section_heads;  // Divides `heads`.
  int drain_tiles;    // The sections that take turns hold at least this many.
  int tiles;          // Of each sequence, unless they are ragged.
  bool ragged;
  bool batch_fastest;  // One section of heads goes through all sequences before the next.
  bool spaced = false;
  int whole_sections = 0;  // So many come first with only their first head. None may take turns.
};

// Run by one whole warp of each block.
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
    ticket = warp_uniform(ticket);
    if (!schedule.ragged) {
      // Equal lengths: the batch is more heads of one sequence.
      const int heads = schedule.sequences * schedule.heads;
      ticket +=
          min(ticket, schedule.whole_sections * schedule.tiles) * (schedule.section_heads - 1);
      if (ticket >= heads * schedule.tiles) return {-1};
      const Assignment flat = locate(schedule, ticket, heads, schedule.tiles);
      const unsigned run = schedule.batch_fastest ? schedule.section_heads : schedule.heads;
      const unsigned runs = flat.head / run, passes = runs / schedule.sequences;
      return {static_cast<int>(runs - passes * schedule.sequences),
              static_cast<int>(flat.head - (runs - passes) * run), flat.place};
    }
    for (; window_sequence_ < schedule.sequences; window_sequence_ += kWarpSize) {
      const int own = window_sequence_ + lane_index();
      const int tiles = own < schedule.sequences ? count_tiles(own) : 0;
      const int end = window_ticket_ + running_total(tiles) * schedule.heads;
      const int passed = __popc(__ballot_sync(kAllLanes, end <= ticket));
      if (passed < kWarpSize) {
        const int found_tiles = __shfl_sync(kAllLanes, tiles, passed);
        const int begin = __shfl_sync(kAllLanes, end, passed) - found_tiles * schedule.heads;
        const Assignment found = locate(schedule, ticket - begin, schedule.heads, found_tiles);
        return {window_sequence_ + passed, found.head, found.place};
      }
      window_ticket_ = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return {-1};
  }

 private:
  FMHA_DEVICE static Assignment locate(const Schedule& schedule, unsigned ticket, unsigned heads,
                                       unsigned tiles) {
    const unsigned size = schedule.section_heads, sections = heads / size;
    const unsigned draining = min(ceil_div(schedule.drain_tiles, size * tiles), sections);
    const unsigned slot = ticket / size;  // One place of one section.
    unsigned section = slot / tiles, place = slot % tiles;
    if (schedule.spaced && draining > 1) {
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
    return {0, static_cast<int>(section * size + ticket % size), static_cast<int>(place)};
  }

  FMHA_DEVICE static int running_total(int value) {
    FMHA_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += before;
    }
    return value;
  }
};

}  // namespace fmha::sm90
