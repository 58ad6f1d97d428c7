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

// The same where each key may have its own. A lane holds those of two keys in every 64.
template <class C>
class KeyScales {
  using Scores = Fragment<C::kTileKeys>;
  static constexpr int kHeld = C::kTileKeys / kWarpSize;
  static constexpr float kLeastTop = 0x1p-118f;  // kTopWeight over this is still finite.

  float keys_[kHeld], values_[kHeld];

 public:
  FMHA_DEVICE void reset() {}

  template <class Warn>
  FMHA_DEVICE void enter(const Params<C>& params, const Work& work, int first_key, Warn) {
    const Sequence& sequence = work.site.sequence;
    const Runs& runs = params.runs;
    const KeySource source{nullptr, nullptr, C::kCache ? params.buffers.pages : nullptr};
    // Those of unused slots may be NaN.
    const Range used = intersect(work.mask.seen(work.rows), work.readable());
    FMHA_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int key = first_key + i / 2 * 64 + 2 * lane_index() + i % 2;
      keys_[i] = values_[i] = 0.f;
      if (!used.contains(key)) continue;
      int entry = sequence.batch, row = sequence.keys.start + key;
      if (source.pages) {
        const int column = runs.page_size.divide(row);
        const int page = __ldg(source.table(sequence.index, params.problem.table_width) + column);
        entry = clamp(page, 0, runs.page_count - 1), row -= column * runs.page_size;
      }
      const auto load = [&](const ScaleTensor& scales) {
        return __ldg(scales.at(entry, scales.block.divide(row), work.site.group));
      };
      keys_[i] = load(params.k_scale), values_[i] = load(params.v_scale);
    }
  }

  FMHA_DEVICE float key_factor() const { return 1.f; }
  FMHA_DEVICE void scale_products(Scores& products) const { scale_columns(products, keys_); }

  // Scales may differ by more than e4m3 spans, so the weights are fitted to its range again.
  FMHA_DEVICE void scale_weights(Scores& weights, float (&shares)[2]) const {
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
  FMHA_DEVICE static void scale_columns(Scores& scores, const float (&held)[kHeld]) {
    FMHA_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const int holder = i / 2 % 8 * 4 + lane_index() % 4;
      const float scale = __shfl_sync(kAllLanes, held[i / 16 * 2 + i % 2], holder);
      scores.at(0, i) *= scale, scores.at(1, i) *= scale;
    }
  }
};

}  // namespace fmha::sm90::fp8
