// Runs a block's threads as coroutines.
//
// One warp at a time runs alone up to the next barrier, first to last in one block and last to
// first in the next. So a missing barrier shows as a wrong result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

inline struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

namespace warps_on_cpu {

constexpr unsigned kMaxThreads = 512, kMaxCopies = 512;
constexpr size_t kStackBytes = 128 * 1024;
enum State { kUnborn, kCollective, kBarrier, kEnded };

struct Copy {
  uint32_t to;
  int batch;
  char bytes[16];
};

struct Thread {
  jmp_buf context;
  State state;
  void (*collective)(void* const* lanes);
  void* operands;
  int batches, copy_count;
  Copy copies[kMaxCopies];
};

alignas(128) inline char shared[256 * 1024];
inline unsigned shared_bytes;
inline Thread threads[kMaxThreads];
inline char stacks[kMaxThreads][kStackBytes];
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

[[gnu::noinline]] inline void resume() {
  if (_setjmp(scheduler)) return;
  if (self().state != kUnborn) _longjmp(self().context, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  makecontext(&context, [] { kernel(), stop(kEnded); }, 0);
  setcontext(&context);
}

inline State run_warp(unsigned warp) {
  const Thread& first = threads[32 * warp];
  while (fault == nullptr && first.state != kEnded) {
    void* lanes[32];
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = 32 * warp + lane;
      resume();
      lanes[lane] = self().operands;
      require(self().state == first.state && self().collective == first.collective,
              "the lanes of a warp diverged");
    }
    if (first.state != kCollective || fault != nullptr) break;
    first.collective(lanes);
  }
  return first.state;
}

inline void run_block(unsigned warps) {
  std::memset(shared, 0xff, shared_bytes);  // All NaN.
  for (unsigned i = 0; i < 32 * warps; ++i) {
    threads[i].state = kUnborn;
    threads[i].collective = nullptr;
    threads[i].batches = threads[i].copy_count = 0;
  }
  for (unsigned ended = 0; ended == 0 && fault == nullptr;) {
    for (unsigned i = 0; i < warps; ++i) {
      ended += run_warp(blockIdx.x % 2 ? warps - 1 - i : i) == kEnded;
    }
    require(ended == 0 || ended == warps, "some warps ended while others wait at a barrier");
  }
}

}  // namespace warps_on_cpu
