// The backward main loop for heads up to 128. Each warpgroup owns 64 keys and their dK and dV.
//
// Scores are computed transposed, keys by queries. P and dS are then the left operands of dV and dK
// as they lie in registers, and only dS passes through shared memory, for dQ. That needs the dS of
// both warpgroups, so it runs a step late: neither waits, and one's exponentials fall under the
// other's products.
//
// The products leave little of shared memory's bandwidth, so any load, fence or look at a barrier
// takes 50 to 200 cycles. Each is therefore placed where the warpgroup has products queued.
#pragma once

#include "cuda/sm90/backward/consumer.cuh"
#include "cuda/sm90/key_mask.cuh"

namespace fmha::sm90::backward {

// One of the row statistics, for the columns of a fragment. The first kEarly loads of 16 columns
// are made on construction, ahead of the wait for a product.
template <int kEarly>
class ColumnStatistic {
  const float4* slots_;
  float4 early_[kEarly + 1];

 public:
  FMHA_DEVICE explicit ColumnStatistic(const float* statistic)
      : slots_(reinterpret_cast<const float4*>(statistic) + lane_index() % 4) {
    FMHA_UNROLL
    for (int i = 0; i < kEarly; ++i) early_[i] = slots_[i * 4];
  }

  // For the fragment's i-th value.
  FMHA_DEVICE float operator()(int i) const {
    const float4 four = i / 8 < kEarly ? early_[i / 8] : slots_[i / 8 * 4];
    const float2 pair = i / 4 % 2 ? float2{four.z, four.w} : float2{four.x, four.y};
    return i % 2 ? pair.y : pair.x;
  }
};

template <class C>
class NarrowConsumer {
  using Element = typename C::Element;
  using Scores = Fragment<C::kTileQueries>;
  using Dq = typename C::Dq;
  using DqFragment = Fragment<Dq::kColumns>;
  // Masking after the exponentials lets them run under the product for dP, at a cost in registers.
  static constexpr bool kHasSpareRegisters = !C::kSparse && !C::kDropout;
  using Statistic = ColumnStatistic<kHasSpareRegisters ? 2 : 0>;
  // With small heads and a bias, the arithmetic takes longer than the products. A step that needs
  // no branch then awaits both first, so that the compiler can run it under the exponentials.
  static constexpr bool kHasStraightSteps =
      C::kStagesBias && C::kTileQueries == 128 && kHasSpareRegisters;

  struct Operands {
    PackedFragment<C::kTileQueries> p, ds;
  };

  ConsumerState<C> at_;
  Cursor<Shared<C>::kScoreStages> dq_scores_at_;
  Fragment<C::kKeyDim> dk_;
  Fragment<C::kValueDim> dv_;
  Range unmasked_;
  KeyRowMask key_mask_;  // The heads of a group share it.
  bool has_queries_;     // Those of the next step are known to have arrived.
  int dq_rows_;          // The queries from the start of the tile whose dQ is still to come.
  // Shared memory is the limit, so some columns of the warp's keys and values stay in registers.
  PartlyHeld<typename C::KeyTile, C::kHeldKeyColumns> keys_;
  PartlyHeld<typename C::ValueTile, C::kHeldValueColumns> values_;

 public:
  FMHA_DEVICE NarrowConsumer(const Params<C>& params, Shared<C>& shared, int warp)
      : at_(params, shared, warp) {}

  FMHA_DEVICE void run() {
    for (; at_.receive(); at_.advance()) {
      dk_.clear();
      dv_.clear();
      const Range unmasked = mask().template unmasked<C::kTileQueries>(first_key());
      unmasked_ = {warp_uniform(unmasked.begin), warp_uniform(missing_keys() ? 0 : unmasked.end)};
      const bool has_steps = warp_uniform(at_.work().has_steps);
      if (has_steps) {
        if constexpr (C::kKeyMask) key_mask_ = {at_.params.call(), at_.work().site, first_key()};
        keys_.load(at_.k(), tile_key());
        values_.load(at_.v(), tile_key());
        bool last = step</*kFirst=*/true>();
        FMHA_NO_UNROLL
        while (!last) last = step</*kFirst=*/false>();
      }
      // These writes fill a wait: for the other warpgroup's last dS or, with one stage of keys, the
      // longer one for the next keys.
      if constexpr (C::kKeyStages > 1) write_key_gradients();
      if (has_steps) {
        DqFragment dq;
        at_.shared.scores.wait(dq_scores_at_);
        start_dq(dq);
        dq_sink().acquire(at_.dq_at);
        await<0>(dq);
        write_dq(dq);
      }
      at_.release_keys();
      if constexpr (C::kKeyStages == 1) write_key_gradients();
    }
  }

 private:
  // Returns whether it was the work's last.
  template <bool kFirst>
  FMHA_DEVICE bool step() {
    Shared<C>& shared = at_.shared;
    const int keys = at_.warpgroup * kWarpgroupRows;
    Scores p, ds;
    if (kFirst || !has_queries_) shared.queries.wait(at_.query_at);
    multiply<Element, C::kKeyDim, Into::kNew>(p, keys_.rows_of(at_.k(), keys), rows_of(at_.q()));
    const Step posted = at_.step();
    const uint32_t posted_flags = at_.statistics().flags;
    const Statistic shift(at_.statistics().shift);
    shared.grads.wait(at_.grad_at);
    multiply<Element, C::kValueDim, Into::kNew>(ds, values_.rows_of(at_.v(), keys),
                                                rows_of(at_.grad_out()));
    const bool last = warp_uniform(posted.last);
    const int query = warp_uniform(posted.query_tile) * C::kTileQueries;
    const bool partial = C::kSparse && warp_uniform(posted.partial);
    const uint32_t flags = warp_uniform(posted_flags);
    const bool on_edge = !unmasked_.contains(query);
    auto [packed_p, packed_ds] =
        !kHasStraightSteps || FMHA_RARELY(partial | on_edge | (flags != 0))
            ? differentiate</*kStraight=*/false>(p, ds, shift, query, flags, partial, on_edge)
            : differentiate</*kStraight=*/true>(p, ds, shift, query, 0, false, false);

    multiply<Element, C::kTileQueries, Into::kSum>(dv_, packed_p, columns_of(at_.grad_out()));
    if constexpr (!kFirst) shared.scores.wait(dq_scores_at_);
    shared.scores.acquire(at_.score_at);
    at_.score_grads().store(packed_ds, tile_key());
    DqFragment dq;
    if constexpr (!kFirst) start_dq(dq);
    multiply<Element, C::kTileQueries, Into::kSum>(dk_, packed_ds, columns_of(at_.q()));

    const int queries = at_.work().site.sequence.queries.length;
    flush_shared_stores();
    shared.scores.publish(at_.score_at);
    has_queries_ = shared.queries.is_full(at_.query_at.next());
    if constexpr (!kFirst) dq_sink().acquire(at_.dq_at);

    await<1>(dv_);
    shared.grads.release(at_.grad_at);
    if constexpr (!kFirst) {
      pin(dq);
      write_dq(dq);
    }
    dq_rows_ = warp_uniform(queries) - query;
    await<0>(dk_);
    shared.queries.release(at_.query_at);
    at_.next_stages();
    return last;
  }

  // Awaits the two products, and turns them into P and dS. A straight step hides nothing.
  template <bool kStraight>
  FMHA_DEVICE Operands differentiate(Scores& p, Scores& ds, const Statistic& shift, int query,
                                     uint32_t flags, bool partial, bool on_edge) {
    const Sequences call = at_.params.call();
    const Site site = at_.step().site(at_.work());
    Modifiers<Element, C::kScores, C::kTileQueries, /*kTransposed=*/true> modifiers(
        call, site, first_key(), query);
    auto keep = KeepBits<C::kTileQueries>::all();
    if (partial) {
      keep = SparseMask{call, site}.keep_bits<C::kTileQueries, /*kTransposed=*/true>(first_key(),
                                                                                     query);
    }
    if constexpr (C::kStagesBias) at_.shared.biases.wait(at_.bias_at);

    kStraight ? await<0>(p, ds) : await<1>(p);
    if constexpr (C::kStagesBias) {
      at_.shared.bias[at_.bias_at.stage()].load_transposed(modifiers.staged_bias, tile_key());
      at_.shared.biases.release(at_.bias_at, modifiers.staged_bias);
      at_.bias_at.advance();
    }
    modifiers.apply(p);
    if (FMHA_RARELY(flags & kHasOffsets)) subtract_offsets(p);
    at_.normalize(p, flags, shift);
    if constexpr (C::kKeyMask) key_mask_.hide(p);
    if constexpr (kHasSpareRegisters) exponentiate(p);
    if (FMHA_RARELY(on_edge || partial)) {
      if (on_edge) keep &= keep_bits(query);
      hide(p, keep, kHasSpareRegisters ? 0.f : -kInfinity);
    }
    if constexpr (!kHasSpareRegisters) exponentiate(p);

    const Statistic delta(at_.statistics().delta);
    if constexpr (!kStraight) await<0>(ds);
    score_gradients<C::kDropout, /*kTransposed=*/true>(p, ds, delta, at_.dropout, at_.dv_scale(),
                                                       at_.position(first_key(), query));
    if constexpr (has_terms(C::kScores)) add_key_bias_gradient(ds);
    modifiers.undo(ds);
    Operands operands{narrow<Element>(p), narrow<Element>(ds)};
    pin(operands.p);
    pin(operands.ds);
    return operands;
  }

  // Each lane loads one offset of every 32.
  FMHA_DEVICE void subtract_offsets(Scores& scores) const {
    const auto offset = at_.offsets();
    float own[C::kTileQueries / kWarpSize];
    FMHA_UNROLL
    for (int i = 0; i < C::kTileQueries / kWarpSize; ++i)
      own[i] = offset(i * kWarpSize + lane_index());
    FMHA_UNROLL
    for (int i = 0; i < scores.kPerRow; ++i) {
      const float value = __shfl_sync(kAllLanes, own[i / 8], i / 2 % 4 * 8 + lane_column() + i % 2);
      scores.at(0, i) -= value;
      scores.at(1, i) -= value;
    }
  }

  FMHA_DEVICE void add_key_bias_gradient(Scores& ds) const {
    float* const gradient = at_.params.buffers.grad_key_bias;
    if (gradient == nullptr) return;
    float sums[2] = {};
    FMHA_UNROLL
    for (int i = 0; i < ds.kSize; ++i) sums[i / 2 % 2] += ds.values[i];
    // Two lanes of each quad add one of its rows each.
    const int lower = lane_index() % 2, key = first_key() + lane_row() + 8 * lower;
    float sum =
        (lower ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, lower ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const Site site = at_.step().site(at_.work());
    if (lane_index() % 4 < 2 && key < site.sequence.keys.length) {
      atomicAdd(
          gradient + site.offset(at_.params.problem.grad_key_bias) + site.sequence.keys.start + key,
          sum);
    }
    __syncwarp();
  }

  FMHA_DEVICE void start_dq(DqFragment& dq) {
    multiply<Element, C::kTileKeys, Into::kNew>(
        dq, columns_of(at_.shared.score_grads[dq_scores_at_.stage()], Dq::first_row(at_.warpgroup)),
        columns_of(at_.k(), Dq::first_column(at_.warpgroup)));
  }

  FMHA_DEVICE void write_dq(const DqFragment& dq) {
    at_.shared.scores.release(dq_scores_at_);
    dq_scores_at_.advance();
    dq_sink().write(at_.dq_at, dq, dq_rows_ - Dq::first_row(at_.warpgroup), at_.warp_row);
  }

  FMHA_DEVICE auto& dq_sink() const { return at_.shared.dq[at_.warpgroup]; }

  // This warp's first, within the tile.
  FMHA_DEVICE int tile_key() const { return at_.warpgroup * kWarpgroupRows + at_.warp_row; }

  // The same, within the sequence.
  FMHA_DEVICE int first_key() const { return at_.work().key_tile * C::kTileKeys + tile_key(); }

  FMHA_DEVICE BandMask mask() const { return at_.work().mask.transposed(BandMask::kUnbounded); }

  FMHA_DEVICE bool missing_keys() const {
    return first_key() + kFragmentRows > at_.work().mask.columns;
  }

  // Keys past the end are zeros, but their probability could still overflow and spoil dQ.
  FMHA_DEVICE KeepBits<C::kTileQueries> keep_bits(int query) const {
    auto keep = mask().template keep_bits<C::kTileQueries>(first_key(), query);
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (first_key() + lane_row() + 8 * r >= at_.work().mask.columns) keep.rows[r][0] = 0;
    }
    return keep;
  }

  FMHA_DEVICE void write_key_gradients() {
    dk_.scale(at_.params.problem.scale);
    dv_.scale(at_.dv_scale());
    if (!warp_uniform(at_.work().accumulates)) {
      store_packed<Element>(narrow<Element>(dk_),
                            at_.destination(/*of_values=*/false, tile_key(), 0));
      store_packed<Element>(narrow<Element>(dv_),
                            at_.destination(/*of_values=*/true, tile_key(), 0));
    } else if (warp_uniform(at_.work().has_steps)) {
      const auto add = [](auto... arguments) { add_to_global(arguments...); };
      for_each_pair(dk_, at_.sums(/*of_values=*/false, tile_key(), 0), add);
      for_each_pair(dv_, at_.sums(/*of_values=*/true, tile_key(), 0), add);
    }
    __syncwarp();
  }
};

}  // namespace fmha::sm90::backward
