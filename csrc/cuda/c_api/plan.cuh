// Turns checked arguments into the kernels' parameters, and lays out the workspace.
//
// The work is divided as in fmha/backends/cutlass/_sm80/backward.py; a test holds the two equal.
#pragma once

#include "cuda/c_api/checks.cuh"
#include "cuda/c_api/library.cuh"
#include "cuda/c_api/passes.cuh"
#include "cuda/common/row_terms.cuh"

namespace fmha::c_api {

// A gradient, and where the kernels write it: there, or to zeroed float32 sums.
struct Gradient {
  void* result;
  void* written;
  int64_t values;
  bool accumulated;
};

class Plan {
 public:
  fmha_problem problem{};
  fmha_buffers buffers{};
  MaskTiles tiles{};
  Gradient gradients[3] = {};
  size_t workspace_bytes = 0;

  Plan(const fmha_args& args, fmha_direction direction, const Variant& variant,
       const Device& device)
      : args_(args), group_size_(args.heads / args.kv_heads) {
    problem.device = device.index;
    problem.multiprocessors = device.multiprocessors;
    describe_tensors();
    describe_scores();
    if (args.mask.data) describe_mask();
    if (direction == FMHA_BACKWARD) describe_backward(variant);
  }

 private:
  static constexpr int kMinSplitRows = 512, kCausalRounds = 4;
  static constexpr size_t kPieceAlignment = 256;

  const fmha_args& args_;
  const int group_size_;

  template <class T>
  T* reserve(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(args_.workspace) + workspace_bytes;
    workspace_bytes +=
        (count * sizeof(T) + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
    return reinterpret_cast<T*>(address);
  }

  fmha_strides by_query_head(int64_t batch, int64_t row, int64_t head) const {
    return {batch, row, head * group_size_, head};
  }

  fmha_strides by_query_head(const fmha_tensor& tensor) const {
    return by_query_head(tensor.batch_stride, tensor.row_stride, tensor.head_stride);
  }

  void describe_tensors() {
    const bool packed = args_.sequences > 0;
    problem.batch = args_.batch;
    problem.queries = problem.max_queries = args_.queries;
    problem.keys = problem.max_keys = args_.keys;
    problem.groups = args_.kv_heads;
    problem.heads = group_size_;
    problem.key_dim = args_.key_dim;
    problem.value_dim = args_.value_dim;
    problem.sequences = packed ? args_.sequences : args_.batch;
    problem.out_is_float32 = args_.dtype == FMHA_FLOAT32;
    problem.q = by_query_head(args_.q);
    problem.k = {args_.k.batch_stride, args_.k.row_stride, args_.k.head_stride, 0};
    problem.v = {args_.v.batch_stride, args_.v.row_stride, args_.v.head_stride, 0};
    const int64_t out_row = int64_t{args_.heads} * args_.value_dim;
    problem.out = by_query_head(out_row * args_.queries, out_row, args_.value_dim);
    buffers.q = args_.q.data;
    buffers.k = args_.k.data;
    buffers.v = args_.v.data;
    buffers.out = args_.out;
    buffers.lse = args_.lse;
    buffers.q_start = args_.query_starts;
    buffers.k_start = args_.key_starts;
  }

  void describe_scores() {
    const auto reach = [&](int window) {
      return args_.band == FMHA_NO_BAND || window > kMaxLength ? -1 : window;
    };
    problem.scale = args_.scale;
    problem.window_left = reach(args_.window_left);
    problem.window_right = reach(args_.window_right);
    problem.bottom_right = args_.band == FMHA_BAND_BOTTOM_RIGHT;

    // As in fmha/_spec/dropout.py. Dropping everything is done by the scale.
    const long threshold = std::lrint(args_.dropout * 65536.0);
    problem.dropout_threshold = std::min(threshold, 0xffffl);
    problem.keep_scale = threshold > 0xffff ? 0.f : 1.f / (1.f - args_.dropout);
    buffers.seed = args_.dropout_seed;

    const fmha_strides bias = by_query_head(args_.bias);
    problem.bias = {bias.batch, bias.row, bias.group, bias.head, 1};
    problem.bias_is_float32 = args_.bias_dtype == FMHA_FLOAT32;
    buffers.bias = args_.bias.data;
  }

  void describe_mask() {
    const fmha_tensor& mask = args_.mask;
    tiles = {mask, mask.batch_stride ? args_.batch : 1, mask.head_stride ? args_.heads : 1,
             mask.row_stride ? args_.queries : 1, args_.keys};
    const auto strides = [&](int64_t row, int64_t head) {
      return by_query_head(tiles.batch > 1 ? head * tiles.heads : 0, tiles.rows > 1 ? row : 0,
                           tiles.heads > 1 ? head : 0);
    };
    problem.cells = strides(tiles.row_cells(), tiles.head_cells());
    problem.by_query = strides(tiles.row_words(), tiles.head_words());
    buffers.cells = tiles.cells = reserve<uint8_t>(tiles.matrices() * tiles.head_cells());
    buffers.by_query = tiles.words = reserve<uint32_t>(tiles.matrices() * tiles.head_words());
  }

  // The lengths of packed sequences are on the device, so this goes by their mean.
  int splits(int64_t strands, int owned, int tile, int64_t walked) const {
    const int shared_by = std::max(args_.sequences, 1);
    const int64_t blocks = strands * problem.sequences * ceil_div(ceil_div(owned, shared_by), tile);
    const int rounds = (problem.window_left < 0) != (problem.window_right < 0) ? kCausalRounds : 1;
    const int64_t most =
        std::min(rounds * problem.multiprocessors / blocks, walked / shared_by / kMinSplitRows);
    return std::max<int64_t>(most, 1);
  }

  Gradient gradient(void* result, int64_t values, bool accumulated) {
    const bool needs_sums = accumulated && args_.dtype != FMHA_FLOAT32;
    return {result, needs_sums ? reserve<float>(values) : result, values, accumulated};
  }

  void describe_backward(const Variant& variant) {
    problem.grad_out = by_query_head(args_.grad_out);
    buffers.grad_out = args_.grad_out.data;

    const int64_t slices = variant.slice ? ceil_div(args_.key_dim, variant.slice) : 1;
    problem.query_splits = splits(slices * args_.kv_heads, args_.keys, variant.owned_rows,
                                  int64_t{args_.queries} * std::min(group_size_, 4));
    problem.key_splits =
        variant.slice ? splits(slices * args_.heads, args_.queries, variant.owned_rows, args_.keys)
                      : 1;
    problem.accumulate_dkv = problem.query_splits > 1;

    const int64_t query_rows = int64_t{args_.batch} * args_.queries * args_.heads;
    const int64_t key_rows = int64_t{args_.batch} * args_.keys * args_.kv_heads;
    buffers.row_terms = reinterpret_cast<float*>(reserve<RowTerms>(query_rows));
    if (variant.slice == 0) buffers.workspace = reserve<float>(query_rows * variant.key_dim);
    gradients[0] = gradient(args_.grad_q, query_rows * args_.key_dim, problem.key_splits > 1);
    gradients[1] = gradient(args_.grad_k, key_rows * args_.key_dim, problem.accumulate_dkv);
    gradients[2] = gradient(args_.grad_v, key_rows * args_.value_dim, problem.accumulate_dkv);
    buffers.dq = gradients[0].written;
    buffers.dk = gradients[1].written;
    buffers.dv = gradients[2].written;
  }
};

}  // namespace fmha::c_api
