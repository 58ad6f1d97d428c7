// The Hopper backward: row statistics, one persistent block on each SM, then the narrowing of dQ.
//
// A block keeps a tile of keys and its dK and dV, and streams the queries of every head in the
// group past it, so grouped heads need no buffer or pass of their own.
#pragma once

#include "cuda/sm90/backward/dq_writer.cuh"
#include "cuda/sm90/backward/producer.cuh"
#include "cuda/sm90/backward/row_passes.cuh"
#ifdef __CUDA_ARCH__  // The host's pass would spend seconds on the headers of wgmma.
#include "cuda/sm90/backward/narrow.cuh"
#include "cuda/sm90/backward/wide.cuh"
#endif

namespace fmha::sm90::backward {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_backward(const __grid_constant__ Params<C> params) {
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    params.q.prefetch_map();
    params.grad_out.prefetch_map();
    params.k.prefetch_map();
    params.v.prefetch_map();
    // The dQ writers read the work too.
    shared.keys.init(kOneThread, kConsumerWarps + kWarpgroups);
    shared.queries.init(kOneThread, kConsumerWarps);
    shared.grads.init(kOneThread, kConsumerWarps);
    shared.biases.init(kOneThread, kConsumerWarps);
    shared.scores.init(kConsumerWarps, kConsumerWarps);
    for (int half = 0; half < kWarpgroups; ++half) shared.dq[half].init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == 0) {
      Loader<C>(params, shared).run();
    } else if (warp <= kWarpgroups) {
      DqWriter<C>(params, shared, warp - 1).run();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
#ifdef __CUDA_ARCH__
    using Consumer = std::conditional_t<C::kNarrow, NarrowConsumer<C>, WideConsumer<C>>;
    Consumer(params, shared, warp - kWarpgroupWarps).run();
#endif
  }
}

template <class Variant>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<Variant>;
  const Sequences call{problem, buffers};
  const int heads = problem.groups * problem.query_splits;
  const int tiles = ceil_div(problem.max_keys, C::kTileKeys);

  Params<C> params;
  params.problem = problem;
  params.buffers = buffers;
  params.workspace = C::Scratch::carve(problem, buffers);
  params.schedule = Schedule::of(call, heads, problem.query_splits, tiles);
  params.schedule.spaced = problem.deterministic;
  params.schedule.whole_sections = problem.whole_strands;
  params.log2_scale = problem.scale * kLog2E;
  FMHA_TRY(params.q.encode(TensorView::of_queries(call, buffers.q, problem.q, problem.key_dim)));
  FMHA_TRY(params.grad_out.encode(
      TensorView::of_queries(call, buffers.grad_out, problem.grad_out, problem.value_dim)));
  FMHA_TRY(params.k.encode(TensorView::of_keys(call, buffers.k, problem.k, problem.key_dim)));
  FMHA_TRY(params.v.encode(TensorView::of_keys(call, buffers.v, problem.v, problem.value_dim)));
  if (C::kStagesBias) FMHA_TRY(params.bias.encode(TensorView::of_bias(call)));

  const RowPassParams<C> row_params{problem, buffers, params.workspace};
  const unsigned row_blocks = row_pass_blocks(row_params);
  LaunchShape row_shape{row_blocks, kRowPassThreads, sizeof(RecountTiles<C>),
                        /*overlaps_previous=*/true};
  const unsigned blocks = params.schedule.blocks(problem);

  FMHA_TRY(launch(problem.out_is_float32 ? attention_row_statistics<C, float>
                                         : attention_row_statistics<C, typename C::Element>,
                  row_params, row_shape, stream));
  FMHA_TRY(launch(attention_backward<C>, params,
                  {blocks, C::kThreads, sizeof(Shared<C>), /*overlaps_previous=*/true}, stream));
  // Blocks that started early would wait on the multiprocessors that are left to other streams.
  int on_device = problem.multiprocessors;
  if (int64_t{row_blocks} + blocks > problem.multiprocessors) {
    cudaDeviceGetAttribute(&on_device, cudaDevAttrMultiProcessorCount, problem.device);
  }
  row_shape.shared_bytes = 0;
  row_shape.overlaps_previous = on_device <= problem.multiprocessors;
  if constexpr (C::kStagesBias && !C::kSparse && C::kKeyDim <= 64) {
    if (const unsigned aside = problem.dq_multiprocessors) {
      return launch(attention_finish_dq_aside<C>, row_params,
                    {aside, kAsideThreads, 0, row_shape.overlaps_previous}, stream);
    }
  }
  if (C::Scratch::keeps_sums_in_dq(problem)) {
    LaunchShape shape = row_shape;
    shape.blocks = key_pass_blocks(row_params);
    FMHA_TRY(launch(attention_finish_dkv<C>, row_params, shape, stream));
  }
  return launch(attention_finish_dq<C>, row_params, row_shape, stream);
}

}  // namespace fmha::sm90::backward
