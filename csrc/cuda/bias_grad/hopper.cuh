// The gradient of a bias on TMA and wgmma, for the common case: an aligned 16-bit bias with a value
// for each score, batched sequences and small heads. It adds up as kernel.cuh does.
//
// One persistent block runs on each multiprocessor. Its warpgroups do not wait for each other, so
// the products of one run under the exponentials of the others.
#pragma once

#include "cuda/bias_grad/output.cuh"
#include "cuda/bias_grad/shares.cuh"
#include "cuda/sm90/key_mask.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmha::bias_grad::hopper {

using namespace sm90;

template <class Variant>
struct Config : Variant {
  static constexpr bool kSparse = true;
  static constexpr int kWarps = Variant::kTileQueries / kFragmentRows;  // Of the consumers.
  static constexpr int kThreads = kWarps * kWarpSize + kWarpgroupThreads;
  static constexpr int kProducerRegisters = kWarps == 8 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarps == 8 ? 232 : 160;
  static constexpr int kParts = Variant::kTileKeys / Variant::kPartKeys;
  // A step is read until the one after it is released.
  static constexpr int kSlots = Variant::kStages + 1;

  using Grid = sm80::WarpGrid<Variant::kTileQueries, Variant::kPartKeys, kWarps, kWarps>;
  using QueryTile = HeadTile<Variant::kTileQueries, Variant::kChunk>;
  using KeyTile = HeadTile<Variant::kTileKeys, Variant::kChunk>;
  using BiasTile = SharedTile<Variant::kTileQueries, Variant::kPartKeys>;
};

template <class C>
struct Params {
  TensorMap<typename C::QueryTile> q, grad_out;
  TensorMap<typename C::KeyTile> k, v;
  TensorMap<typename C::BiasTile> bias;
  fmha_problem problem;
  fmha_buffers buffers;
  Schedule<C::kTileQueries, C::kTileKeys> schedule;

  FMHA_DEVICE Sequences call() const { return {problem, buffers}; }
};

enum StepFlags { kLast = 1, kPartial = 2, kMasked = 4, kByKeyMask = 8 };

// A work without a visible score posts one step that has no rows.
template <class C>
struct PostedStep : Step {
  int rows;
  int flags;
  KeyMask<C::kPartKeys> key_masks[C::kParts];  // With kByKeyMask.
};

template <class C>
struct Shared {
  typename C::QueryTile q[C::kStages], grad_out[C::kStages];
  typename C::KeyTile k[C::kStages], v[C::kStages];
  typename C::BiasTile bias[C::kParts];
  RowTerms terms[C::kStages][C::kTileQueries];
  PostedStep<C> steps[C::kSlots];
  Pipeline<C::kStages> inputs;
  Pipeline<1> biases;
};

template <class C>
class Producer {
  const Params<C>& params_;
  Shared<C>& shared_;
  Cursor<C::kStages> input_at_;
  Cursor<C::kSlots> slot_at_;
  Cursor<1> bias_at_;

 public:
  FMHA_DEVICE Producer(const Params<C>& params, Shared<C>& shared)
      : params_(params), shared_(shared) {}

  FMHA_DEVICE void run() {
    const auto& schedule = params_.schedule;
    for (unsigned index = blockIdx.x; index < schedule.works; index += gridDim.x) {
      const Work work = schedule.work(index);
      const auto step_at = [&](int i) { return schedule.step(call(), work, work.steps.begin + i); };
      const auto kind_at = [&](int i) { return schedule.kind(call(), step_at(i)); };
      LiveTiles live(work.steps.end - work.steps.begin);
      bool first = true;
      LiveTiles::Tile tile = live.next(kind_at);
      FMHA_NO_UNROLL
      do {
        const LiveTiles::Tile own = tile;
        tile = live.next(kind_at);
        const PostedStep<C>& step = load_inputs(step_at(max(own.index, 0)), own, tile.index < 0);
        // After the first inputs, since its buffer is free only when the previous work has ended.
        if (first) load_bias(step);
        first = false;
      } while (tile.index >= 0);
    }
  }

 private:
  FMHA_DEVICE Sequences call() const { return params_.call(); }

  FMHA_DEVICE TilePosition bias_position(const Step& step, int part) const {
    return TilePosition::of_bias(step.site, step.query, step.key + part * C::kPartKeys);
  }

  FMHA_DEVICE const PostedStep<C>& load_inputs(const Step& step, LiveTiles::Tile tile, bool last) {
    const Site& site = step.site;
    const BandMask band = BandMask::of(params_.problem, site.sequence);
    const int last_row = step.query + C::kTileQueries - kFragmentRows;
    const Range clear =
        intersect(band.unmasked<C::kTileKeys>(step.query), band.unmasked<C::kTileKeys>(last_row));
    const bool by_key_mask = tile.partial && KeyMask<C::kPartKeys>::present(call());
    const bool partial = tile.partial && !by_key_mask;
    const int flags = last * kLast + partial * kPartial + by_key_mask * kByKeyMask +
                      (partial || !clear.contains(step.key)) * kMasked;
    const int rows =
        tile.index < 0 ? 0 : min(params_.problem.queries - step.query, C::kTileQueries);
    const int term_bytes = rows * sizeof(RowTerms);
    constexpr int kTileBytes = 2 * (C::QueryTile::kBytes + C::KeyTile::kBytes);

    PostedStep<C> posted{step, rows, flags};
    FMHA_UNROLL
    for (int part = 0; part < C::kParts; ++part) {
      if (!by_key_mask) continue;
      posted.key_masks[part] =
          KeyMask<C::kPartKeys>::of(call(), site, step.key + part * C::kPartKeys);
    }

    PostedStep<C>& slot = shared_.steps[slot_at_.stage()];
    slot_at_.advance();
    shared_.inputs.produce(
        input_at_, rows == 0 ? 0 : kTileBytes + term_bytes, [&](int) { slot = posted; },
        [&](int stage, uint64_t* barrier) {
          if (rows == 0) return;
          const TilePosition queries{step.query, site.head, site.group, site.sequence.batch};
          const TilePosition keys = TilePosition::of_keys(call(), site).down(step.key);
          params_.q.load(shared_.q[stage], queries, barrier);
          params_.k.load(shared_.k[stage], keys, barrier);
          params_.grad_out.load(shared_.grad_out[stage], queries, barrier);
          params_.v.load(shared_.v[stage], keys, barrier);
          cute::SM90_BULK_COPY_G2S::copy(sm80::row_terms_of(call(), site) + step.query, barrier,
                                         shared_.terms[stage], term_bytes);
        });
    __syncwarp();
    return slot;
  }

  FMHA_DEVICE void load_bias(const PostedStep<C>& step) {
    const int parts = step.rows == 0 ? 0 : C::kParts;
    if (cute::elect_one_sync()) {
      for (int part = 0; part < parts; ++part) params_.bias.prefetch(bias_position(step, part));
    }
    shared_.biases.produce(bias_at_, parts * C::BiasTile::kBytes, [&](int, uint64_t* barrier) {
      for (int part = 0; part < parts; ++part) {
        params_.bias.load(shared_.bias[part], bias_position(step, part), barrier,
                          CacheHint::EVICT_FIRST);
      }
    });
  }
};

template <class C>
class Consumer {
  using Element = typename C::Element;
  using Grid = typename C::Grid;

  const Params<C>& params_;
  Shared<C>& shared_;
  const int warp_;
  const Dropout dropout_;
  Cursor<C::kStages> input_at_;
  Cursor<C::kSlots> slot_at_;
  Cursor<1> bias_at_;

 public:
  FMHA_DEVICE Consumer(const Params<C>& params, Shared<C>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        dropout_(Dropout::load<C::kDropout>(params.problem, params.buffers)) {}

  FMHA_DEVICE void run() {
    for (unsigned index = blockIdx.x; index < params_.schedule.works; index += gridDim.x) {
      sm80::Sums<Grid> sums[C::kParts];
      shared_.biases.wait(bias_at_);
      FMHA_NO_UNROLL
      while (add_step(sums)) continue;
      shared_.biases.release(bias_at_);
      bias_at_.advance();

      const Destination to = destination<C>(params_.call(), params_.schedule.work(index));
      FMHA_UNROLL
      for (int part = 0; part < C::kParts; ++part) {
        write_directly<Element>(sums[part], params_.call(), to, Grid::row(warp_),
                                part * C::kPartKeys);
      }
    }
  }

 private:
  FMHA_DEVICE int warpgroup_row() const { return warp_ / kWarpgroupWarps * kWarpgroupRows; }

  // Returns whether the work has more.
  FMHA_DEVICE bool add_step(sm80::Sums<Grid> (&sums)[C::kParts]) {
    shared_.inputs.wait(input_at_);
    const PostedStep<C>& step = shared_.steps[slot_at_.stage()];
    const int flags = warp_uniform(step.flags);
    if (warpgroup_row() < warp_uniform(step.rows)) {
      FMHA_UNROLL
      for (int part = 0; part < C::kParts; ++part) add_part(sums[part][0], step, flags, part);
    } else {
      shared_.inputs.release(input_at_);
    }
    input_at_.advance();
    slot_at_.advance();
    return !(flags & kLast);
  }

  FMHA_DEVICE void add_part(Fragment<C::kPartKeys>& sums, const PostedStep<C>& step, int flags,
                            int part) {
    const int stage = input_at_.stage(), key = part * C::kPartKeys;
    sm80::WarpScores<C, Grid> scores(params_.call(), step.site, step.query, step.key + key, warp_,
                                     sm80::Start::kUndefined);
    sm80::Sums<Grid> gradients(sm80::Start::kUndefined);
    multiply<Element, C::kChunk, Into::kNew>(scores[0], rows_of(shared_.q[stage], warpgroup_row()),
                                             rows_of(shared_.k[stage], key));
    shared_.bias[part].load(scores.bias.fragments[0], Grid::row(warp_));
    scores.read_row_terms(shared_.terms[stage] + Grid::row(warp_));
    const bool is_large = scores.has_large_offsets();
    await<0>(scores[0]);
    scores.modify();
    if (flags & kByKeyMask) step.key_masks[part].hide(scores[0]);
    if (FMHA_RARELY(is_large || (flags & kMasked))) {
      if (is_large) scores.subtract_offsets();
      scores.mask(flags & kPartial);
    }

    pin(scores[0]);  // The bias must have left its registers before the next product takes them.
    multiply<Element, C::kChunk, Into::kNew>(gradients[0],
                                             rows_of(shared_.grad_out[stage], warpgroup_row()),
                                             rows_of(shared_.v[stage], key));
    scores.template exponentiate</*kSmall=*/true>();
    // ptxas hoists a wait to the top of its basic block, above the exponentials that should run
    // under the product. Waiting again on a barrier that is already full ends the block.
    pin(scores[0]);
    shared_.inputs.wait(input_at_);
    await<0>(gradients[0]);
    if (part == C::kParts - 1) shared_.inputs.release(input_at_);
    scores.differentiate(gradients, dropout_);
    FMHA_UNROLL
    for (int i = 0; i < sums.kSize; ++i) sums.values[i] += gradients[0].values[i];
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_bias_gradient(const __grid_constant__ Params<C> params) {
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    shared.inputs.init(kOneThread, C::kWarps);
    shared.biases.init(kOneThread, C::kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  // Where the previous kernel narrows dQ aside, it starts after this one's inputs are complete, and
  // neither touches the other's results. One warp waits at the end, for the kernels that follow.
  if (params.problem.dq_multiprocessors == 0) wait_for_previous_kernel();
  if (params.problem.grad_bias_splits > 1) let_next_kernel_start();

  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == 0) Producer<C>(params, shared).run();
    if (warp == 0 && blockIdx.x == 0) wait_for_previous_kernel();
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    Consumer<C>(params, shared, warp - kWarpgroupWarps).run();
  }
}

template <class Variant>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<Variant>;
  static_assert(C::kScores == kStagedBias && C::kOneChunk);
  const Sequences call{problem, buffers};
  Params<C> params;
  params.problem = problem;
  params.buffers = buffers;
  FMHA_TRY(params.schedule.plan(problem));
  FMHA_TRY(params.q.encode(TensorView::of_queries(call, buffers.q, problem.q, problem.key_dim)));
  FMHA_TRY(params.grad_out.encode(
      TensorView::of_queries(call, buffers.grad_out, problem.grad_out, problem.value_dim)));
  FMHA_TRY(params.k.encode(TensorView::of_keys(call, buffers.k, problem.k, problem.key_dim)));
  FMHA_TRY(params.v.encode(TensorView::of_keys(call, buffers.v, problem.v, problem.value_dim)));
  FMHA_TRY(params.bias.encode(TensorView::of_bias(call)));
  const unsigned blocks = std::min<unsigned>(params.schedule.works, problem.multiprocessors);
  FMHA_TRY(launch(attention_bias_gradient<C>, params,
                  {blocks, C::kThreads, sizeof(Shared<C>), /*overlaps_previous=*/true}, stream));
  if (problem.grad_bias_splits == 1) return nullptr;
  return add_shares<typename C::Element>(problem, buffers, stream);
}

}  // namespace fmha::bias_grad::hopper
