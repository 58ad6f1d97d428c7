// Finds a block's sequence and head, and fills the arguments that forward and backward share.
//
// CK's kernels run in batch mode, but each block hands them pointers to its own sequence and head,
// with batch and head strides of zero. So one instance serves every layout and any head strides,
// and only the offsets within a sequence are limited to CK's 32 bits.
#pragma once

#include "hip/config.hpp"
#include "include/fmha_params.h"

namespace fmha::ck {

// The one parameter of every kernel.
struct Call {
  fmha_problem problem;
  fmha_buffers buffers;
};

// Rows `start` to `start + length` of one batch entry.
struct Span {
  int start;
  int length;

  // Lengths can be rewritten on the device, where no host check sees them.
  CK_TILE_HOST_DEVICE static Span within(int rows, int start, int length) {
    start = ck_tile::clamp(start, 0, rows);
    return {start, ck_tile::clamp(length, 0, rows - start)};
  }
};

// One query head of one sequence.
struct Site {
  int batch, group, head;
  Span queries, keys;

  CK_TILE_HOST_DEVICE Site(const Call& call, int sequence, unsigned query_head)
      : batch(sequence),
        group(query_head / call.problem.heads),
        head(query_head % call.problem.heads),
        queries{0, call.problem.queries},
        keys{0, call.problem.keys} {
    const fmha_buffers& b = call.buffers;
    if (b.q_start == nullptr) return;
    const int query = b.q_start[sequence], key = b.k_start[sequence];
    batch = 0;
    queries = Span::within(queries.length, query, b.q_start[sequence + 1] - query);
    keys =
        Span::within(keys.length, key, b.k_len ? b.k_len[sequence] : b.k_start[sequence + 1] - key);
  }

  // This site's part of a tensor, from row `row` on.
  template <class T, class Strides>
  CK_TILE_HOST_DEVICE T* in(const void* tensor, const Strides& strides, int row) const {
    return static_cast<T*>(const_cast<void*>(tensor)) + batch * strides.batch +
           group * strides.group + head * strides.head + row * strides.row;
  }
};

// Of a contiguous [batch, rows, groups, heads, width].
CK_TILE_HOST_DEVICE fmha_strides rows_first(const fmha_problem& p, int64_t rows, int64_t width) {
  const int64_t group = p.heads * width, row = p.groups * group;
  return {rows * row, row, group, width};
}

// Of a contiguous [batch, groups, heads, rows, width].
CK_TILE_HOST_DEVICE fmha_strides heads_first(const fmha_problem& p, int64_t rows, int64_t width) {
  const int64_t head = rows * width, group = p.heads * head;
  return {p.groups * group, width, group, head};
}

template <class Element>
CK_TILE_HOST_DEVICE const Element* bias_of(const Call& call, const Site& site) {
  return site.in<Element>(call.buffers.bias, call.problem.bias, site.queries.start) +
         site.keys.start;
}

template <class V, class Arguments>
CK_TILE_HOST_DEVICE void fill_inputs(Arguments& a, const Call& call, const Site& site) {
  using Element = typename V::Element;
  using Corner = ck_tile::GenericAttentionMaskEnum;
  const auto& [p, b] = call;
  a.q_ptr = site.in<Element>(b.q, p.q, site.queries.start);
  a.k_ptr = site.in<Element>(b.k, p.k, site.keys.start);
  a.v_ptr = site.in<Element>(b.v, p.v, site.keys.start);
  a.stride_q = p.q.row;
  a.stride_k = p.k.row;
  a.stride_v = p.v.row;
  a.seqlen_q = site.queries.length;
  a.seqlen_k = site.keys.length;
  a.hdim_q = p.key_dim;
  a.hdim_v = p.value_dim;
  a.num_head_q = p.groups * p.heads;  // With the block's index, it selects the random numbers.
  a.nhead_ratio_qk = 1;
  a.window_size_left = p.window_left;
  a.window_size_right = p.window_right;
  a.mask_type = p.bottom_right ? Corner::MASK_FROM_BOTTOM_RIGHT : Corner::MASK_FROM_TOP_LEFT;
  if constexpr (kBias) {
    a.bias_ptr = bias_of<Element>(call, site);
    a.stride_bias = p.bias.row;
  }
  if constexpr (V::kDropout) {
    a.drop_seed.val = b.seed ? *b.seed : 0;  // Without one, the threshold drops nothing.
    a.drop_offset.val = 0;
    a.is_drop_seed_offset_from_host = true;  // That is, they are values and not addresses.
    a.rp_undrop = p.keep_scale;
    // CK keeps a score whose random byte is at most this.
    a.p_undrop_in_uint8_t = 255 - (p.dropout_threshold >> 8);
  }
}

}  // namespace fmha::ck
