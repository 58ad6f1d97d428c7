// The tiles of the bias's gradient, and the tiles of scores that each is the sum of.
#pragma once

#include <algorithm>
#include <climits>

#include "cuda/common/entry.cuh"
#include "cuda/common/sparse_mask.cuh"

namespace fmha::bias_grad {

enum Axis { kKeyAxis, kQueryAxis, kHeadAxis, kGroupAxis, kSequenceAxis, kAxes };

// Along each axis, a tile of scores has one coordinate from its work and one from its step. One of
// the two counts is 1: the gradient either keeps an axis or is summed over it.
struct Counts {
  int along[kAxes];

  FMHA_HOST_DEVICE int64_t total() const {
    int64_t product = 1;
    FMHA_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) product *= along[axis];
    return product;
  }

  // Adds the digits of `index` to `coordinates`, and returns what is left of it.
  FMHA_DEVICE unsigned add_digits(unsigned index, int (&coordinates)[kAxes]) const {
    FMHA_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (along[axis] == 1) continue;
      coordinates[axis] += index % along[axis];
      index /= along[axis];
    }
    return index;
  }
};

FMHA_HOST_DEVICE bool is_summed(const fmha_problem& problem, Axis axis) {
  return problem.grad_bias_summed >> axis & 1;
}

// One tile of the gradient, or one split's share of it.
struct Work {
  int origin[kAxes];
  int split;
  Range steps;
};

// A tile of scores.
struct Step {
  Site site;
  int query;
  int key;
};

template <int kQueries, int kKeys>
struct Schedule {
  Counts tiles;
  Counts steps;
  int steps_per_split;
  unsigned works;

  Error plan(const fmha_problem& problem) {
    const int counts[] = {std::max(ceil_div(problem.max_keys, kKeys), 1),
                          std::max(ceil_div(problem.max_queries, kQueries), 1), problem.heads,
                          problem.groups, problem.sequences};
    for (int axis = 0; axis < kAxes; ++axis) {
      const bool summed = is_summed(problem, Axis(axis));
      tiles.along[axis] = summed ? 1 : counts[axis];
      steps.along[axis] = summed ? counts[axis] : 1;
    }
    const int64_t total = tiles.total() * problem.grad_bias_splits;
    if (std::max(total, steps.total()) > INT_MAX / 2) {
      return fail("the bias's gradient has more than %d tiles", INT_MAX / 2);
    }
    works = total;
    steps_per_split = ceil_div(steps.total(), problem.grad_bias_splits);
    return nullptr;
  }

  FMHA_DEVICE Work work(unsigned index) const {
    Work work{};
    work.split = tiles.add_digits(index, work.origin);
    const int first = work.split * steps_per_split;
    work.steps = {first, min(int(steps.total()), first + steps_per_split)};
    return work;
  }

  FMHA_DEVICE Step step(Sequences call, Work work, int index) const {
    int (&at)[kAxes] = work.origin;
    steps.add_digits(index, at);
    return {{call[at[kSequenceAxis]], at[kGroupAxis], at[kHeadAxis]},
            at[kQueryAxis] * kQueries,
            at[kKeyAxis] * kKeys};
  }

  // Its TileKind flags. The band can only take kSomeVisible away.
  FMHA_DEVICE static uint32_t kind(Sequences call, const Step& step) {
    const Sequence& sequence = step.site.sequence;
    const Range queries{step.query, min(step.query + kQueries, sequence.queries.length)};
    const Range keys{step.key, min(step.key + kKeys, sequence.keys.length)};
    const Range seen = BandMask::of(call.problem, sequence).seen(queries);
    if (queries.empty() || intersect(seen, keys).empty()) return 0;
    return SparseMask{call, step.site}.kind<kQueries, kKeys>(queries, keys);
  }
};

}  // namespace fmha::bias_grad
