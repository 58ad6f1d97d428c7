// How two blocks that took different keys of a work merge their results.
//
// They trade their rows' peaks and sums, and scale their outputs to match. Each then sends one half
// of its columns into the other's queries, which the totals have shown to be free.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/sm90/wide/layout.cuh"

namespace fmha::sm90::wide {

template <class C>
class Exchange {
  using Output = Fragment<kHalfColumns>;
  static constexpr int kFours = Output::kSize / 4;

  const Params<C>& params_;
  Shared<C>& shared_;
  uint32_t parity_;

 public:
  // `works` have been merged so far.
  FMHA_DEVICE Exchange(const Params<C>& params, Shared<C>& shared, uint32_t works)
      : params_(params), shared_(shared), parity_(works % 2) {}

  // For the first warpgroup. Makes `totals` those of both blocks, and returns this one's weights.
  FMHA_DEVICE float2 pool(float2 (&totals)[2]) const {
    float4& slot = shared_.other_totals[thread() / 4];
    if (lane_column() == 0) {
      send(slot, {totals[0].x, totals[0].y, totals[1].x, totals[1].y}, shared_.totals_landed);
    }
    receive(shared_.totals_landed, kWarpSize / 4 * sizeof(float4));
    const float2 others[] = {{slot.x, slot.y}, {slot.z, slot.w}};
    float weights[2];
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float peak = fmaxf(totals[r].x, others[r].x), factor = params_.unit * kLog2E;
      const float reference = peak == -kInfinity ? 0.f : peak;
      weights[r] = fast_exp2((totals[r].x - reference) * factor);
      const float other = __fmul_rn(others[r].y, fast_exp2((others[r].x - reference) * factor));
      totals[r] = {peak, __fmul_rn(totals[r].y, weights[r]) + other};
    }
    return {weights[0], weights[1]};
  }

  // For the warpgroup whose half the other block stores. Only lanes that have rows take part.
  FMHA_DEVICE void give(const Output& output, bool has_rows) const {
    if (!has_rows) return;
    FMHA_UNROLL
    for (int i = 0; i < kFours; ++i) {
      const float* const four = output.values + 4 * i;
      send(place(i), {four[0], four[1], four[2], four[3]}, shared_.output_landed);
    }
  }

  FMHA_DEVICE void take(Output& output, bool has_rows) const {
    const int lanes = __popc(__ballot_sync(kAllLanes, has_rows));
    receive(shared_.output_landed, lanes * kFours * sizeof(float4));
    FMHA_UNROLL
    for (int i = 0; i < kFours; ++i) {
      const float4 other = has_rows ? place(i) : float4{};
      float* const four = output.values + 4 * i;
      four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
    }
  }

 private:
  FMHA_DEVICE static int thread() { return threadIdx.x % kWarpgroupThreads; }

  FMHA_DEVICE float4& place(int i) const {
    char* const half = i < kFours / 2 ? shared_.q_left.bytes : shared_.q_right.bytes;
    return reinterpret_cast<float4*>(half)[i % (kFours / 2) * kWarpgroupThreads + thread()];
  }

  // To the other block's `slot` and `barrier`.
  FMHA_DEVICE void send(float4& slot, float4 value, Barrier& barrier) const {
    const auto there = [&](const void* here) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(here), params_.rank() ^ 1);
    };
    const uint32_t to = there(&slot), signal = there(&barrier);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[%0], {%1, %2, %3, %4}, [%5];"
        :
        : "r"(to), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(signal)
        : "memory");
  }

  FMHA_DEVICE void receive(Barrier& barrier, int warp_bytes) const {
    __syncwarp();
    if (cute::elect_one_sync()) barrier.arrive_and_expect_tx(warp_bytes);
    barrier.wait(parity_);
  }
};

}  // namespace fmha::sm90::wide
