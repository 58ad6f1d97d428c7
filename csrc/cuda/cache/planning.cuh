// Writes the agenda of a forward over a cache, in one block.
//
// The card waits for it, and its time is that of its longest chain of instructions. So whatever is
// only an estimate is worked out in floats, whose division is quick.
#pragma once

#include <utility>

#include "cuda/cache/splitting.cuh"

namespace fmha::cache {

constexpr int kPlanningThreads = kWays * kWarpSize;

// What the entries add up to, one after another.
constexpr int kPieceRows = kNumbered, kTallies = kNumbered + 1;

struct PlanningShared {
  Outlook outlooks[kWays];
  int warp_totals[kWays][kTallies];
};

class Planner {
  // Tall works are all dealt by this many of their own lengths before the end.
  static constexpr float kTallLead = 1.5f;

  const PlanningParams& params_;
  const Agenda agenda_;
  PlanningShared& shared_;
  const int warp_ = threadIdx.x / kWarpSize;
  bool is_surveyed_ = false;

 public:
  FMHA_DEVICE Planner(const PlanningParams& params, PlanningShared& shared)
      : params_(params), agenda_{params.call()}, shared_(shared) {}

  // The hint of a shared prefix is nearly always true, so the first plan does not wait for the
  // survey that checks it.
  FMHA_DEVICE void run() {
    FMHA_NO_UNROLL
    for (;; is_surveyed_ = true) {
      write();
      if (params_.prefix_keys == 0 || is_surveyed_ || !is_refuted()) return;
    }
  }

 private:
  FMHA_DEVICE void write() {
    const Sequence prefix = find_prefix();
    FMHA_NO_UNROLL
    for (int i = threadIdx.x; i < agenda_.count(); i += kPlanningThreads) {
      agenda_.entries()[i] = counted(i == kPrefix ? Entry{prefix, {0, params_.prefix_keys}}
                                                  : entry_of(i - 1, prefix.queries.length > 0));
    }
    __syncthreads();
    const Outlook own = Splitting(params_).outlook(warp_);
    if (lane_index() == 0) shared_.outlooks[warp_] = own;
    __syncthreads();
    // Times are not negative, so their bits compare as they do. The last bits name the way.
    const int way = lane_index() % kWays;
    const int ranked = __float_as_int(shared_.outlooks[way].time) / kWays * kWays + way;
    number(shared_.outlooks[__reduce_min_sync(kAllLanes, ranked) % kWays]);
  }

  FMHA_DEVICE bool is_refuted() const {
    wait_for_previous_kernel();
    bool found = false;
    FMHA_NO_UNROLL
    for (int i = threadIdx.x; i < params_.problem.sequences; i += kPlanningThreads) {
      found |= refutes(i);
    }
    return __syncthreads_or(found);
  }

  // The L1 cache may hold a line of the verdicts from before the survey.
  FMHA_DEVICE bool refutes(int index) const {
    return static_cast<const volatile Verdict&>(agenda_.verdicts()[index]).refutes_prefix;
  }

  FMHA_DEVICE bool shares(const Sequence& sequence) const {
    return params_.could_share(sequence) && !(is_surveyed_ && refutes(sequence.index));
  }

  // For a whole warp. Its queries are the rows from the first sharer's to the last's: none, unless
  // those take fewer tiles than the sharers would apart.
  FMHA_DEVICE Sequence find_prefix() const {
    if (params_.prefix_keys == 0) return {};
    int sharers = 0, rows = 0, source = 0, begin = INT32_MAX, end = 0;
    FMHA_NO_UNROLL
    for (int i = lane_index(); i < params_.problem.sequences; i += kWarpSize) {
      const Sequence sequence = params_.sequence(i);
      if (!shares(sequence)) continue;
      const Span own = sequence.queries;
      ++sharers, rows += own.length, source = i;
      begin = min(begin, own.start), end = max(end, own.start + own.length);
    }
    begin = __reduce_min_sync(kAllLanes, begin), end = __reduce_max_sync(kAllLanes, end);
    sharers = __reduce_add_sync(kAllLanes, sharers), rows = __reduce_add_sync(kAllLanes, rows);
    source = __reduce_max_sync(kAllLanes, source);
    // Next to a broken sequence, others may overlap, and their pieces would have no room.
    const int span = end - begin;
    if (sharers < 2 || rows > span || span > (sharers - 1) * params_.tiling.rows) return {};
    // With so many keys, a causal band shows the readable ones to every row.
    return {source, 0, {begin, span}, {0, params_.prefix_keys + span}};
  }

  FMHA_DEVICE Entry entry_of(int index, bool has_prefix) const {
    Entry entry{params_.sequence(index)};
    Sequence& sequence = entry.sequence;
    entry.shares = has_prefix && shares(sequence);
    const int skipped =
        entry.shares ? params_.prefix_keys
                     : min(keys_in_band(params_.problem, sequence).begin, sequence.keys.length);
    sequence.drop_first_keys(skipped);
    const auto [first, length] = sequence.keys;
    // Keys that lie within one aligned run need no alignment, and could not be cut on both sides.
    const int misaligned = unsigned(first) % params_.tiling.alignment;
    const int lead = misaligned + length > params_.tiling.alignment ? misaligned : 0;
    sequence.drop_first_keys(-lead);
    entry.readable = {lead, lead + length};
    return entry;
  }

  FMHA_DEVICE Entry counted(Entry entry) const {
    const Tiling& tiling = params_.tiling;
    const BandMask band = BandMask::of(params_.problem, entry.sequence);
    const int queries = entry.sequence.queries.length, rows = min(queries, tiling.rows);
    const auto steps_from = [&](int row) {
      const Range seen = intersect(band.seen({row, row + rows}), entry.readable);
      return fmaxf(rounded_up(__fdividef(seen.size(), tiling.keys)), 1.f);
    };
    entry.tiles = ceil_div(queries, tiling.rows);
    entry.mean_steps = steps_from((queries - rows) / 2);
    entry.most_steps = fmaxf(steps_from(queries - rows), entry.mean_steps);
    return entry;
  }

  // Splits the entries, and gives out their tickets and pieces.
  FMHA_DEVICE void number(const Outlook& outlook) {
    const Splitting splitting(params_);
    int totals[kTallies] = {};
    FMHA_NO_UNROLL
    for (int first = 0; first < agenda_.count(); first += kPlanningThreads) {
      const int index = first + threadIdx.x;
      const bool exists = index < agenda_.count();
      Entry& entry = agenda_.entries()[exists ? index : kPrefix];
      int own[kTallies] = {}, ends[kTallies];
      if (exists) {
        const int splits = entry.splits = splitting.splits(entry, outlook.per_step);
        const int works = entry.tiles * strands_of(params_.problem) * splits;
        const int rows = splitting.has_pieces(entry, index, splits) * entry.sequence.queries.length;
        own[kTallWorks] = entry.is_flat() ? 0 : works;
        own[kFlatWorks] = entry.is_flat() ? works : 0;
        own[kPieceRows] = rows * splits;
        own[kMergedRows] = index == kPrefix ? 0 : rows;
      }
      add_up(own, ends, totals);
      if (!exists) continue;
      FMHA_UNROLL
      for (int kind = 0; kind < kNumbered; ++kind) agenda_.ends(kind)[index] = ends[kind];
      entry.first_piece = own[kPieceRows] ? ends[kPieceRows] - own[kPieceRows] : Pieces::kWhole;
    }
    if (threadIdx.x > 0) return;
    const float among_tall =
        fmaxf(1.f - __fdividef(kTallLead * outlook.longest_tall, outlook.time), 0.f);
    const float mixed = totals[kTallWorks] + among_tall * totals[kFlatWorks];
    // Rounded up, so that the tall works cannot outlast the tickets.
    const float share = fminf(__fdividef(totals[kTallWorks], fmaxf(mixed, 1.f)) * 1.001f, 1.f);
    *agenda_.summary() = {{},
                          totals[kTallWorks],
                          totals[kFlatWorks],
                          uint32_t(share * 0x1p31f) + (share < 1.f),
                          totals[kMergedRows]};
  }

  // For the whole block. `ends` count each thread's own, the earlier threads', and `totals` so far.
  FMHA_DEVICE void add_up(const int (&own)[kTallies], int (&ends)[kTallies],
                          int (&totals)[kTallies]) {
    FMHA_UNROLL
    for (int i = 0; i < kTallies; ++i) {
      ends[i] = running_total(own[i]);
      if (lane_index() == kWarpSize - 1) shared_.warp_totals[warp_][i] = ends[i];
      ends[i] += totals[i];
    }
    __syncthreads();
    FMHA_UNROLL
    for (int i = 0; i < kTallies; ++i) {
      const int total = lane_index() < kWays ? shared_.warp_totals[lane_index()][i] : 0;
      ends[i] += __reduce_add_sync(kAllLanes, lane_index() < warp_ ? total : 0);
      totals[i] += __reduce_add_sync(kAllLanes, total);
    }
    __syncthreads();
  }
};

// The first block plans, if any does. Each of the others surveys a sequence.
template <bool kPlans>
__global__ void __launch_bounds__(kPlanningThreads, 2)
    attention_plan(const __grid_constant__ PlanningParams params) {
  extern __shared__ __align__(16) char planning_shared[];
  // Whatever starts beside this kernel may read the call's inputs at once.
  if (!kPlans || params.prefix_keys == 0) wait_for_previous_kernel();
  let_next_kernel_start();
  if (kPlans && blockIdx.x == 0) {
    Planner(params, *reinterpret_cast<PlanningShared*>(planning_shared)).run();
  } else {
    survey<kPlanningThreads, !kPlans>(params, blockIdx.x - kPlans);
  }
}

// The planner needs the survey only to learn who shares a prefix.
template <bool kOverlaps>
Error plan(Sequences call, const Tiling& tiling, cudaStream_t stream) {
  const int prefix_keys = call.problem.shared_prefix / tiling.keys * tiling.keys;
  const PlanningParams params{call.problem, call.buffers, tiling, prefix_keys};
  unsigned unsurveyed = call.buffers.pages ? call.problem.sequences : 0;
  if (prefix_keys > 0) {
    FMHA_TRY(launch(attention_plan<false>, params,
                    {std::exchange(unsurveyed, 0), kPlanningThreads, 0, kOverlaps}, stream));
  }
  return launch(attention_plan<true>, params,
                {1 + unsurveyed, kPlanningThreads, sizeof(PlanningShared), kOverlaps}, stream);
}

}  // namespace fmha::cache
