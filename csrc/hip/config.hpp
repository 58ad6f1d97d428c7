// composable_kernel, as configured for one unit. A unit defines FMHA_CK_BIAS, as 0 or 1, first.
#pragma once

// CK truncates by default, which doubles the error.
#define CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT CK_TILE_FLOAT_TO_BFLOAT16_STANDARD_ASM

#if FMHA_CK_BIAS
// A bias may be as low as bfloat16 goes. The forward would overflow in scaling it to base 2.
#define CK_TILE_FMHA_FWD_FAST_EXP2 0
// The backward scales a bias and an LSE that may be huge and equal. They cancel only if both
// products are rounded.
#pragma clang fp contract(off)
#else
#define CK_TILE_FMHA_FWD_FAST_EXP2 1
#endif

#include <ck_tile/core.hpp>
#include <ck_tile/ops/epilogue/default_2d_epilogue.hpp>
#include <ck_tile/ops/fmha/block/block_attention_bias_enum.hpp>
#include <ck_tile/ops/fmha/block/block_dropout.hpp>
#include <ck_tile/ops/fmha/block/block_masking.hpp>
#include <ck_tile/ops/fmha/block/block_position_encoding.hpp>
#include <ck_tile/ops/fmha/pipeline/tile_fmha_shape.hpp>
#include <ck_tile/ops/fmha/pipeline/tile_fmha_traits.hpp>

namespace fmha::ck {

using ck_tile::sequence;
using Float16 = ck_tile::fp16_t;
using BFloat16 = ck_tile::bf16_t;

constexpr bool kBias = FMHA_CK_BIAS;
constexpr auto kBiasKind = kBias ? ck_tile::BlockAttentionBiasEnum::ELEMENTWISE_BIAS
                                 : ck_tile::BlockAttentionBiasEnum::NO_BIAS;

// Elements in a 16-byte access. Head sizes, strides and addresses are multiples of it.
constexpr int kVector = 8;

// Every instance takes a band. Without one it is unbounded, and only the last tiles are masked.
using Mask = ck_tile::SimplifiedGenericAttentionMask<true>;

template <class Element>
using Epilogue =
    ck_tile::Default2DEpilogue<ck_tile::Default2DEpilogueProblem<float, Element, true, true>>;

}  // namespace fmha::ck
