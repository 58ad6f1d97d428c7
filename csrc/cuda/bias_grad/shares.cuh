// Adds up the splits' float32 shares of a 16-bit gradient, in a fixed order.
#pragma once

#include "cuda/bias_grad/steps.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fmha::bias_grad::hopper {

constexpr int kShareThreads = 256;
constexpr int kShareRun = 4;  // Entries for each thread.

struct Shares {
  const float* shares;
  void* gradient;
  int64_t entries;  // Of one share.
  int splits;
};

template <class Element>
__global__ void __launch_bounds__(kShareThreads) attention_add_shares(const Shares params) {
  const int64_t first = int64_t{blockIdx.x} * kShareThreads * kShareRun + threadIdx.x;
  wait_for_previous_kernel();
  float sums[kShareRun] = {};
#pragma unroll 4
  for (int split = 0; split < params.splits; ++split) {
    FMHA_UNROLL
    for (int i = 0; i < kShareRun; ++i) {
      const int64_t entry = min(first + i * kShareThreads, params.entries - 1);
      sums[i] += __ldcs(params.shares + split * params.entries + entry);
    }
  }
  FMHA_UNROLL
  for (int i = 0; i < kShareRun; ++i) {
    const int64_t entry = first + i * kShareThreads;
    if (entry < params.entries) static_cast<Element*>(params.gradient)[entry] = Element(sums[i]);
  }
}

template <class Element>
Error add_shares(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  Shares params{static_cast<const float*>(buffers.workspace), buffers.grad_bias, 1,
                problem.grad_bias_splits};
  const int sizes[] = {problem.keys, problem.queries, problem.heads, problem.groups, problem.batch};
  for (int axis = 0; axis < kAxes; ++axis) {
    if (!is_summed(problem, Axis(axis))) params.entries *= sizes[axis];
  }
  const unsigned blocks = (params.entries - 1) / (kShareThreads * kShareRun) + 1;
  return launch(attention_add_shares<Element>, params,
                {blocks, kShareThreads, 0, /*overlaps_previous=*/true}, stream);
}

}  // namespace fmha::bias_grad::hopper
