// Runs a block's threads as coroutines.
//
// One warp at a time runs alone until it must wait for another, first to last in one block and last
// to first in the next. So a missing barrier shows as a wrong result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace warps_on_cpu {

constexpr unsigned kMaxThreads = 1024, kMaxCopies = 512;
constexpr size_t kStackBytes = 128 * 1024;
enum State { kUnborn, kReady, kCollective, kWaiting, kEnded };

struct Copy {
  uint32_t to;
  int batch;
  char bytes[16];
};

struct Thread {
  jmp_buf context;
  State state;
  void (*collective)(void* const* lanes);
  bool (*is_over)(void* operands);  // Its wait.
  void* operands;
  int batches, copy_count;
  Copy copies[kMaxCopies];
};

struct NamedBarrier {
  unsigned arrivals, phase;
};

alignas(1024) inline char shared[256 * 1024];
inline unsigned shared_bytes;
inline Thread threads[kMaxThreads];
inline char stacks[kMaxThreads][kStackBytes];
inline NamedBarrier named_barriers[16];
inline jmp_buf scheduler;
inline void (*kernel)();
inline const char* fault;

inline void require(bool condition, const char* message) {
  if (!condition && fault == nullptr) fault = message;
}

inline Thread& self() { return threads[threadIdx.x]; }

// swapcontext would make a system call at every switch.
[[gnu::noinline]] inline void stop(State state) {
  self().state = state;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

// Returns after `function` has run once, on the operands of all 32 lanes.
inline void together(void (*function)(void* const*), void* operands) {
  self().collective = function;
  self().operands = operands;
  stop(kCollective);
}

template <class Condition>
void wait_until(Condition condition) {
  self().is_over = [](void* own) { return (*static_cast<Condition*>(own))(); };
  self().operands = &condition;
  stop(kWaiting);
}

inline void arrive(int index, unsigned count) {
  NamedBarrier& barrier = named_barriers[index];
  if (++barrier.arrivals == count) barrier = {0, barrier.phase + 1};
}

inline void arrive_and_wait(int index, unsigned count) {
  const unsigned phase = named_barriers[index].phase;
  arrive(index, count);
  wait_until([=] { return named_barriers[index].phase != phase; });
}

[[gnu::noinline]] inline void resume() {
  if (_setjmp(scheduler)) return;
  if (self().state != kUnborn) _longjmp(self().context, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  makecontext(&context, [] { kernel(), stop(kEnded); }, 0);
  setcontext(&context);
}

// Runs each lane that can up to its next stop, and then the collective that all may have reached.
inline bool advance_warp(unsigned warp) {
  Thread* const first = threads + 32 * warp;
  bool moved = false, is_gathered = true;
  void* lanes[32];
  for (unsigned lane = 0; lane < 32; ++lane) {
    threadIdx.x = 32 * warp + lane;
    Thread& own = self();
    if (own.state <= kReady || (own.state == kWaiting && own.is_over(own.operands))) {
      resume();
      moved = true;
    }
    lanes[lane] = own.operands;
    is_gathered &= own.state == kCollective && own.collective == first->collective;
  }
  if (!is_gathered || fault != nullptr) return moved;
  first->collective(lanes);
  for (unsigned lane = 0; lane < 32; ++lane) first[lane].state = kReady;
  return true;
}

inline void run_block() {
  std::memset(shared, 0xff, shared_bytes);  // All NaN.
  std::memset(named_barriers, 0, sizeof(named_barriers));
  for (unsigned i = 0; i < blockDim.x; ++i) {
    threads[i].state = kUnborn;
    threads[i].batches = threads[i].copy_count = 0;
  }
  const unsigned warps = blockDim.x / 32;
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned i = 0; i < warps; ++i) {
      while (fault == nullptr && advance_warp(blockIdx.x % 2 ? warps - 1 - i : i)) moved = true;
    }
  }
  for (unsigned i = 0; i < blockDim.x; ++i) {
    require(threads[i].state != kCollective, "the lanes of a warp diverged, or one waits for ever");
    require(threads[i].state == kEnded, "a thread waits for ever");
  }
}

}  // namespace warps_on_cpu
