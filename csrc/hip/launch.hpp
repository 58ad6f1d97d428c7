// Launches a stage: a type with kThreads, kBlocksPerCu, `grid(problem)` and `run(call)`.
#pragma once

#include "cuda/common/entry.cuh"
#include "hip/site.hpp"

namespace fmha::ck {

template <class Stage>
__global__ __launch_bounds__(Stage::kThreads, Stage::kBlocksPerCu) void kernel(Call call) {
#ifdef __HIP_DEVICE_COMPILE__  // Spares the host's pass instantiating the pipeline.
  Stage::run(call);
#endif
}

template <class Stage>
Error launch(Call call, hipStream_t stream) {
  const dim3 grid = Stage::grid(call.problem);
  if (grid.x == 0 || grid.y == 0) return nullptr;  // Every sequence is empty.
  void* arguments[] = {&call};
  return check(hipLaunchKernel(reinterpret_cast<const void*>(kernel<Stage>), grid, Stage::kThreads,
                               arguments, 0, stream),
               "launching a kernel");
}

}  // namespace fmha::ck
