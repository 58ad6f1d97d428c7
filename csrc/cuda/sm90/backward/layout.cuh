// The backward kernel's launch parameters, units of work and shared memory.
//
// A Variant is generated from a row of fmha/backends/cutlass/_sm90/tuning.py, which explains it.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/sm90/backward/dq_sink.cuh"
#include "cuda/sm90/backward/steps.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/tma.cuh"

namespace fmha::sm90::backward {

template <class Variant>
struct Config : Variant {
  using Variant::kKeyDim, Variant::kValueDim, Variant::kTileKeys, Variant::kTileQueries;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr bool kNatural = Variant::kScores != kPlain;
  static constexpr bool kStagesBias = Variant::kScores == kStagedBias;
  // Whether a warpgroup can hold dK and dV for 64 keys. Otherwise the two share fewer keys.
  static constexpr bool kNarrow = kTileKeys == kWarpgroups * kWarpgroupRows;
  // Classifying tiles takes registers, which the producer gets unless the consumers would spill.
  static constexpr bool kCrowded = !kNarrow || (kStagesBias && kTileQueries * kKeyDim >= 128 * 64);
  static constexpr int kProducerRegisters = Variant::kSparse && !kCrowded ? 40 : 24;
  static constexpr int kConsumerRegisters = consumer_registers(kWarpgroups, kProducerRegisters);

  using Statistics = RowStatistics<kTileQueries>;
  using Scratch = Workspace<kTileQueries, kKeyDim>;
  using Dq = typename Scratch::Half;
  using DqSink =
      std::conditional_t<kNarrow, StagedDqSink<Dq, Variant::kDqStages>, DirectDqSink<Dq>>;
  using QueryTile = HeadTile<kTileQueries, kKeyDim>;
  using GradTile = HeadTile<kTileQueries, kValueDim>;
  using ValueTile = HeadTile<kTileKeys, kValueDim>;
  // The columns of a half of dQ must start at a panel.
  static_assert(Dq::kByRows || Dq::kColumns % 16 == 0);
  using KeyTile =
      std::conditional_t<Dq::kByRows, HeadTile<kTileKeys, kKeyDim>,
                         SharedTile<kTileKeys, round_up(kKeyDim, 32), panel_for(Dq::kColumns)>>;
  using ScoreTile = std::conditional_t<kNarrow, SharedTile<kTileKeys, kTileQueries>,
                                       SharedTile<kTileQueries, kTileKeys>>;
  using BiasTile = SharedTile<kTileQueries, kTileKeys>;
};

template <class C>
struct Params {
  TensorMap<typename C::QueryTile> q;
  TensorMap<typename C::GradTile> grad_out;
  TensorMap<typename C::KeyTile> k;
  TensorMap<typename C::ValueTile> v;
  TensorMap<typename C::BiasTile> bias;
  fmha_problem problem;
  fmha_buffers buffers;
  typename C::Scratch workspace;
  Schedule schedule;
  float log2_scale;

  FMHA_DEVICE Sequences call() const { return {problem, buffers}; }
};

template <class C>
struct Shared {
  // The slots need no barriers of their own. Work is posted one stage before its keys are
  // acquired, and last read before the keys of the next work are released.
  static constexpr int kWorkSlots = C::kKeyStages + 2;
  static constexpr int kScoreStages = 2;

  typename C::KeyTile k[C::kKeyStages];
  typename C::ValueTile v[C::kKeyStages];
  typename C::QueryTile q[C::kQueryStages];
  typename C::GradTile grad_out[C::kGradStages];
  typename C::ScoreTile score_grads[kScoreStages];
  [[no_unique_address]] Optional<C::kStagesBias, typename C::BiasTile[C::kBiasStages]> bias;
  [[no_unique_address]] Optional<!C::kNarrow, typename C::ScoreTile[kScoreStages]> probabilities;
  typename C::DqSink dq[kWarpgroups];
  typename C::Statistics statistics[C::kQueryStages];
  Step steps[C::kQueryStages];
  Pipeline<C::kKeyStages> keys;       // And values.
  Pipeline<C::kQueryStages> queries;  // With their statistics and step.
  Pipeline<C::kGradStages> grads;
  Pipeline<C::kBiasStages> biases;
  Pipeline<kScoreStages> scores;
  Work work[kWorkSlots];
};

// The side of the key pipeline that consumers and dQ writers share.
template <class C>
struct WorkReceiver {
  Shared<C>& shared;
  Cursor<C::kKeyStages> key_at;
  Cursor<Shared<C>::kWorkSlots> work_at;

  FMHA_DEVICE const Work& work() const { return shared.work[work_at.stage()]; }

  FMHA_DEVICE bool receive() {
    shared.keys.wait(key_at);
    return warp_uniform(work().site.sequence.index) >= 0;
  }

  FMHA_DEVICE void release_keys() { shared.keys.release(key_at); }

  FMHA_DEVICE void advance() {
    key_at.advance();
    work_at.advance();
  }
};

}  // namespace fmha::sm90::backward
