// The backward main loop for heads above 128, where dK and dV of 64 keys outgrow a warpgroup.
//
// Each warpgroup computes the scores of half the keys, and P and dS meet in shared memory. dV and
// dK are accumulated transposed, in slices of 64 columns of the head that the warpgroups take
// alternately. That frees the key tile from being a multiple of 64, so it can fill the registers.
#pragma once

#include "cuda/sm90/backward/consumer.cuh"

namespace fmha::sm90::backward {

template <class C>
class WideConsumer {
  using Element = typename C::Element;
  using Dq = typename C::Dq;
  static constexpr int kOwnKeys = C::kTileKeys / kWarpgroups;
  using Scores = Fragment<kOwnKeys>;

  // Slices of dV come first, then those of dK.
  static constexpr int kValueSlices = C::kValueDim / kWarpgroupRows;
  static constexpr int kSlices = kValueSlices + C::kKeyDim / kWarpgroupRows;
  static constexpr int kOwnSlices = ceil_div(kSlices, kWarpgroups);
  static constexpr int kOwnValueSlices = ceil_div(kValueSlices, kWarpgroups);
  // As much of dQ at a time as fits in the registers that the scores leave.
  static constexpr int kDqPiece = Dq::kColumns > 96 ? Dq::kColumns / 2 : Dq::kColumns;

  ConsumerState<C> at_;
  Fragment<C::kTileKeys> slices_[kOwnSlices];

 public:
  FMHA_DEVICE WideConsumer(const Params<C>& params, Shared<C>& shared, int warp)
      : at_(params, shared, warp) {}

  FMHA_DEVICE void run() {
    for (; at_.receive(); at_.advance()) {
      FMHA_UNROLL
      for (int own = 0; own < kOwnSlices; ++own) slices_[own].clear();
      FMHA_NO_UNROLL
      for (bool more = warp_uniform(at_.work().has_steps); more;) {
        share_score_gradients();
        more = !warp_uniform(at_.step().last);
        accumulate();
        at_.next_stages();
      }
      at_.release_keys();
      FMHA_UNROLL
      for (int own = 0; own < kOwnSlices; ++own) write(own);
      __syncwarp();
    }
  }

 private:
  FMHA_DEVICE void share_score_gradients() {
    Shared<C>& shared = at_.shared;
    const int keys = at_.warpgroup * kOwnKeys;

    Scores p, ds;
    shared.queries.wait(at_.query_at);
    multiply<Element, C::kKeyDim, Into::kNew>(p, rows_of(at_.q()), rows_of(at_.k(), keys));
    shared.grads.wait(at_.grad_at);
    multiply<Element, C::kValueDim, Into::kNew>(ds, rows_of(at_.grad_out()),
                                                rows_of(at_.v(), keys));

    const Site site = at_.step().site(at_.work());
    const BandMask& band = at_.work().mask;
    const int query = at_.step().query_tile * C::kTileQueries + at_.warp_row;
    const int key = at_.work().key_tile * C::kTileKeys + keys;
    const bool on_edge = warp_uniform(!band.unmasked<kOwnKeys>(query).contains(key));
    const bool partial = C::kSparse && warp_uniform(at_.step().partial);
    Modifiers<Element, C::kScores, kOwnKeys> modifiers(at_.params.call(), site, query, key);
    auto keep = KeepBits<kOwnKeys>::all();
    if (partial) keep = SparseMask{at_.params.call(), site}.keep_bits<kOwnKeys>(query, key);
    const uint32_t flags = warp_uniform(at_.statistics().flags);

    await<1>(p);
    modifiers.apply(p);
    if (FMHA_RARELY(flags & kHasOffsets)) {
      const auto offset = at_.offsets();
      p.subtract([&](int i) { return offset(at_.warp_row + lane_row() + i / 2 % 2 * 8); });
    }
    at_.normalize(p, flags, [&](int i) { return of_query(at_.statistics().shift, i); });
    exponentiate(p);
    if (on_edge || partial) {
      if (on_edge) keep &= band.keep_bits<kOwnKeys>(query, key);
      hide(p, keep, 0.f);
    }

    await<0>(ds);
    const auto delta = [&](int i) { return of_query(at_.statistics().delta, i); };
    score_gradients<C::kDropout, /*kTransposed=*/false>(p, ds, delta, at_.dropout, at_.dv_scale(),
                                                        at_.position(query, key));
    modifiers.undo(ds);
    // No `acquire`: a warpgroup publishes a step only after its products of the step before have
    // finished, and the other waits for that before it moves on to overwrite their input.
    probabilities().store(narrow<Element>(p), at_.warp_row, keys);
    at_.score_grads().store(narrow<Element>(ds), at_.warp_row, keys);
    flush_shared_stores();
    shared.scores.publish(at_.score_at);
  }

  // Each piece of dQ is written while slices are being multiplied.
  FMHA_DEVICE void accumulate() {
    Shared<C>& shared = at_.shared;
    Fragment<kDqPiece> dq;
    shared.scores.wait(at_.score_at);
    start_dq(dq, 0);
    start_slices<0, kOwnValueSlices>();
    auto& sink = shared.dq[at_.warpgroup];
    const auto permit = sink.open(at_.dq_at);
    await<kOwnValueSlices>(dq);
    sink.write(permit, dq, at_.warp_row, 0);

    constexpr bool kTwoPieces = kDqPiece < Dq::kColumns;
    await<0>();
    shared.grads.release(at_.grad_at);
    if constexpr (kTwoPieces) start_dq(dq, kDqPiece);
    start_slices<kOwnValueSlices, kOwnSlices>();
    if constexpr (kTwoPieces) {
      await<kOwnSlices - kOwnValueSlices>(dq);
      sink.write(permit, dq, at_.warp_row, kDqPiece);
    }
    sink.close(at_.dq_at);
    await<0>();
    FMHA_UNROLL
    for (int own = 0; own < kOwnSlices; ++own) pin(slices_[own]);
    shared.queries.release(at_.query_at);
  }

  FMHA_DEVICE void start_dq(Fragment<kDqPiece>& dq, int column) {
    multiply<Element, C::kTileKeys, Into::kNew>(
        dq, rows_of(at_.score_grads()),
        columns_of(at_.k(), Dq::first_column(at_.warpgroup) + column));
  }

  // With an odd count, the second warpgroup repeats the last slice and discards it.
  template <int kBegin, int kEnd>
  FMHA_DEVICE void start_slices() {
    FMHA_UNROLL
    for (int own = kBegin; own < kEnd; ++own) {
      const int slice = min(slice_of(own), kSlices - 1);
      const bool of_values = slice < kValueSlices;
      multiply<Element, C::kTileQueries, Into::kSum>(
          slices_[own],
          of_values ? columns_of(at_.grad_out(), first_column(slice))
                    : columns_of(at_.q(), first_column(slice)),
          columns_of(of_values ? probabilities() : at_.score_grads()));
    }
  }

  FMHA_DEVICE void write(int own) {
    const fmha_problem& problem = at_.params.problem;
    const int slice = slice_of(own);
    const bool of_values = slice < kValueSlices;
    const int column = first_column(slice) + at_.warp_row;
    slices_[own].scale(of_values ? at_.dv_scale() : problem.scale);
    if (warp_uniform(at_.work().accumulates)) {
      add_transposed(slices_[own], at_.sums(of_values, 0, column));
    } else {
      store_transposed<Element>(narrow<Element>(slices_[own]),
                                at_.destination(of_values, 0, column));
    }
  }

  FMHA_DEVICE auto& probabilities() const { return at_.shared.probabilities[at_.score_at.stage()]; }
  FMHA_DEVICE int slice_of(int own) const { return own * kWarpgroups + (at_.warpgroup & 1); }

  FMHA_DEVICE static int first_column(int slice) {
    return (slice < kValueSlices ? slice : slice - kValueSlices) * kWarpgroupRows;
  }

  // The statistic for the query of a fragment's i-th value.
  FMHA_DEVICE float of_query(const float (&statistic)[C::kTileQueries], int i) const {
    return statistic[at_.warp_row + C::Statistics::slot(lane_row() + i / 2 % 2 * 8)];
  }
};

}  // namespace fmha::sm90::backward
