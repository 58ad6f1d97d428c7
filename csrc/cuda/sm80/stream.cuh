// How the wide kernels feed the tensor cores: a ring of chunks in shared memory.
//
// Each of their passes owns a tile of rows on one axis and walks the other. A step takes one or two
// products over the whole head, a chunk of columns at a time, turns them into a tile of weights,
// and adds up a slice of a third matrix with those weights, a chunk of rows at a time:
//
//   pass      owns      products        weights   summed
//   output    queries   Q K^T           P         V
//   dQ        queries   Q K^T, dO V^T   dS        K
//   dK        keys      Q K^T, dO V^T   dS        Q
//   dV        keys      Q K^T           P         dO
#pragma once

#include "cuda/sm80/product.cuh"
#include "cuda/sm80/schedule.cuh"

namespace fmha::sm80::wide {

enum Pass { kOutput, kQueryGradient, kKeyGradient, kValueGradient };

constexpr int floor_power_of_two(int value) {
  return value < 2 ? 1 : 2 * floor_power_of_two(value / 2);
}

template <class Variant, Pass kWhich>
struct Config : Variant {
  using V = Variant;
  static constexpr Pass kPass = kWhich;
  static constexpr Axis kAxis = kPass == kOutput || kPass == kQueryGradient ? kQueryAxis : kKeyAxis;
  static constexpr int kProducts = kPass == kOutput || kPass == kValueGradient ? 1 : 2;
  static constexpr int kTileQueries = kAxis == kQueryAxis ? V::kOwned : V::kWalked;
  static constexpr int kTileKeys = kAxis == kQueryAxis ? V::kWalked : V::kOwned;
  static constexpr int kThreads = V::kWarps * kWarpSize;
  // A single product leaves room for more stages.
  static constexpr int kRing = kProducts == 1 ? V::kStages : V::kPairStages;
  // In a chunk of the summed matrix, which is about as large as a chunk of a product.
  static constexpr int kSummedRows =
      std::clamp(floor_power_of_two(V::kWalked * V::kChunk / V::kSlice), kBlockSize, V::kWalked);

  static constexpr int kOwnedWarps = V::kOwned / 32;
  static constexpr int kWalkedWarps = V::kWarps / kOwnedWarps;
  using ScoreGrid = WarpGrid<kTileQueries, kTileKeys,
                             kAxis == kQueryAxis ? kOwnedWarps : kWalkedWarps, V::kWarps>;
  using SumGrid = WarpGrid<V::kOwned, V::kSlice, kOwnedWarps, V::kWarps>;
  using Steps = Walk<kAxis, kTileQueries, kTileKeys, V::kSparse>;

  FMHA_HOST_DEVICE static int result_dim(const fmha_problem& problem) {
    return kProducts == 1 ? problem.value_dim : problem.key_dim;
  }
};

// With kResident the owned rows stay in shared memory. Otherwise they come again with each step.
template <class C, bool kResident = C::kResident>
struct Chunks {
  using Owned = Tile<typename C::Element, C::kOwned, C::kChunk>;
  using Walked = Tile<typename C::Element, C::kWalked, C::kChunk>;
  using Summed = Tile<typename C::Element, C::kSummedRows, C::kSlice>;
  static constexpr int kPerProduct = ceil_div(C::kKeyDim, C::kChunk);

  union Stage {
    struct {
      Walked walked;
      Owned owned;
    };
    Summed summed;
  };

  Stage ring[C::kRing];

  FMHA_DEVICE Owned& owned(int stage, int) { return ring[stage].owned; }
};

template <class C>
struct Chunks<C, true> {
  using Streamed = Chunks<C, false>;

  union Stage {
    typename Streamed::Walked walked;
    typename Streamed::Summed summed;
  };

  Stage ring[C::kRing];
  typename Streamed::Owned resident[C::kProducts * Streamed::kPerProduct];

  FMHA_DEVICE typename Streamed::Owned& owned(int, int chunk) { return resident[chunk]; }
};

// All threads of a block copy, kRing - 1 chunks ahead of where they compute.
template <class C>
class Stream {
  using Element = typename C::Element;
  static constexpr int kSummedChunks = C::kWalked / C::kSummedRows;

  Sequences call_;
  const Work& work_;
  Chunks<C>& chunks_;
  typename C::Steps walk_;
  Step step_;
  int chunk_ = 0;
  int stage_ = 0;  // The next to be filled.

 public:
  const int key_chunks;
  const int product_chunks;  // Those of Q K^T, then those of dO V^T.

  FMHA_DEVICE Stream(Sequences call, const Work& work, int splits, Chunks<C>& chunks)
      : call_(call),
        work_(work),
        chunks_(chunks),
        walk_(call, work, splits),
        step_(walk_.next()),
        key_chunks(ceil_div(call.problem.key_dim, C::kChunk)),
        product_chunks(key_chunks +
                       (C::kProducts - 1) * ceil_div(call.problem.value_dim, C::kChunk)) {
    if constexpr (C::kResident) {
      FMHA_NO_UNROLL
      for (int chunk = 0; step_.exists() && chunk < product_chunks; ++chunk) fill_owned(chunk);
    }
    FMHA_NO_UNROLL
    for (int ahead = 1; ahead < C::kRing; ++ahead) fill_next();
  }

  // Waits for the next chunk and returns its stage. The one before may be overwritten from now on.
  FMHA_DEVICE int acquire() {
    await_copies<C::kRing - 2>();
    fill_next();
    return stage_;
  }

 private:
  FMHA_DEVICE void fill_next() {
    if (step_.exists()) {
      if (chunk_ < product_chunks) {
        constexpr Axis kWalkedAxis = C::kAxis == kQueryAxis ? kKeyAxis : kQueryAxis;
        chunks_.ring[stage_].walked.template fill<C::kThreads>(
            factor<kWalkedAxis>(chunk_, step_.first));
        if constexpr (!C::kResident) fill_owned(chunk_);
      } else {
        const int row = step_.first + (chunk_ - product_chunks) * C::kSummedRows;
        chunks_.ring[stage_].summed.template fill<C::kThreads>(
            summed().from(row, work_.slice * C::kSlice));
      }
      if (++chunk_ == product_chunks + kSummedChunks) {
        chunk_ = 0;
        step_ = walk_.next();
      }
    }
    commit_copies();
    stage_ = stage_ + 1 == C::kRing ? 0 : stage_ + 1;
  }

  FMHA_DEVICE void fill_owned(int chunk) {
    chunks_.owned(stage_, chunk)
        .template fill<C::kThreads>(factor<C::kAxis>(chunk, work_.rows.begin));
  }

  template <Axis kAxis>
  FMHA_DEVICE Matrix<Element> factor(int chunk, int row) const {
    const Site site = walk_.site(step_);
    const Inputs<Element> inputs{call_, site};
    if (C::kProducts == 1 || chunk < key_chunks) {
      return (kAxis == kQueryAxis ? inputs.q() : inputs.k()).from(row, chunk * C::kChunk);
    }
    return (kAxis == kQueryAxis ? inputs.grad_out() : inputs.v())
        .from(row, (chunk - key_chunks) * C::kChunk);
  }

  FMHA_DEVICE Matrix<Element> summed() const {
    const Site site = walk_.site(step_);
    const Inputs<Element> inputs{call_, site};
    if constexpr (C::kPass == kOutput) return inputs.v();
    if constexpr (C::kPass == kQueryGradient) return inputs.k();
    return C::kPass == kKeyGradient ? inputs.q() : inputs.grad_out();
  }
};

}  // namespace fmha::sm80::wide
