// The FP8 forward's launch parameters and shared memory.
//
// To TMA, shared tiles and wgmma's descriptors, two codes are one 16-bit element. So the 16-bit
// forward's producers feed this kernel unchanged. A Variant is generated from a row of
// fmha/backends/cutlass_fp8/_variants.py, which explains it. Its Element is the output's.
#pragma once

#include "cuda/sm90/forward/layout.cuh"
#include "include/fmha_fp8_params.h"

namespace fmha::sm90::fp8 {

using forward::Seat;
using forward::Step;

template <class Variant>
struct Config : forward::Config<Variant> {
  static constexpr int kProducerRegisters = Variant::kWarpgroups > 2 ? 32 : 40;
  static constexpr int kConsumerRegisters =
      consumer_registers(Variant::kWarpgroups, kProducerRegisters);
  static constexpr int kCopyingWarps = Variant::kCache ? kSpareWarp : 1;
  static constexpr int kTransposingWarps = kWarpgroupWarps - kCopyingWarps;
  static constexpr bool kFetchesAhead = false, kDropout = false, kKeyMask = false;
  static constexpr int kBiasStages = 1;

  using QueryTile = HeadTile<Variant::kWarpgroups * kWarpgroupRows, Variant::kKeyDim / 2>;
  using KeyTile = HeadTile<Variant::kTileKeys, Variant::kKeyDim / 2>;
  using ValueTile = HeadTile<Variant::kTileKeys, Variant::kValueDim / 2>;
};

// The scales of one tensor: one for each block of its rows.
struct ScaleTensor {
  const float* data;
  fmha_strides strides;
  Divisor block;

  FMHA_DEVICE const float* at(uint32_t entry, uint32_t block_index, uint32_t group) const {
    return data + entry * strides.batch + block_index * strides.row + group * strides.group;
  }
};

template <class C>
struct Params : forward::Params<C> {
  ScaleTensor q_scale, k_scale, v_scale;
  const float* score_offsets;
  float unit;  // From a product to a score in base 2, or to what a softcap takes the tanh of.
  bool blocks_by_sequence;
};

// Those of each key of a tile. They are in the order of transposer.cuh, so that a lane finds four
// of its own side by side.
template <class C>
struct alignas(16) ScalesOfTile {
  float keys[C::kTileKeys], values[C::kTileKeys];

  FMHA_DEVICE static int place_of(uint32_t key) {
    return key / 16 * 16 + key / 2 % 4 * 4 + key / 8 % 2 * 2 + key % 2;
  }
};

// A stage is full in `values` when it has landed, and in `transposed` when a product may read it
// and any `scales` have come. Consumers release both to `values`.
template <class C>
struct Shared : forward::Shared<C> {
  Pipeline<C::kKeyStages> transposed;
  alignas(128) uint32_t quarters[kWarpSize];  // Codes of 0.25.
  bool is_finished;
  Optional<C::kScalesByKey, ScalesOfTile<C>[C::kKeyStages]> scales;
  alignas(16) Optional<C::kScalesByKey, float[C::kTileKeys]> ones;
};

}  // namespace fmha::sm90::fp8
