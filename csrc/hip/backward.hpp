// The backward, on CK's pipeline that keeps a tile of keys and values in registers.
//
// `dq` is zeroed float32 [batch, groups, heads, queries, key_dim], and is added to. `dk` and `dv`
// have an axis of query heads, which the caller sums over.
#pragma once

#include "hip/launch.hpp"
#include "hip/row_pass.hpp"

// After config.hpp, which they depend on.
#include <ck_tile/ops/fmha/kernel/fmha_bwd_kernel.hpp>
#include <ck_tile/ops/fmha/pipeline/block_fmha_bwd_pipeline_problem.hpp>

namespace fmha::ck {

// `V` has Element, kHeadSize, kDropout and the fields of a BackwardTuning.
template <class V>
struct Backward {
  using Element = typename V::Element;
  static constexpr int kHead = V::kHeadSize, kQueries = V::kTileQueries;
  // After the tile come the depths of the five products S, dV, dP, dK and dQ, and the head sizes.
  using Tile = sequence<kQueries, V::kTileKeys, kHead, kQueries, kHead, kQueries, 32, kHead, kHead>;
  using ByColumn = sequence<1, 4, 1>;
  using ByRow = sequence<4, 1, 1>;
  using Deep = sequence<16, 16, 32>;
  using Shallow = sequence<16, 16, 16>;
  using Shape = ck_tile::TileFmhaBwdShape<Tile, /*S=*/ByColumn, Deep, /*dV=*/ByRow, Shallow,
                                          /*dP=*/ByColumn, Deep, /*dK=*/ByRow, Shallow,
                                          /*dQ=*/ByColumn, Deep>;
  using Traits = ck_tile::TileFmhaBwdTraits</*kPadHeadDimQ=*/kVector, /*kPadHeadDimV=*/kVector,
                                            kBiasKind, /*kHasBiasGrad=*/kBias, /*kBlockPerCu=*/1>;
  using Dropout = ck_tile::BlockDropoutBwd<V::kDropout, /*IsWG32=*/false, /*IsStoreRandval=*/false>;
  using Problem = ck_tile::BlockFmhaBwdPipelineProblem<
      /*Q=*/Element, /*K=*/Element, /*V=*/Element, /*Gemm=*/Element, /*LSE=*/float, /*Acc=*/float,
      /*D=*/float, /*Bias=*/Element, /*RandValOutput=*/uint8_t, /*O=*/Element, /*OGrad=*/Element,
      /*QGrad=*/Element, /*KGrad=*/Element, /*VGrad=*/Element, /*BiasGrad=*/Element, Shape,
      /*kIsGroupMode=*/false, /*kIsDeterministic=*/false, Mask, Dropout, /*kUseTrLoad=*/false,
      Traits>;
  using Kernel = ck_tile::FmhaBwdDQDKDVKernel<ck_tile::BlockFmhaBwdDQDKDVPipeline<Problem>,
                                              Epilogue<Element>, Epilogue<Element>>;
  using Arguments = typename Kernel::Kargs;

  static constexpr int kThreads = Kernel::kBlockSize;
  static constexpr int kBlocksPerCu = Kernel::kBlockPerCu;

  static dim3 grid(const fmha_problem& p) {
    return Kernel::GridSize(p.sequences, p.groups * p.heads, p.max_keys);
  }

  // False if the block lies past the end of its sequence, or that has no queries.
  CK_TILE_HOST_DEVICE static bool fill(Arguments& a, const Call& call, dim3 block, dim3 /*grid*/) {
    const auto& [p, b] = call;
    const Site site(call, block.z, block.y);
    const int tile = block.x, query = site.queries.start, key = site.keys.start;
    if (tile * V::kTileKeys >= site.keys.length || site.queries.length == 0) return false;

    fill_inputs<V>(a, call, site);
    a.raw_scale = p.scale;
    a.scale = p.scale * ck_tile::log2e_v<float>;
    if constexpr (V::kDropout) a.scale_rp_undrop = p.scale * p.keep_scale;

    const Workspace<Element> workspace(call);
    const fmha_strides per_row = heads_first(p, p.queries, 1);
    a.lse_ptr = site.in<float>(workspace.lse, per_row, query);
    a.d_ptr = site.in<float>(workspace.delta, per_row, query);
    constexpr bool kCopied = kMaySwamp<Element>;
    const fmha_strides grad_out = kCopied ? rows_first(p, p.queries, p.value_dim) : p.grad_out;
    a.do_ptr = site.in<Element>(kCopied ? workspace.grad_out : b.grad_out, grad_out, query);
    a.stride_do = grad_out.row;

    const fmha_strides dq = heads_first(p, p.queries, p.key_dim);
    const fmha_strides dk = rows_first(p, p.keys, p.key_dim);
    const fmha_strides dv = rows_first(p, p.keys, p.value_dim);
    a.dq_acc_ptr = site.in<float>(b.dq, dq, query);
    a.dk_ptr = site.in<Element>(b.dk, dk, key);
    a.dv_ptr = site.in<Element>(b.dv, dv, key);
    a.stride_dq_acc = dq.row;
    a.stride_dk = dk.row;
    a.stride_dv = dv.row;

    if constexpr (kBias) {
      // An unwanted gradient is written too, every row over the last, which saves an instance.
      fmha_strides dbias = heads_first(p, b.grad_bias ? p.queries : 1, p.keys);
      if (!b.grad_bias) dbias.row = 0;
      void* tensor = b.grad_bias ? b.grad_bias : workspace.unused_bias;
      a.dbias_ptr = site.in<Element>(tensor, dbias, query) + key;
      a.stride_dbias = dbias.row;
    }
    return true;
  }

  CK_TILE_DEVICE static void run(const Call& call) {
    Arguments arguments{};
    if (fill(arguments, call, blockIdx, gridDim)) Kernel{}(arguments);
  }
};

template <class V>
Error backward(const fmha_problem& problem, const fmha_buffers& buffers, hipStream_t stream) {
  FMHA_TRY(launch<RowPass<typename V::Element>>({problem, buffers}, stream));
  return launch<Backward<V>>({problem, buffers}, stream);
}

}  // namespace fmha::ck
