// How a warpgroup's half of a dQ tile gets into the float32 workspace.
//
// The first key tile that reaches a half stores it, which saves zeroing and re-reading the
// workspace; the others add to it once that has happened. In deterministic mode each waits for the
// one just before it. Either way a block waits only for earlier tickets, whose blocks are running,
// so it cannot deadlock. A writer warp does the waiting for each warpgroup.
// Under a sparse mask the workspace may start as zeros instead, and then nobody waits.
#pragma once

#include <cuda/atomic>

#include "cuda/sm90/backward/workspace.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fmha::sm90::backward {

struct DqTurn {
  // In place of a predecessor: no earlier key tile reaches the half; or it started as zeros.
  static constexpr int kNone = -1, kZeros = -2;

  float* sums;
  int* progress;
  int rows;         // Of the half, that are queries.
  int predecessor;  // An earlier key tile that reaches this half.

  FMHA_DEVICE bool first() const { return predecessor == kNone; }

  FMHA_DEVICE bool has_come(bool deterministic) const {
    return predecessor < 0 ||
           flag().load(cuda::memory_order_acquire) > (deterministic ? predecessor : 0);
  }

  FMHA_DEVICE void report(int key_tile) const {
    flag().store(key_tile + 1, cuda::memory_order_release);
  }

  FMHA_DEVICE cuda::atomic_ref<int, cuda::thread_scope_device> flag() const {
    return cuda::atomic_ref<int, cuda::thread_scope_device>(*progress);
  }
};

// Through shared memory and one bulk copy. The warpgroup produces, and its writer consumes.
template <class Half, int Stages>
struct StagedDqSink {
  static constexpr int kStages = Stages;
  Half staging[kStages];
  Pipeline<kStages> handoff;

  FMHA_DEVICE void init() { handoff.init(kWarpgroupWarps, kOneThread); }

  FMHA_DEVICE void acquire(Cursor<kStages> at) { handoff.acquire(at); }

  // After `acquire`. `rows` of the half are queries, and the warp's start at `row`.
  FMHA_DEVICE void write(Cursor<kStages>& at, const Fragment<Half::kColumns>& dq, int rows,
                         int row) {
    Half::strip(staging[at.stage()].values, rows, row).write(dq, 0, [](auto* to, auto part) {
      *to = part;
    });
    __syncwarp();
    handoff.publish(at);
    at.advance();
  }

  // Run by one thread, whose turn has come. With `must_land`, the sums have the half on return.
  FMHA_DEVICE void deliver(Cursor<kStages> at, const DqTurn& turn, bool must_land) {
    Half* const part = &staging[at.stage()];
    const int bytes = min(turn.rows, kWarpgroupRows) * Half::kColumns * int{sizeof(float)};
    handoff.wait(at);
    cutlass::arch::fence_view_async_shared();  // Here, so that no warpgroup has to wait for it.
    if (bytes > 0 && turn.first()) {
      cute::SM90_BULK_COPY_S2G::copy(part, turn.sums, bytes);
    } else if (bytes > 0) {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                   :
                   : "l"(turn.sums), "r"(cute::cast_smem_ptr_to_uint(part)), "r"(bytes)
                   : "memory");
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
    handoff.empty[at.stage()].arrive();
    if (must_land) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
};

// Unlike atomicAdd, these need not ask which kind of memory an address is in.
FMHA_DEVICE void add_to_global(float4* sums, float4 part) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(sums), "f"(part.x), "f"(part.y), "f"(part.z), "f"(part.w)
               : "memory");
}

FMHA_DEVICE void add_to_global(float2* sums, float2 part, bool is_wanted = true) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.s32 wanted, %3, 0; @wanted red.global.add.v2.f32 [%0], {%1, "
      "%2};}"
      :
      : "l"(sums), "f"(part.x), "f"(part.y), "r"(int{is_wanted})
      : "memory");
}

// From registers, where shared memory has no room. The writer produces a permit to write.
template <class Half>
struct DirectDqSink {
  struct alignas(16) Permit {
    float* sums;
    int rows;
    int first;
  };

  static constexpr int kStages = 1;
  Permit current;
  Pipeline<1> permits;

  FMHA_DEVICE void init() { permits.init(kOneThread, kWarpgroupWarps); }

  // A load from shared memory would queue behind the writes, so a warp takes a copy first.
  FMHA_DEVICE Permit open(Cursor<1> at) {
    permits.wait(at);
    const uintptr_t sums = reinterpret_cast<uintptr_t>(current.sums);
    const uintptr_t high = warp_uniform(sums >> 32);
    return {reinterpret_cast<float*>(high << 32 | uint32_t(warp_uniform(sums))),
            warp_uniform(current.rows), warp_uniform(current.first)};
  }

  // A half is written in pieces.
  template <int kColumns>
  FMHA_DEVICE static void write(const Permit& permit, const Fragment<kColumns>& dq, int row,
                                int column) {
    const auto sums = Half::strip(permit.sums, permit.rows, row);
    if (permit.first) {
      sums.write(dq, column, [](auto* to, auto part) { __stcg(to, part); });
    } else {
      sums.write(dq, column, [](auto* to, auto part) { add_to_global(to, part); });
    }
  }

  FMHA_DEVICE void close(Cursor<1>& at) {
    __syncwarp();
    permits.release(at);
    at.advance();
  }

  // Run by one thread, whose turn has come. The half is on its way on return, and a report follows
  // it.
  FMHA_DEVICE void deliver(Cursor<1> at, const DqTurn& turn, bool) {
    permits.acquire(at);  // Another lane has, but racecheck cannot follow that.
    current = {turn.sums, turn.rows, turn.first()};
    permits.full[0].arrive();
    at.advance();
    permits.acquire(at);
  }
};

}  // namespace fmha::sm90::backward
