// The scales of a tile's keys and values.
#pragma once

#include "cuda/sm90/fp8/codes.cuh"
#include "cuda/sm90/fp8/layout.cuh"

namespace fmha::sm90::fp8 {

// A product of two such numbers is finite, and no less than kLeastFactor.
constexpr float kLeastFactor = 0x1p-100f;
FMHA_DEVICE bool is_ordinary(float scale) { return (scale > 0x1p-50f) & (scale < 0x1p50f); }

// Where all keys of a tile share their scales. They then cost nothing for each score.
//
// A work visits its tiles from the last back. Each lane holds the scales of one of the next 32.
template <class C>
class TileScales {
  static constexpr int kNone = -1;

  int top_key_;  // Of lane 0's tile.
  float held_key_ = 0.f, held_value_ = 0.f;
  float key_, value_;

 public:
  FMHA_DEVICE void reset() { top_key_ = kNone; }

  // Moves on to the tile at `key`. It calls `warn()` by then if a key's factor is not ordinary.
  template <class Warn>
  FMHA_DEVICE void enter(const Params<C>& params, const Work& work, int key, Warn warn) {
    const auto take_from = [&](int holder) {
      key_ = __shfl_sync(kAllLanes, held_key_, holder);
      value_ = __shfl_sync(kAllLanes, held_value_, holder);
    };
    // After the branch, the compiler would leave the shuffles until the product has been awaited.
    const uint32_t holder = uint32_t(top_key_ - key) / C::kTileKeys;
    take_from(holder);
    if (FMHA_RARELY(holder >= kWarpSize)) {
      top_key_ = key;
      const Sequence& sequence = work.site.sequence;
      // Rows that see nothing visit one tile past the end.
      const int own_key = clamp(key - lane_index() * C::kTileKeys, 0, work.mask.columns - 1);
      const auto load = [&](const ScaleTensor& scales) {
        const int first = scales.block.divide(sequence.keys.start) + sequence.index;
        const int block = scales.block.divide(own_key) + (params.blocks_by_sequence ? first : 0);
        return __ldg(scales.at(sequence.batch, block, work.site.group));
      };
      held_key_ = load(params.k_scale), held_value_ = load(params.v_scale);
      if (!__all_sync(kAllLanes, is_ordinary(held_key_))) warn();
      take_from(0);
    }
  }

  // The part of the keys' scales that `scale_products` leaves out.
  FMHA_DEVICE float key_factor() const { return key_; }
  FMHA_DEVICE void scale_products(Fragment<C::kTileKeys>&) const {}

  // Puts the values' scales onto the weights, or onto their rows' shares.
  FMHA_DEVICE void scale_weights(Fragment<C::kTileKeys>&, float (&shares)[2]) const {
    shares[0] *= value_, shares[1] *= value_;
  }
};

// The same where each key may have its own, which scale_copier.cuh has put into shared memory.
template <class C>
class KeyScales {
  using Scores = Fragment<C::kTileKeys>;
  static constexpr int kLoads = Scores::kPerRow / 4, kLoadsAhead = 2;
  static constexpr float kLeastTop = 0x1p-118f;  // kTopWeight over this is still finite.

  const float *keys_, *values_;
  float4 ahead_[kLoadsAhead];  // The keys' first ones are loaded while their product runs.

 public:
  FMHA_DEVICE void reset() {}

  FMHA_DEVICE void enter(const ScalesOfTile<C>& tile) {
    keys_ = tile.keys, values_ = tile.values;
    start(keys_);
  }

  FMHA_DEVICE float key_factor() const { return 1.f; }
  FMHA_DEVICE void scale_products(Scores& products) { scale_columns(products, keys_); }

  // For a tile that is to be masked, since a scale may be zero or negative. `scale_products` then
  // multiplies by the `ones`. Were it skipped, or did it come first for all tiles, the compiler
  // would move the scores to other registers in each step, and spill.
  FMHA_DEVICE void scale_products_now(Scores& products, const float* ones) {
    scale_products(products);
    start(keys_ = ones);
  }

  // Scales may differ by more than e4m3 spans, so the weights are fitted to its range again. That
  // also leaves a row's largest term without a rounding error.
  FMHA_DEVICE void scale_weights(Scores& weights, float (&shares)[2]) {
    start(values_);
    scale_columns(weights, values_);
    float gains[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      float top = kLeastTop;
      FMHA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) top = fmaxf(top, fabsf(weights.at(row, i)));
      top = quad_max(top) * (1.f / kTopWeight);
      gains[row] = __fdividef(1.f, top);
      shares[row] *= top;
    }
    weights.scale_rows(gains);
  }

 private:
  // Those of the lane's columns from `4 * index` on.
  FMHA_DEVICE static float4 load(const float* scales, int index) {
    return reinterpret_cast<const float4*>(scales)[4 * index + lane_index() % 4];
  }

  FMHA_DEVICE void start(const float* scales) {
    FMHA_UNROLL
    for (int i = 0; i < kLoadsAhead; ++i) ahead_[i] = load(scales, i);
  }

  FMHA_DEVICE void scale_columns(Scores& scores, const float* scales) {
    FMHA_UNROLL
    for (int index = 0; index < kLoads; ++index) {
      float4& loaded = ahead_[index % kLoadsAhead];
      const float four[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) scores.at(i % 2, 4 * index + i / 2) *= four[i / 2];
      if (index + kLoadsAhead < kLoads) loaded = load(scales, index + kLoadsAhead);
    }
  }
};

}  // namespace fmha::sm90::fp8
