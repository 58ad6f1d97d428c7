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

  int* progress;
  int key_tile;
  int predecessor;  // An earlier key tile that reaches this half.
  bool deterministic;

  FMHA_DEVICE bool first() const { return predecessor == kNone; }
  FMHA_DEVICE bool reports() const { return first() || deterministic; }

  FMHA_DEVICE void wait() const {
    if (predecessor < 0) return;
    while (flag().load(cuda::memory_order_acquire) <= (deterministic ? predecessor : 0)) {
    }
  }

  FMHA_DEVICE void report() const { flag().store(key_tile + 1, cuda::memory_order_release); }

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

  FMHA_DEVICE void write(Cursor<kStages>& at, const Fragment<Half::kColumns>& dq) {
    handoff.acquire(at);
    FMHA_UNROLL
    for (int block = 0; block < Half::kColumns / 8; ++block) {
      staging[at.stage()].blocks[block][threadIdx.x % kWarpgroupThreads] = dq.block(block);
    }
    flush_shared_stores();
    handoff.publish(at);
    at.advance();
  }

  // Run by one thread.
  FMHA_DEVICE void deliver(Cursor<kStages> at, Half* sums, DqTurn turn) {
    Half* const part = &staging[at.stage()];
    turn.wait();
    handoff.wait(at);
    if (turn.first()) {
      cute::SM90_BULK_COPY_S2G::copy(part, sums, sizeof(Half));
    } else {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                   :
                   : "l"(sums), "r"(cute::cast_smem_ptr_to_uint(part)), "n"(sizeof(Half))
                   : "memory");
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
    handoff.empty[at.stage()].arrive();
  }

  // Run by the same thread, before the next `deliver`.
  FMHA_DEVICE void confirm(Cursor<kStages>, DqTurn turn) {
    if (!turn.reports()) return;
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");  // Written, not merely read.
    turn.report();
  }
};

// From registers, where shared memory has no room. The writer produces a permit to write.
template <class Half>
struct DirectDqSink {
  static constexpr int kStages = 1;
  Half* destination;
  bool first;
  Pipeline<1> permit;

  FMHA_DEVICE void init() { permit.init(kOneThread, kWarpgroupWarps); }

  // A half is written in pieces, left to right.
  template <int kColumns>
  FMHA_DEVICE void write(Cursor<1>& at, const Fragment<kColumns>& dq, int column) {
    if (column == 0) permit.wait(at);
    float4* const sums = &destination->blocks[column / 8][threadIdx.x % kWarpgroupThreads];
    if (warp_uniform(first)) {
      FMHA_UNROLL
      for (int block = 0; block < kColumns / 8; ++block) {
        __stcg(sums + block * kWarpgroupThreads, dq.block(block));
      }
    } else {
      FMHA_UNROLL
      for (int block = 0; block < kColumns / 8; ++block) {
        const float4 part = dq.block(block);
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :
                     : "l"(sums + block * kWarpgroupThreads), "f"(part.x), "f"(part.y), "f"(part.z),
                       "f"(part.w)
                     : "memory");
      }
    }
    if (column + kColumns == Half::kColumns) {
      __syncwarp();
      permit.release(at);
      at.advance();
    }
  }

  // Run by one thread.
  FMHA_DEVICE void deliver(Cursor<1>, Half* sums, DqTurn turn) {
    turn.wait();
    destination = sums;
    first = turn.first();
    permit.full[0].arrive();
  }

  // Run by the same thread, before the next `deliver`.
  FMHA_DEVICE void confirm(Cursor<1> at, DqTurn turn) {
    at.advance();
    permit.acquire(at);
    if (turn.reports()) turn.report();
  }
};

}  // namespace fmha::sm90::backward
