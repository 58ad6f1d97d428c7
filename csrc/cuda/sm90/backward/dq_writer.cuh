// The warp that takes one warpgroup's halves of dQ to the workspace.
//
// The first tile of keys sets the pace of all, and this warp gets a small share of shared memory's
// bandwidth. So its lanes work out 32 steps at once, and then deliver one each in turn.
#pragma once

#include "cuda/sm90/backward/layout.cuh"

namespace fmha::sm90::backward {

template <class C>
class DqWriter : WorkReceiver<C> {
  using WorkReceiver<C>::shared, WorkReceiver<C>::work;

  const Params<C>& params_;
  const int half_;
  Cursor<C::DqSink::kStages> at_;

 public:
  FMHA_DEVICE DqWriter(const Params<C>& params, Shared<C>& shared, int half)
      : WorkReceiver<C>{shared}, params_(params), half_(half) {}

  FMHA_DEVICE void run() {
    for (; this->receive(); this->advance()) {
      this->release_keys();
      const Steps<C> steps(params_.call(), work());
      FMHA_NO_UNROLL
      for (int first = 0; first < steps.count(); first += kWarpSize) write(steps, first);
    }
  }

 private:
  FMHA_DEVICE void write(const Steps<C>& steps, int first) {
    const fmha_problem& problem = params_.problem;
    const Step step = steps.at(min(first + lane_index(), steps.count() - 1));
    uint32_t pending =
        __ballot_sync(kAllLanes, first + lane_index() < steps.count() && steps.is_live(step));
    const int predecessor = find_predecessors(steps, first, step, pending);
    const int query = step.query_tile * C::kTileQueries;
    const DqTurn turn{params_.workspace.dq_half(step.site(work()).lse_index(problem, query), half_),
                      &params_.workspace.progress[step.workspace_tile(problem, work())][half_],
                      work().site.sequence.queries.length - query - C::Dq::first_row(half_),
                      predecessor};
    const int key_tile = work().key_tile;

    uint32_t ready = 0;
    FMHA_NO_UNROLL
    for (; pending != 0; pending &= pending - 1, at_.advance()) {
      const int lane = __ffs(pending) - 1;
      while (!(ready >> lane & 1)) {
        const bool is_known = (ready | ~pending) >> lane_index() & 1;
        ready = __ballot_sync(kAllLanes, is_known || turn.has_come(problem.deterministic));
      }
      if (lane_index() == lane) {
        const bool reports = turn.first() || problem.deterministic;
        shared.dq[half_].deliver(at_, turn, reports);
        if (reports) turn.report(key_tile);
      }
      __syncwarp();
    }
  }

  // That of the lane's own step.
  FMHA_DEVICE int find_predecessors(const Steps<C>& steps, int first, const Step& own,
                                    uint32_t live) const {
    if (C::kSparse && C::Scratch::starts_zeroed(params_.call())) return DqTurn::kZeros;
    if (!C::kSparse || !SparseMask::present(params_.buffers)) return steps.previous_in_band(own);
    int found = DqTurn::kNone;
    FMHA_NO_UNROLL
    for (; live != 0; live &= live - 1) {
      const int lane = __ffs(live) - 1, previous = steps.previous_live(steps.at(first + lane));
      if (lane_index() == lane) found = previous;
    }
    return found;
  }
};

}  // namespace fmha::sm90::backward
