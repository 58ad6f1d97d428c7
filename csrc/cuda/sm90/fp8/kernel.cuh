// The FP8 forward. It is the Hopper forward with other consumers, and with the producer's spare
// warps transposing the values.
#pragma once

#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm90/forward/cache_producer.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/fp8/scale_copier.cuh"
#include "cuda/sm90/launch.cuh"
#ifdef __CUDA_ARCH__  // The host's pass would spend seconds on the headers of wgmma.
#include "cuda/sm90/fp8/consumer.cuh"
#endif

namespace fmha::sm90::fp8 {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_forward_fp8(const __grid_constant__ Params<C> params) {
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    params.q.prefetch_map();
    params.k.prefetch_map();
    params.v.prefetch_map();
    shared.queries.init(kOneThread, C::kConsumerWarps);
    shared.keys.init(kOneThread, C::kConsumerWarps);
    shared.values.init(kOneThread, C::kConsumerWarps);
    shared.transposed.init(C::kTransposingWarps, kOneThread);
    shared.is_finished = false;
    if constexpr (C::kCache) shared.crew.init();
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x < C::kConsumerWarps) {
    shared.seats[threadIdx.x] = Seat::of(threadIdx.x, params.dealing.tile_rows);
  }
  if (warp == 0) {
    shared.quarters[threadIdx.x] = 0x28282828;
    flush_shared_stores();
  }
  if constexpr (C::kScalesByKey) {
    if (threadIdx.x < C::kTileKeys) shared.ones[threadIdx.x] = 1.f;
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp >= kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
#ifdef __CUDA_ARCH__
    Consumer<C>(params, shared, warp - kWarpgroupWarps).run();
#endif
  } else {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp >= C::kCopyingWarps) {
      UnownedRows(params.call(), threadIdx.x - C::kCopyingWarps * kWarpSize,
                  C::kTransposingWarps * kWarpSize)
          .clear_output<typename C::Element>();
      if constexpr (C::kScalesByKey) {
        ScaleCopier<C>(params, shared).run(warp - C::kCopyingWarps);
      } else {
        Transposer<C>(shared).run(warp - C::kCopyingWarps);
      }
    } else if constexpr (C::kCache) {
      forward::CacheProducer<C>(params, shared).run(warp);
    } else {
      forward::Producer<C>(params, shared).run();
    }
  }
}

inline fmha_strides in_pairs(const fmha_strides& codes) {
  return {codes.batch / 2, codes.row / 2, codes.group / 2, codes.head / 2};
}

template <class Variant>
Error run(const fmha_fp8_problem& sizes, const fmha_fp8_buffers& tensors, cudaStream_t stream) {
  using C = Config<Variant>;
  const fmha_problem& problem = sizes.attention;
  const fmha_buffers& buffers = tensors.attention;
  const Sequences call{problem, buffers};
  Params<C> params;
  params.problem = problem;
  params.buffers = buffers;
  params.dealing = Dealing::of(call, C::kTileQueries);
  params.unit = C::kScores == kCapped ? problem.scale / problem.softcap : problem.scale * kLog2E;
  params.runs = Runs::of(call, C::kTileKeys);
  params.q_scale = {tensors.q_scale, sizes.q_scale, sizes.q_block};
  params.k_scale = {tensors.k_scale, sizes.k_scale, sizes.k_block};
  params.v_scale = {tensors.v_scale, sizes.v_scale, sizes.v_block};
  params.score_offsets = tensors.score_offsets;
  params.blocks_by_sequence = sizes.blocks_by_sequence;

  const int key_pairs = problem.key_dim / 2, value_pairs = problem.value_dim / 2;
  FMHA_TRY(params.q.encode(TensorView::of_queries(call, buffers.q, in_pairs(problem.q), key_pairs),
                           problem.packed_heads));
  FMHA_TRY(encode_keys(params.k, call, params.runs, buffers.k, in_pairs(problem.k), key_pairs));
  FMHA_TRY(encode_keys(params.v, call, params.runs, buffers.v, in_pairs(problem.v), value_pairs));
  if (C::kStagesOutput && !problem.out_is_float32) {
    FMHA_TRY(params.out.encode(
        TensorView::of_queries(call, buffers.out, problem.out, problem.value_dim)));
  }

  const MergeParams merge{problem, buffers, /*unit=*/kLn2, /*keep_scale=*/1.f};
  return launch_forward<C>(attention_forward_fp8<C>, params, merge, sizeof(Shared<C>),
                           /*cluster_blocks=*/1, C::kTileKeys, key_pairs + value_pairs, stream);
}

}  // namespace fmha::sm90::fp8
