// The backward's first kernel: what CK's main kernel needs of each query.
//
// It stands in for CK's own, which knows neither a gradient of the LSE, nor a float32 output, nor
// rows that a bias swamps.
#pragma once

#include "hip/site.hpp"

namespace fmha::ck {

// Only a bfloat16 bias can be so large that a row's LSE has too few bits left for its sum.
template <class Element>
constexpr bool kMaySwamp = kBias && std::is_same_v<Element, BFloat16>;
constexpr float kSwamping = 0x1p15f;
// What still fits after scaling to base 2. The backward's bias has been clamped to it.
constexpr float kLargestBias = 0x1p127f;
// How far the LSE and the scores may have been rounded, as a share of the LSE.
constexpr float kRounding = 0x1p-21f;
// Its reciprocal leaves room in bfloat16 for any ordinary gradient.
constexpr float kSmallestSum = 0x1p-80f;

// Mirrored by `workspace_bytes` in fmha/backends/ck/_backward.py.
template <class Element>
struct Workspace {
  Element* grad_out;     // [batch, queries, groups, heads, value_dim], if kMaySwamp.
  float *delta, *lse;    // [batch, groups, heads, queries]
  Element* unused_bias;  // [batch, groups, heads, keys], with a bias whose gradient is not wanted.

  CK_TILE_HOST_DEVICE explicit Workspace(const Call& call) {
    const fmha_problem& p = call.problem;
    const int64_t rows = p.batch * heads_first(p, p.queries, 1).batch;
    grad_out = static_cast<Element*>(call.buffers.workspace);
    delta = reinterpret_cast<float*>(grad_out + kMaySwamp<Element> * rows * p.value_dim);
    lse = delta + rows;
    unused_bias = reinterpret_cast<Element*>(lse + rows);
  }
};

template <class T>
struct alignas(16) Vector {
  T values[kVector];
};

// A thread for each query, as in CK's.
template <class Element>
struct RowPass {
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerCu = 2;

  static dim3 grid(const fmha_problem& p) {
    return dim3(ck_tile::integer_divide_ceil(p.max_queries, kThreads), p.groups * p.heads,
                p.sequences);
  }

  CK_TILE_DEVICE static void run(const Call& call) { run(call, blockIdx, threadIdx.x); }

  CK_TILE_HOST_DEVICE static void run(const Call& call, dim3 block, int thread) {
    const auto& [p, b] = call;
    const Site site(call, block.z, block.y);
    const int query = block.x * kThreads + thread, row = site.queries.start + query;
    if (query >= site.queries.length) return;
    const Workspace<Element> workspace(call);
    const fmha_strides per_row = heads_first(p, p.queries, 1);

    float lse = *site.in<float>(b.lse, per_row, row);
    const auto* grad_out = site.in<Element>(b.grad_out, p.grad_out, row);
    float share = 1.f;
    if constexpr (kMaySwamp<Element>) {
      // In such a row CK's weights do not add up to 1. Gradients are linear in the weights and in
      // grad_out, so the division by their sum can go to that.
      if (__builtin_isfinite(lse) && __builtin_fabsf(lse) >= kSwamping) {
        lse = ck_tile::clamp(lse, -kLargestBias, kLargestBias);
        share /= sum_of_weights(call, site, query, lse);
      }
      auto* copy = site.in<Element>(workspace.grad_out, rows_first(p, p.queries, p.value_dim), row);
      scale(copy, grad_out, p.value_dim, share);
      grad_out = copy;
    }

    float delta = p.out_is_float32
                      ? dot(site.in<float>(b.out, p.out, row), grad_out, p.value_dim)
                      : dot(site.in<Element>(b.out, p.out, row), grad_out, p.value_dim);
    if (b.grad_lse) delta -= share * *site.in<float>(b.grad_lse, per_row, row);
    // CK applies dropout's scale last, to this term too.
    *site.in<float>(workspace.delta, per_row, row) = delta / p.keep_scale;
    *site.in<float>(workspace.lse, per_row, row) = lse;
  }

  template <class T>
  CK_TILE_HOST_DEVICE static float dot(const T* left, const Element* right, int size) {
    float sum = 0.f;
    for (int start = 0; start < size; start += kVector) {
      const auto x = *reinterpret_cast<const Vector<T>*>(left + start);
      const auto y = *reinterpret_cast<const Vector<Element>*>(right + start);
      for (int i = 0; i < kVector; ++i) {
        sum +=
            ck_tile::type_convert<float>(x.values[i]) * ck_tile::type_convert<float>(y.values[i]);
      }
    }
    return sum;
  }

  CK_TILE_HOST_DEVICE static void scale(BFloat16* to, const BFloat16* from, int size,
                                        float factor) {
    for (int start = 0; start < size; start += kVector) {
      auto vector = *reinterpret_cast<const Vector<BFloat16>*>(from + start);
      for (BFloat16& value : vector.values) {
        value = ck_tile::float_to_bf16<ck_tile::bf16_rounding_mode::standard>(
            factor * ck_tile::bf16_to_float(value));
      }
      *reinterpret_cast<Vector<BFloat16>*>(to + start) = vector;
    }
  }

  // The sum of the weights that CK will compute, or 1 where rounding does not explain it: after a
  // merge it is rightly less. Moves `lse` to the highest score, which it may miss by so much
  // that every weight overflows or vanishes.
  CK_TILE_HOST_DEVICE static float sum_of_weights(const Call& call, const Site& site, int query,
                                                  float& lse) {
    constexpr float kLog2e = ck_tile::log2e_v<float>;
    const auto& [p, b] = call;
    const auto mask = ck_tile::make_generic_attention_mask_from_lr_window<Mask>(
        p.window_left, p.window_right, site.queries.length, site.keys.length, !p.bottom_right);
    const Element* q = site.in<Element>(b.q, p.q, site.queries.start + query);
    const Element* k = site.in<Element>(b.k, p.k, site.keys.start);
    const Element* bias = bias_of<Element>(call, site) + query * p.bias.row;

    // In base 2, with the roundings of CK's own scores.
    float top = -ck_tile::numeric<float>::max(), sum = 0.f;
    for (int key = 0; key < site.keys.length; ++key) {
      if (mask.IsOutOfBound(query, key)) continue;
      const float score = p.scale * kLog2e * dot(k + key * p.k.row, q, p.key_dim) +
                          kLog2e * ck_tile::type_convert<float>(bias[key]);
      const float higher = __builtin_fmaxf(top, score);
      sum = sum * __builtin_exp2f(top - higher) + __builtin_exp2f(score - higher);
      top = higher;
    }

    const float slack = kRounding * __builtin_fabsf(lse);
    if (!(top - kLog2e * lse + __builtin_log2f(sum) >= -2 * slack)) return 1.f;
    lse = top / kLog2e - slack / 2;
    for (int step = 0; step < 8 && kLog2e * lse < top; ++step) lse += slack / 6;  // One last place.
    sum *= __builtin_exp2f(top - kLog2e * lse);
    return sum >= kSmallestSum ? sum : 1.f;
  }
};

}  // namespace fmha::ck
