// Chooses how far to split the entries of an agenda, by the estimated time of several ways.
//
// A way is a quota: the most steps of the main loop that a work should take. Times count in steps.
#pragma once

#include "cuda/cache/survey.cuh"

namespace fmha::cache {

constexpr int kWays = 16;

// Of the entries, as one way would divide them.
struct Outlook {
  float per_step;  // Splits, which is one over the quota.
  float time;
  float longest_tall;
};

FMHA_DEVICE float warp_sum(float value) {
  FMHA_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Of values that are not negative.
FMHA_DEVICE float warp_max(float value) {
  return __int_as_float(__reduce_max_sync(kAllLanes, __float_as_int(value)));
}

// A quotient that should be whole may be a little above that.
FMHA_DEVICE float rounded_up(float quotient) { return ceilf(quotient * (1.f - 0x1p-20f)); }

class Splitting {
  static constexpr float kForced = -1.f;  // In place of the splits for a step.
  static constexpr float kLeastQuota = 2.f, kMostSplits = 128.f;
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
  FMHA_DEVICE float splits(const Entry& entry, float per_step) const {
    const float wanted = per_step == kForced
                             ? params_.problem.key_splits
                             : fminf(rounded_up(entry.most_steps * per_step), kMostSplits);
    return fmaxf(fminf(wanted, entry.most_steps), 1.f);
  }

  FMHA_DEVICE static bool has_pieces(const Entry& entry, int index, float splits) {
    return entry.tiles > 0 && (splits > 1 || entry.shares || index == kPrefix);
  }

  // For a whole warp. Way 0 splits nothing, and always has room.
  FMHA_DEVICE Outlook outlook(int way) const {
    const bool is_forced = params_.problem.key_splits > 0;
    Outlook found = estimate(way == 0 ? 0.f : is_forced ? kForced : __fdividef(1.f, quota(way)));
    if (way == 0) found.time = fminf(is_forced ? kInfinity : found.time, 0x1p100f);
    return found;
  }

 private:
  // A quota a little over an equal share, or over a whole fraction of it, fills whole rounds.
  FMHA_DEVICE float quota(int way) const {
    float steps = 0.f;
    FMHA_NO_UNROLL
    for (int i = lane_index(); i < count_; i += kWarpSize) {
      steps += float(entries_[i].tiles) * entries_[i].mean_steps;
    }
    const float share =
        __fdividef(warp_sum(steps) * strands_of(params_.problem), params_.tiling.workers);
    constexpr int kOneRound = 7;  // The ways that try for that.
    const float rounds = way <= kOneRound ? 1.f : (way - kOneRound + 3) / 2;
    const float margin = way <= kOneRound ? fast_exp2(-0.8f * (way - 1)) : way % 2 ? 0.04f : 0.14f;
    return fmaxf(floorf(__fdividef(share, rounds) * (1.f + margin)) + 1.f, kLeastQuota);
  }

  FMHA_DEVICE Outlook estimate(float per_step) const {
    const fmha_problem& problem = params_.problem;
    const float workers = params_.tiling.workers, strands = strands_of(problem);
    float works = 0.f, steps = 0.f, tiles_read = 0.f, piece_rows = 0.f, longest[2] = {};
    FMHA_NO_UNROLL
    for (int i = lane_index(); i < count_; i += kWarpSize) {
      const Entry& entry = entries_[i];
      if (entry.tiles == 0) continue;
      const float own = splits(entry, per_step), work_steps = params_.tiling.work_steps;
      works += entry.tiles * strands * own;
      steps += entry.tiles * strands * (entry.mean_steps + own * work_steps);
      tiles_read += entry.most_steps * problem.groups;
      piece_rows += has_pieces(entry, i, own) ? own * entry.sequence.queries.length : 0.f;
      const float length = rounded_up(__fdividef(entry.most_steps, own)) + work_steps;
      longest[0] = fmaxf(longest[0], length);
      longest[1] = fmaxf(longest[1], entry.is_flat() ? 0.f : length);
    }
    works = warp_sum(works), steps = warp_sum(steps), piece_rows = warp_sum(piece_rows);
    const float most = warp_max(longest[0]), longest_tall = warp_max(longest[1]);

    // Equal works end together after a whole round. Unequal ones fill each other's gaps.
    const float mean = fmaxf(__fdividef(steps, fmaxf(works, 1.f)), 1.f);
    const float unevenness = fminf(2.f * (__fdividef(most, mean) - 1.f), 1.f);
    const float per_worker = __fdividef(1.f, workers);
    const float in_rounds = rounded_up(works * per_worker) * mean;
    const float filled = steps * per_worker + kDrain * most;
    const float busy =
        works <= workers ? most : fmaxf(in_rounds + unevenness * (filled - in_rounds), most);
    const float tile_time = problem.memory_steps * per_worker;
    const float memory = warp_sum(tiles_read) * tile_time;
    const float overlapped =
        fast_exp2(__log2f(busy * busy * busy + memory * memory * memory) * (1.f / 3));
    // Pieces are written and read again, in elements of twice the size.
    const float piece_tiles =
        __fdividef(piece_rows * Pieces{params_.call()}.heads() * 4 * problem.value_dim,
                   params_.tiling.keys * params_.tiling.columns);
    // These sums are exact up to 2^24, and so many works are never worth splitting.
    const bool has_room = works <= params_.tiling.most_works && piece_rows <= problem.piece_rows;
    return {per_step, has_room ? overlapped + piece_tiles * tile_time : kInfinity, longest_tall};
  }
};

}  // namespace fmha::cache
