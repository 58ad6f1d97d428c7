// The backward's first kernel: what CK's main kernel needs of each query.
//
// It stands in for CK's own, which knows neither a gradient of the LSE, nor a float32 output, nor
// rows that a bias swamps.
#pragma once

#include "hip/site.hpp"

namespace fmha::ck {

// Only a bfloat16 bias can be so large that a row's LSE has no bits left for its scores.
template <class Element>
constexpr bool kMaySwamp = kBias && std::is_same_v<Element, BFloat16>;
constexpr float kSwamping = 0x1p26f;
// What still fits after scaling to base 2. The backward's bias has been clamped to it.
constexpr float kLargestBias = 0x1p127f;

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
      // In such a row CK gives every key whose bias equals the LSE a weight of 1. Gradients are
      // linear in the weights and in grad_out, so the division by their number can go to that.
      if (__builtin_isfinite(lse) && __builtin_fabsf(lse) >= kSwamping) {
        lse = ck_tile::clamp(lse, -kLargestBias, kLargestBias);
        share /= count_ties(call, site, query, lse);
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

  // The visible keys whose bias equals `lse`; at least 1.
  CK_TILE_HOST_DEVICE static int count_ties(const Call& call, const Site& site, int query,
                                            float lse) {
    const fmha_problem& p = call.problem;
    const auto mask = ck_tile::make_generic_attention_mask_from_lr_window<Mask>(
        p.window_left, p.window_right, site.queries.length, site.keys.length, !p.bottom_right);
    const Element* bias = bias_of<Element>(call, site) + query * p.bias.row;
    int ties = 0;
    for (int key = 0; key < site.keys.length; ++key) {
      ties += !mask.IsOutOfBound(query, key) && ck_tile::type_convert<float>(bias[key]) == lse;
    }
    return ck_tile::max(ties, 1);
  }
};

}  // namespace fmha::ck
