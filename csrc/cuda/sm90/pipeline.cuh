// How the warps of a block hand buffers and turns to each other.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/tile.cuh"

namespace fmha::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// One lane arrives at a barrier for its whole warp. compute-sanitizer's racecheck cannot follow
// that, so in a build for it every lane does.
#ifdef FMHA_FOR_RACECHECK
constexpr int kWarpArrivals = kWarpSize;
#else
constexpr int kWarpArrivals = 1;
#endif

// A place in a ring of buffers. Each side of a pipeline keeps its own.
template <int kStages>
struct Cursor {
  // With a power of two, both are bits of the count. Otherwise the parity is its top bit.
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;
  static constexpr uint32_t kParityBit = kPowerOfTwo ? kStages : 1u << 31;
  uint32_t count = 0;

  FMHA_DEVICE uint32_t stage() const { return count % kParityBit; }
  FMHA_DEVICE uint32_t parity() const { return count / kParityBit % 2; }
  FMHA_DEVICE Cursor next() const {
    return {count + (!kPowerOfTwo && stage() == kStages - 1 ? kParityBit - (kStages - 1) : 1)};
  }
  FMHA_DEVICE void advance() { *this = next(); }
};

// Starts a copy of four bytes, through the L1 cache.
FMHA_DEVICE void copy_word(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :
               : "r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global)
               : "memory");
}

// Keeps a barrier's phase open until the words that this thread has copied have landed.
FMHA_DEVICE void hold_for_words(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];"
               :
               : "r"(cute::cast_smem_ptr_to_uint(&barrier))
               : "memory");
}

constexpr int kOneThread = 0;  // In place of a count of warps.

// A ring of buffers: the producer calls `acquire` and then has `full` signalled, by TMA or by
// `publish`; consumers call `wait` and then `release`. Every call is made by a whole warp.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  // A stage also waits for `publishing_warps`, which store into it beside the producer's copy.
  FMHA_DEVICE void init(int producer_warps, int consumer_warps, int publishing_warps = 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(max(producer_warps * kWarpArrivals, 1) + publishing_warps * kWarpArrivals);
      empty[stage].init(max(consumer_warps * kWarpArrivals, 1));
    }
  }

  FMHA_DEVICE void acquire(Cursor<kStages> at) { empty[at.stage()].wait(at.parity() ^ 1); }
  FMHA_DEVICE void publish(Cursor<kStages> at) { arrive(full[at.stage()]); }
  FMHA_DEVICE void wait(Cursor<kStages> at) { full[at.stage()].wait(at.parity()); }
  FMHA_DEVICE void release(Cursor<kStages> at) { arrive(empty[at.stage()]); }

  // For a buffer that the warp has only just read into `loaded`, four words a load. A signal does
  // not wait for loads, and the next copy could then overtake them. So the lane that signals, which
  // may be any, is picked by what they return.
  template <int kColumns>
  FMHA_DEVICE void release(Cursor<kStages> at, const PackedFragment<kColumns>& loaded) {
    uint32_t mixed = 0;
    FMHA_UNROLL
    for (int i = 0; i < loaded.kSize; i += 4) mixed |= loaded.words[i];
    const int lane = __ballot_sync(kAllLanes, mixed != 0) % kWarpSize;
    arrive_in_lane(kWarpArrivals > 1 ? lane_index() : lane, empty[at.stage()]);
  }

  // In a main loop, a branch costs as much as twenty instructions.
  FMHA_DEVICE void release_if(bool is_due, Cursor<kStages> at) {
    arrive_in_lane(!is_due ? -1 : kWarpArrivals > 1 ? lane_index() : 0, empty[at.stage()]);
  }

  // Whether a `wait` can be left out. A warp may ask while it has nothing else to do.
  FMHA_DEVICE bool is_full(Cursor<kStages> at) {
    return __all_sync(kAllLanes, full[at.stage()].test_wait(at.parity()));
  }

  // Acquires the next stage, has one lane run `write(stage)` and then `copy(stage, barrier)` for
  // `bytes`, and moves on.
  template <class Write, class Copy>
  FMHA_DEVICE void produce(Cursor<kStages>& at, int bytes, Write write, Copy copy) {
    acquire(at);
    if (cute::elect_one_sync()) {
      write(at.stage());
      full[at.stage()].arrive_and_expect_tx(bytes);
      copy(at.stage(), reinterpret_cast<uint64_t*>(&full[at.stage()]));
    }
    at.advance();
  }

  template <class Copy>
  FMHA_DEVICE void produce(Cursor<kStages>& at, int bytes, Copy copy) {
    produce(at, bytes, [](int) {}, copy);
  }

  // With nothing in it.
  FMHA_DEVICE void produce(Cursor<kStages>& at) {
    produce(at, 0, [](int, uint64_t*) {});
  }

  // For a stage that also takes words: all lanes run `copy_words()`, after TMA has started.
  template <class Copy, class CopyWords>
  FMHA_DEVICE void produce_with_words(Cursor<kStages>& at, int bytes, Copy copy,
                                      CopyWords copy_words) {
    Barrier& barrier = full[at.stage()];
    acquire(at);
    const bool leads = cute::elect_one_sync();
    if (leads) copy(at.stage(), reinterpret_cast<uint64_t*>(&barrier));
    copy_words();
    hold_for_words(barrier);
    __syncwarp();
    if (leads) barrier.arrive_and_expect_tx(bytes);
    at.advance();
  }

  FMHA_DEVICE static void arrive(Barrier& barrier) {
    if (kWarpArrivals > 1 || cute::elect_one_sync()) barrier.arrive();
  }

  FMHA_DEVICE static void arrive_in_lane(int lane, Barrier& barrier) {
    asm volatile(
        "{.reg .pred own; setp.eq.s32 own, %0, %1; @own mbarrier.arrive.shared.b64 _, [%2];}"
        :
        : "r"(lane), "r"(lane_index()), "r"(cute::cast_smem_ptr_to_uint(&barrier))
        : "memory");
  }
};

// Makes a warp's stores to shared memory visible to TMA and wgmma, ahead of one lane's signal.
FMHA_DEVICE void flush_shared_stores() {
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
}

// Warpgroups take turns at starting their products, so that the softmax of one runs under the
// products of another. Warpgroup w waits on hardware barrier w, which its predecessor signals.
template <int kWarpgroups>
struct Turns {
  int own;

  FMHA_DEVICE explicit Turns(int warpgroup) : own(warpgroup) {
    // The last passes the first turn. A predicate, unlike a branch, keeps the warp provably whole.
    constexpr int kFirstBarrier = int(cutlass::arch::ReservedNamedBarriers::FirstUserBarrier);
    asm volatile("{.reg .pred last; setp.eq.s32 last, %0, %1; @last bar.arrive %2, %3;}"
                 :
                 : "r"(own), "n"(kWarpgroups - 1), "n"(kFirstBarrier), "n"(2 * kWarpgroupThreads));
  }

  FMHA_DEVICE void wait() const { cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, own); }

  FMHA_DEVICE void pass() const {
    const uint32_t next = own + 1 == kWarpgroups ? 0 : own + 1;
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, next);
  }
};

// What the block was launched with, less the producer's share, among the consumers.
constexpr int consumer_registers(int warpgroups, int producer_registers) {
  const int at_launch = 65536 / ((warpgroups + 1) * kWarpgroupThreads) / 8 * 8;
  return (at_launch * (warpgroups + 1) - producer_registers) / warpgroups / 8 * 8;
}

// A buffer that only some variants have.
struct Absent {};
template <bool kPresent, class Buffer>
using Optional = std::conditional_t<kPresent, Buffer, Absent>;

template <class Storage>
FMHA_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes, "the tiles do not fit in shared memory");
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

}  // namespace fmha::sm90
