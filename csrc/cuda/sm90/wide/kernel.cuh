// The Hopper forward for heads above 256, latent attention among them. layout.cuh explains it.
#pragma once

#include "cuda/common/unowned_rows.cuh"
#include "cuda/sm90/head_start.cuh"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/wide/producer.cuh"
#ifdef __CUDA_ARCH__  // The host's pass would spend seconds on the headers of wgmma.
#include "cuda/sm90/wide/consumer.cuh"
#endif

namespace fmha::sm90::wide {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_wide(const __grid_constant__ Params<C> params) {
  Shared<C>& shared = shared_storage<Shared<C>>();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    params.q.prefetch_map();
    params.k.prefetch_map();
    if (!params.is_latent) params.v.prefetch_map();
    shared.queries.init(kOneThread, 2 * kWarpgroupWarps);
    shared.handovers.init(kWarpgroupWarps, kWarpgroupWarps);
    shared.lefts.init(kOneThread, kWarpgroupWarps << params.shares_copies());
    shared.rights.init(kOneThread, kWarpgroupWarps << params.shares_copies());
    shared.tickets.init(kOneThread, kOneThread);
    shared.totals_landed.init(kWarpgroupWarps);
    shared.output_landed.init(kWarpgroupWarps);
    shared.crew.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (params.is_paired()) cute::cluster_arrive_relaxed();
  if (params.is_paired() && warp != kDealingWarp) cute::cluster_wait();

  // This way round, the producer's code comes first: see launch.cuh.
  if (warp >= kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
#ifdef __CUDA_ARCH__
    Consumer<C>(params, shared, warp % kWarpgroupWarps).run(/*half=*/warp / kWarpgroupWarps - 1);
#endif
    // Neither block may end while the other can still signal it.
    __syncwarp();
    if (params.is_paired()) cute::cluster_sync();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp < kSpareWarp) {
      Producer<C>(params, shared).run(warp);
    } else {
      C::kCache ? HeadStart(params.call(), params.runs, params.is_latent).run(shared.crew)
                : wait_for_previous_kernel();
      UnownedRows(params.call(), lane_index(), kWarpSize).clear_output<typename C::Element>();
    }
    __syncwarp();
    if (params.is_paired()) cute::cluster_sync();
  }
}

// Whether the value is a view of the key's first columns. Only a call's addresses can tell.
inline bool is_latent(Sequences call) {
  const fmha_strides &k = call.problem.k, &v = call.problem.v;
  return call.buffers.k == call.buffers.v && call.problem.value_dim <= call.problem.key_dim &&
         k.batch == v.batch && k.row == v.row && k.group == v.group;
}

template <class C>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, Pairing pairing,
          cudaStream_t stream) {
  const Sequences call{problem, buffers};
  Params<C> params;
  params.problem = problem;
  params.buffers = buffers;
  params.dealing = Dealing::of(call, kWarpgroupRows << (pairing == kByRows));
  params.runs = Runs::of(call, C::kTileKeys);
  params.is_latent = is_latent(call);
  params.pairing = pairing;
  // Plain scores are masked and compared before they are scaled.
  params.modifies =
      kUnitHasFunction || problem.softcap != 0 || buffers.alibi_slopes || problem.scale <= 0;
  params.unit = params.modifies ? 1.f : problem.scale;
  FMHA_TRY(params.q.encode(TensorView::of_queries(call, buffers.q, problem.q, problem.key_dim),
                           std::max(problem.packed_heads >> (pairing == kByRows), 1)));
  FMHA_TRY(encode_keys(params.k, call, params.runs, buffers.k, problem.k, problem.key_dim));
  if (!params.is_latent) {
    FMHA_TRY(encode_keys(params.v, call, params.runs, buffers.v, problem.v, problem.value_dim));
  }
  return launch_forward<C>(attention_wide<C>, params, {problem, buffers, params.unit, 1.f},
                           sizeof(Shared<C>), 1 + (pairing != kAlone),
                           C::kTileKeys << (pairing == kByKeys),
                           problem.key_dim + problem.value_dim * !params.is_latent, stream);
}

// All ways are the same kernel.
template <class Variant>
Error run(const fmha_problem& problem, const fmha_buffers& buffers, cudaStream_t stream) {
  using C = Config<typename Variant::Element, Variant::kKeyDim, Variant::kCache>;
  return run<C>(problem, buffers, Pairing(Variant::kPairing), stream);
}

}  // namespace fmha::sm90::wide
