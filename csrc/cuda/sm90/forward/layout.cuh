// The forward kernel's launch parameters and shared memory.
//
// A Variant is generated from a row of fmha/backends/cutlass/_sm90/tuning.py, which explains it.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/common/sparse_mask.cuh"
#include "cuda/sm90/cache_map.cuh"
#include "cuda/sm90/crew.cuh"
#include "cuda/sm90/forward/staged_key_mask.cuh"

namespace fmha::sm90::forward {

template <class Variant>
struct Config : Variant {
  static constexpr int kTileQueries = Variant::kWarpgroups * kWarpgroupRows;
  static constexpr int kConsumerWarps = Variant::kWarpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (Variant::kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = Variant::kWarpgroups > 2              ? 32
                                            : Variant::kSparse || Variant::kCache ? 40
                                                                                  : 24;
  static constexpr int kConsumerRegisters =
      consumer_registers(Variant::kWarpgroups, kProducerRegisters);
  // Two warpgroups cannot hide a load from global memory, so they start those of the next step.
  static constexpr bool kFetchesAhead = Variant::kSparse && Variant::kWarpgroups == 2;
  static constexpr bool kPostsSites = Variant::kScores >= kAnyTerms;
  static constexpr float kWorkSteps = 1.f;
  static constexpr bool kStagesBias = Variant::kScores == kStagedBias;

  using QueryTile = HeadTile<kTileQueries, Variant::kKeyDim>;
  using KeyTile = HeadTile<Variant::kTileKeys, Variant::kKeyDim>;
  using ValueTile = HeadTile<Variant::kTileKeys, Variant::kValueDim>;
  using OutputTile = HeadTile<kTileQueries, Variant::kValueDim>;
  using BiasTile = SharedTile<kTileQueries, Variant::kTileKeys>;
};

// Where a warp's 16 rows lie among those of a work.
struct Seat {
  int head;
  int row;

  FMHA_DEVICE static Seat of(int warp, const Divisor& tile_rows) {
    const int head = tile_rows.divide(warp * kFragmentRows);
    return {head, warp * kFragmentRows - head * tile_rows};
  }

  // A group's last work may have heads to spare. Their warps have no rows, and borrow a site.
  FMHA_DEVICE int rows(const fmha_problem& problem, const Work& work) const {
    return work.site.head + head < problem.heads ? work.rows.end - work.rows.begin - row : 0;
  }

  FMHA_DEVICE Site site(const fmha_problem& problem, const Work& work) const {
    return {work.site.sequence, work.site.group, min(work.site.head + head, problem.heads - 1)};
  }
};

// One of the key tiles that a work visits: at least one, last to first.
class Step {
  int word_;  // The flags fit below a multiple of the tile size.

 public:
  Step() = default;
  FMHA_DEVICE Step(int key, bool partial, bool last) : word_(key | partial << 1 | last) {}
  FMHA_DEVICE explicit Step(const Step* posted) : word_(warp_uniform(posted->word_)) {}

  FMHA_DEVICE int key() const { return word_ & ~3; }
  FMHA_DEVICE bool partial() const { return word_ & 2; }  // The sparse mask hides some of it.
  FMHA_DEVICE bool last() const { return word_ & 1; }
};

template <class C>
struct Params {
  template <class Tile>
  using KeyMap = std::conditional_t<C::kCache, CacheMap<Tile>, TensorMap<Tile>>;

  TensorMap<typename C::QueryTile> q;
  KeyMap<typename C::KeyTile> k;
  KeyMap<typename C::ValueTile> v;
  TensorMap<typename C::OutputTile, kFragmentRows> out;
  TensorMap<typename C::BiasTile> bias;
  fmha_problem problem;
  fmha_buffers buffers;
  Dealing dealing;
  float log2_scale;
  Runs runs;  // Of a cache.

  FMHA_DEVICE Sequences call() const { return {problem, buffers}; }
};

template <class C>
struct Shared {
  // The slots need no barriers of their own. Work is posted one stage before its queries are
  // acquired, and last read before the queries of the work after the next are released.
  static constexpr int kWorkSlots = C::kQueryStages + 3;

  typename C::QueryTile q[C::kQueryStages];
  typename C::KeyTile k[C::kKeyStages];
  typename C::ValueTile v[C::kKeyStages];
  [[no_unique_address]] Optional<C::kStagesBias, typename C::BiasTile[C::kBiasStages]> bias;
  Optional<C::kStagesOutput, typename C::OutputTile> out;
  Optional<C::kKeyMask, StagedKeyMask<typename C::Element, C::kTileKeys, C::kKeyStages>> key_mask;
  Pipeline<C::kQueryStages> queries;
  Pipeline<C::kKeyStages> keys;
  Pipeline<C::kKeyStages> values;
  Pipeline<C::kBiasStages> biases;
  Step steps[C::kKeyStages][2];  // That of the stage, and the one after it.
  Work work[kWorkSlots];
  Seat seats[C::kConsumerWarps];  // Here to save registers.
  Optional<C::kPostsSites, Site[C::kConsumerWarps]> sites;
  Optional<C::kCache, Crew<kWorkSlots>> crew;
};

}  // namespace fmha::sm90::forward
