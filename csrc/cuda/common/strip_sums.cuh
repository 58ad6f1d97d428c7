// Float32 sums for the dQ of a strip: up to 16 queries, which one warp holds as a fragment.
//
// A whole strip lies in register order, so that a warp's every access is one run of memory. A
// sequence's last strip may have fewer rows, and is then a plain matrix of just those. So the sums
// take 4 bytes for each element, however short the sequences are.
#pragma once

#include "cuda/common/store.cuh"

namespace fmha {

// Its rows have kWidth columns. In register order, a lane has runs of kRun values.
template <int kWidth, int kRun = 4>
struct StripSums {
  float* first;
  int rows;  // May exceed 16, or be negative.

  // Calls `visit(run, value)` for each run of a lane's fragment that starts at `column`. `run` is
  // the address of a float, float2 or float4, and `value` is the index of its first.
  template <int kColumns, class Visit>
  FMHA_DEVICE void for_each_run(int column, Visit visit) const {
    if (!FMHA_RARELY(rows < kFragmentRows)) {
      using Run = std::conditional_t<kRun == 4, float4, float>;
      Run* const own = reinterpret_cast<Run*>(first + column * kFragmentRows) + lane_index();
      FMHA_UNROLL
      for (int run = 0; run < kColumns / 2 / kRun; ++run) visit(own + run * kWarpSize, run * kRun);
    } else {
      using Run = std::conditional_t<kRun == 4, float2, float>;
      float* const own = first + lane_row() * kWidth + column + lane_column();
      FMHA_UNROLL
      for (int i = 0; i < kColumns / 2; i += sizeof(Run) / sizeof(float)) {
        const int down = i / 2 % 2 * 8;
        if (lane_row() + down >= rows) continue;
        visit(reinterpret_cast<Run*>(own + down * kWidth + i / 4 * 8 + i % 2), i);
      }
    }
  }

  // Calls `put(address, values)` for each run.
  template <int kColumns, class Put>
  FMHA_DEVICE void write(const Fragment<kColumns>& fragment, int column, Put put) const {
    for_each_run<kColumns>(column, [&](auto* run, int value) {
      std::decay_t<decltype(*run)> values;
      memcpy(&values, fragment.values + value, sizeof(values));
      put(run, values);
    });
  }

  // Rows past the end are zeros. The sums are read once, so they need no room in a cache.
  FMHA_DEVICE Fragment<kWidth> read() const {
    Fragment<kWidth> fragment{};
    for_each_run<kWidth>(0, [&](auto* run, int value) {
      const auto values = __ldcs(run);
      memcpy(fragment.values + value, &values, sizeof(values));
    });
    return fragment;
  }

  // Into the L2 cache. A lane takes one line.
  FMHA_DEVICE void prefetch() const {
    constexpr int kLineValues = 32;
    static_assert(kFragmentRows * kWidth <= kWarpSize * kLineValues);
    const int own = lane_index() * kLineValues;
    if (own < min(rows, kFragmentRows) * kWidth) prefetch_line(first + own);
  }

  FMHA_DEVICE void clear() const {
    const int runs = min(rows, kFragmentRows) * (kWidth / 4);
    FMHA_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const int run = i * kWarpSize + lane_index();
      if (run < runs) reinterpret_cast<float4*>(first)[run] = {};
    }
  }
};

}  // namespace fmha
