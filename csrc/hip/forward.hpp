// The forward, on CK's pipeline that keeps the queries in registers.
//
// Its asynchronous sibling counts loads by hand in assembly, which is right or wrong by the
// compiler's version. This one leaves the counting to the compiler.
#pragma once

#include "hip/launch.hpp"

// After config.hpp, which they depend on.
#include <ck_tile/ops/fmha/kernel/fmha_fwd_kernel.hpp>
#include <ck_tile/ops/fmha/pipeline/block_fmha_pipeline_problem.hpp>
#include <ck_tile/ops/fmha/pipeline/block_fmha_pipeline_qr_ks_vs.hpp>

namespace fmha::ck {

// CK reads one element at a time where a head may be narrower than its tile. Ours end on a vector.
template <class Problem>
struct ForwardPipeline : ck_tile::BlockFmhaPipelineQRKSVS<Problem> {
  static constexpr int kAlignmentQ = kVector, kAlignmentK = kVector;
  static constexpr int kAlignmentV = kVector, kAlignmentO = kVector;
};

// `V` has Element, kHeadSize, kDropout and the fields of a ForwardTuning.
template <class V>
struct Forward {
  using Element = typename V::Element;
  static constexpr int kDepth = 32;  // Of one step of either product.
  using Waves = sequence<4, 1, 1>;
  using WaveTile = sequence<V::kTileQueries / 4, V::kTileQueries / 4, 16>;  // 32 or 16 a side.
  using Tile = sequence<V::kTileQueries, V::kTileKeys, kDepth, V::kHeadSize, kDepth, V::kHeadSize>;
  using Shape = ck_tile::TileFmhaShape<Tile, Waves, WaveTile, Waves, WaveTile,
                                       /*IsVLayoutRowMajor=*/true>;
  using Traits =
      ck_tile::TileFmhaTraits</*kPadSeqLenQ=*/true, /*kPadSeqLenK=*/true, /*kPadHeadDimQ=*/true,
                              /*kPadHeadDimV=*/true, /*kHasLogitsSoftCap=*/false, kBiasKind,
                              /*kHasBiasGrad=*/false, /*kStoreLSE=*/true, V::kDropout,
                              /*kDoFp8StaticQuant=*/false, V::kBlocksPerCu>;
  using Problem = ck_tile::BlockFmhaPipelineProblem<
      /*Q=*/Element, /*K=*/Element, /*V=*/Element, /*Sacc=*/float, /*SMPLCompute=*/float,
      /*Bias=*/Element, /*RandValOutput=*/uint8_t, /*LSE=*/float, /*P=*/Element, /*Oacc=*/float,
      /*O=*/Element, Shape, /*kIsGroupMode=*/false,
      ck_tile::ComposedAttention<0, CK_TILE_FMHA_FWD_FAST_EXP2>, Mask, /*kUseTrLoad=*/false,
      Traits>;
  using Kernel = ck_tile::FmhaFwdKernel<ForwardPipeline<Problem>, Epilogue<Element>>;
  using Arguments = typename Kernel::Kargs;

  static constexpr int kThreads = Kernel::kBlockSize;
  static constexpr int kBlocksPerCu = Kernel::kBlockPerCu;

  static dim3 grid(const fmha_problem& p) {
    return Kernel::GridSize(p.sequences, p.groups * p.heads, p.max_queries, p.value_dim);
  }

  // False if the block lies past the end of its sequence.
  CK_TILE_HOST_DEVICE static bool fill(Arguments& a, const Call& call, dim3 block, dim3 grid) {
    const auto& [p, b] = call;
    const Site site(call, block.z, block.x);
    const int tile = grid.y - 1 - block.y;  // As CK deals them: the longest of a causal mask first.
    if (tile * V::kTileQueries >= site.queries.length) return false;

    fill_inputs<V>(a, call, site);
    a.scale_s = CK_TILE_FMHA_FWD_FAST_EXP2 ? p.scale * ck_tile::log2e_v<float> : p.scale;
    const fmha_strides out = rows_first(p, p.queries, p.value_dim);
    a.o_ptr = site.in<Element>(b.out, out, site.queries.start);
    a.stride_o = out.row;
    a.lse_ptr = site.in<float>(b.lse, heads_first(p, p.queries, 1), site.queries.start);
    return true;
  }

  CK_TILE_DEVICE static void run(const Call& call) {
    Arguments arguments{};
    if (fill(arguments, call, blockIdx, gridDim)) Kernel{}(arguments);
  }
};

template <class V>
Error forward(const fmha_problem& problem, const fmha_buffers& buffers, hipStream_t stream) {
  return launch<Forward<V>>({problem, buffers}, stream);
}

}  // namespace fmha::ck
