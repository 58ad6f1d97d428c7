// The Hopper forward: one persistent block on each SM, with a producer warp and two to four
// consumer warpgroups.
#pragma once

#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm90/forward/cache_producer.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/head_start.cuh"
#include "cuda/sm90/launch.cuh"
#ifdef __CUDA_ARCH__  // The host's pass would spend seconds on the headers of wgmma.
#include "cuda/sm90/forward/consumer.cuh"
#endif

namespace fmha::sm90::forward {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_forward(const __grid_constant__ Params<C> params) {
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    params.q.prefetch_map();
    params.k.prefetch_map();
    params.v.prefetch_map();
    shared.queries.init(kOneThread, C::kConsumerWarps);
    shared.keys.init(kOneThread, C::kConsumerWarps, /*publishing_warps=*/C::kKeyMask);
    shared.values.init(kOneThread, C::kConsumerWarps);
    shared.biases.init(kOneThread, C::kConsumerWarps);
    if constexpr (C::kCache) shared.crew.init();
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x < C::kConsumerWarps) {
    shared.seats[threadIdx.x] = Seat::of(threadIdx.x, params.dealing.tile_rows);
  }
  __syncthreads();
  if constexpr (!C::kCache) wait_for_previous_kernel();  // Else only the agenda's reader must.

  // This way round, the producer's code comes first: see launch.cuh.
  if (warp >= kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
#ifdef __CUDA_ARCH__
    Consumer<C>(params, shared, warp - kWarpgroupWarps).run();
#endif
  } else {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    constexpr int kProducers = (C::kCache ? kSpareWarp : 1) * kWarpSize;
    if (warp >= kProducers / kWarpSize) {
      if constexpr (C::kCache) {
        HeadStart(params.call(), params.runs, /*is_latent=*/false).run(shared.crew);
      }
      UnownedRows(params.call(), threadIdx.x - kProducers, kWarpgroupThreads - kProducers)
          .clear_output<typename C::Element>();
    } else if constexpr (C::kCache) {
      CacheProducer<C>(params, shared).run(warp);
    } else {
      Producer<C>(params, shared).run();
    }
  }
}

template <class Variant>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<Variant>;
  const Sequences call{problem, buffers};
  Params<C> params;
  params.problem = problem;
  params.buffers = buffers;
  params.dealing = Dealing::of(call, C::kTileQueries);
  params.log2_scale = problem.scale * kLog2E;
  params.runs = Runs::of(call, C::kTileKeys);
  FMHA_TRY(params.q.encode(TensorView::of_queries(call, buffers.q, problem.q, problem.key_dim),
                           problem.packed_heads));
  FMHA_TRY(encode_keys(params.k, call, params.runs, buffers.k, problem.k, problem.key_dim));
  FMHA_TRY(encode_keys(params.v, call, params.runs, buffers.v, problem.v, problem.value_dim));
  if (C::kStagesBias) FMHA_TRY(params.bias.encode(TensorView::of_bias(call)));
  if (C::kStagesOutput && !problem.out_is_float32) {
    FMHA_TRY(params.out.encode(
        TensorView::of_queries(call, buffers.out, problem.out, problem.value_dim)));
  }

  return launch_forward<C>(attention_forward<C>, params, MergeParams::of<C>(call),
                           sizeof(Shared<C>), /*cluster_blocks=*/1, C::kTileKeys,
                           problem.key_dim + problem.value_dim, stream);
}

}  // namespace fmha::sm90::forward
