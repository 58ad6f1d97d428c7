// Which tiles of a walk a mask leaves something of.
#pragma once

#include "cuda/common/base.cuh"

namespace fmha {

// The flags of a tile. One that is not aligned to the mask's cells may have a flag too many.
enum TileKind : uint32_t { kSomeVisible = 1, kSomeHidden = 2 };

// Finds, in order, which of `count` tiles have anything visible. A warp classifies 32 at a time.
class LiveTiles {
  int remaining_;  // Not yet classified.
  int first_ = -kWarpSize;
  uint32_t live_ = 0;
  uint32_t partial_ = 0;

 public:
  struct Tile {
    int index;  // Negative after the last.
    bool partial;
  };

  FMHA_DEVICE explicit LiveTiles(int count) : remaining_(count) {}

  // `kind_of(index)` gives a tile's TileKind flags.
  template <class KindOf>
  FMHA_DEVICE Tile next(KindOf kind_of) {
    while (live_ == 0) {
      if (remaining_ <= 0) return {-1, false};
      first_ += kWarpSize;
      const uint32_t kind = lane_index() < remaining_ ? kind_of(first_ + lane_index()) : 0;
      remaining_ -= kWarpSize;
      live_ = __ballot_sync(kAllLanes, kind & kSomeVisible);
      partial_ = __ballot_sync(kAllLanes, kind & kSomeHidden);
    }
    const int lane = __ffs(live_) - 1;
    live_ &= live_ - 1;
    return {first_ + lane, (partial_ >> lane & 1) != 0};
  }
};

}  // namespace fmha
