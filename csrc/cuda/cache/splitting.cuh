// Chooses how far to split the entries of an agenda, by the estimated time of several ways.
//
// A way is a quota: the most steps of the main loop that a work should take. Times count in steps.
#pragma once

#include "cuda/cache/survey.cuh"

namespace fmha::cache {

constexpr int kWays = 16;

// Of the entries, as one way would divide them.
struct Outlook {
  int quota;
  float time;
  float longest_tall;
};

template <class Combine>
FMHA_DEVICE float across_warp(float value, Combine combine) {
  FMHA_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

FMHA_DEVICE float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

FMHA_DEVICE float warp_max(float value) {
  return across_warp(value, [](float a, float b) { return fmaxf(a, b); });
}

class Splitting {
  static constexpr int kNoSplits = INT32_MAX, kForcedSplits = 0;  // In place of a quota.
  static constexpr int kLeastQuota = 2, kMostSplits = 128;
  static constexpr float kWorkSteps = 1.f;  // To begin and to end one.
  // Works are dealt in any order of length, so the card drains for this share of the longest.
  static constexpr float kDrain = 0.4f;

  const PlanningParams& params_;
  const Entry* entries_;
  int count_;

 public:
  FMHA_DEVICE explicit Splitting(const PlanningParams& params)
      : params_(params),
        entries_(Agenda{params.call()}.entries()),
        count_(Agenda{params.call()}.count()) {}

  // With a forced count, this follows from the entry alone, and so do the bits of its result.
  FMHA_DEVICE int splits(const Entry& entry, int quota) const {
    const int wanted = quota == kForcedSplits ? params_.problem.key_splits
                                              : min(ceil_div(entry.most_steps, quota), kMostSplits);
    return clamp(wanted, 1, entry.most_steps);
  }

  FMHA_DEVICE static bool has_pieces(const Entry& entry, int index, int splits) {
    return entry.tiles > 0 && (splits > 1 || entry.shares || index == kPrefix);
  }

  // For a whole warp. Way 0 splits nothing, and always has room.
  FMHA_DEVICE Outlook outlook(int way) const {
    const bool is_forced = params_.problem.key_splits > 0;
    Outlook found = estimate(way == 0 ? kNoSplits : is_forced ? kForcedSplits : quota(way));
    if (way == 0) found.time = fminf(is_forced ? kInfinity : found.time, 0x1p100f);
    return found;
  }

 private:
  // A quota a little over an equal share, or over a whole fraction of it, fills whole rounds.
  FMHA_DEVICE int quota(int way) const {
    float steps = 0.f;
    for (int i = lane_index(); i < count_; i += kWarpSize) {
      steps += float(entries_[i].tiles) * entries_[i].mean_steps;
    }
    const float share = warp_sum(steps) * strands_of(params_.problem) / params_.tiling.workers;
    constexpr int kOneRound = 7;  // The ways that try for that.
    const float rounds = way <= kOneRound ? 1.f : (way - kOneRound + 3) / 2;
    const float margin = way <= kOneRound ? fast_exp2(-0.8f * (way - 1)) : way % 2 ? 0.04f : 0.14f;
    return max(int(fminf(share / rounds * (1.f + margin), 0x1p30f)) + 1, kLeastQuota);
  }

  FMHA_DEVICE Outlook estimate(int quota) const {
    const fmha_problem& problem = params_.problem;
    const float workers = params_.tiling.workers, strands = strands_of(problem);
    float works = 0.f, steps = 0.f, tiles_read = 0.f, piece_rows = 0.f, longest[2] = {};
    for (int i = lane_index(); i < count_; i += kWarpSize) {
      const Entry& entry = entries_[i];
      if (entry.tiles == 0) continue;
      const int own = splits(entry, quota);
      works += entry.tiles * strands * own;
      steps += entry.tiles * strands * (entry.mean_steps + own * kWorkSteps);
      tiles_read += entry.most_steps * problem.groups;
      piece_rows += has_pieces(entry, i, own) ? float(own) * entry.sequence.queries.length : 0.f;
      const float length = ceil_div(entry.most_steps, own) + kWorkSteps;
      longest[0] = fmaxf(longest[0], length);
      longest[1] = fmaxf(longest[1], entry.is_flat() ? 0.f : length);
    }
    works = warp_sum(works), steps = warp_sum(steps), piece_rows = warp_sum(piece_rows);
    const float most = warp_max(longest[0]), longest_tall = warp_max(longest[1]);

    // Equal works end together after a whole round. Unequal ones fill each other's gaps.
    const float mean = steps / fmaxf(works, 1.f);
    const float unevenness = fminf(2.f * (most / fmaxf(mean, 1.f) - 1.f), 1.f);
    const float in_rounds = ceilf(works / workers) * mean, filled = steps / workers + kDrain * most;
    const float busy =
        works <= workers ? most : fmaxf(in_rounds + unevenness * (filled - in_rounds), most);
    const float tile_time = problem.memory_steps / workers;
    const float memory = warp_sum(tiles_read) * tile_time;
    // Pieces are written and read again, mostly in the L2 cache: as long as one read from memory.
    const float piece_tiles = piece_rows * Pieces{params_.call()}.heads() * 2 * problem.value_dim /
                              (params_.tiling.keys * (problem.key_dim + problem.value_dim));
    const float overlapped = cbrtf(busy * busy * busy + memory * memory * memory);
    // These sums are exact up to 2^24, and so many works are never worth splitting.
    const bool has_room = works <= params_.tiling.most_works && piece_rows <= problem.piece_rows;
    return {quota, has_room ? overlapped + piece_tiles * tile_time : kInfinity, longest_tall};
  }
};

}  // namespace fmha::cache
