// What a lane needs to finish its two rows of the output.
#pragma once

#include "cuda/common/sequence.cuh"

namespace fmha {

struct RowTotals {
  float normalizer[2];
  float lse[2];

  // Adds the head's sink, one more score whose value is zero, and marks a broken sequence.
  FMHA_DEVICE void complete(Sequences call, const Site& site) {
    const float* const sinks = call.buffers.sinks;
    const float sink = sinks == nullptr ? -kInfinity : sinks[site.flat_head(call.problem)];
    if (sink != -kInfinity) {
      FMHA_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float peak = fmaxf(lse[row], sink), own = __expf(lse[row] - peak);
        const float total = own + __expf(sink - peak);
        normalizer[row] *= __fdividef(own, total);
        lse[row] = peak + __logf(total);
      }
    }
    if (site.sequence.broken) normalizer[0] = normalizer[1] = lse[0] = lse[1] = kNaN;
  }
};

}  // namespace fmha
