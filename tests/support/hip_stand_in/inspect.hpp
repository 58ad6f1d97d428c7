// Runs on the host whatever of csrc/hip and CK can run there, for emulator.py.
#pragma once

#include "hip/backward.hpp"
#include "hip/forward.hpp"

#include <ck_tile/host/host_tensor.hpp>
#include <ck_tile/host/reference/reference_batched_dropout_randval.hpp>

#include <sstream>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace fmha::ck {

template <class T>
auto printable(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<uintptr_t>(value);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<int>(value);
  } else {
    return +value;
  }
}

// What one block hands to CK's kernel, as "name=value" words. Empty if the block leaves early.
template <class Stage>
const char* describe(const Call* call, const dim3* block, const dim3* grid) {
  static std::string words;
  typename Stage::Arguments a{};
  if (!Stage::fill(a, *call, *block, *grid)) return "";
  using Pipeline = typename Stage::Kernel::FmhaPipeline;
  std::ostringstream text;
  text.precision(9);
  text << "tile_queries=" << Pipeline::kM0 << " tile_keys=" << Pipeline::kN0
       << " tile_head=" << Pipeline::kQKHeaddim << " base_two=" << CK_TILE_FMHA_FWD_FAST_EXP2;
#define FIELD(name) \
  if constexpr (requires { a.name; }) text << " " #name "=" << printable(a.name);
#define TENSOR(name) \
  FIELD(name##_ptr) FIELD(stride_##name) FIELD(nhead_stride_##name) FIELD(batch_stride_##name)
  // clang-format off
  TENSOR(q) TENSOR(k) TENSOR(v) TENSOR(o) TENSOR(lse) TENSOR(bias) TENSOR(d) TENSOR(lsed)
  TENSOR(do) TENSOR(dq_acc) TENSOR(dk) TENSOR(dv) TENSOR(dbias)
  FIELD(seqlen_q) FIELD(seqlen_k) FIELD(cu_seqlen_q_ptr) FIELD(cu_seqlen_k_ptr)
  FIELD(hdim_q) FIELD(hdim_v) FIELD(num_head_q) FIELD(nhead_ratio_qk)
  FIELD(scale_s) FIELD(scale) FIELD(raw_scale)
  FIELD(window_size_left) FIELD(window_size_right) FIELD(mask_type)
  FIELD(drop_seed.val) FIELD(drop_offset.val) FIELD(is_drop_seed_offset_from_host)
  FIELD(rp_undrop) FIELD(scale_rp_undrop) FIELD(p_undrop_in_uint8_t) FIELD(is_store_randval)
  return (words = text.str()).c_str();
  // clang-format on
}

template <class Element>
void run_row_pass(const Call* call, const dim3* block, int threads) {
  for (int thread = 0; thread < threads; ++thread) RowPass<Element>::run(*call, *block, thread);
}

// CK's own answer for each score of a rectangle.
EXPORT void visible(bool* answers, int left, int right, int type, int queries, int keys,
                    int first_query, int rows, int first_key, int columns) {
  const auto mask = ck_tile::make_generic_attention_mask_from_lr_window<Mask>(
      left, right, queries, keys,
      type == static_cast<int>(ck_tile::GenericAttentionMaskEnum::MASK_FROM_TOP_LEFT));
  for (int i = 0; i < rows * columns; ++i) {
    answers[i] = !mask.IsOutOfBound(first_query + i / columns, first_key + i % columns);
  }
}

// CK's own reference for its random bytes: [heads, queries, keys] of one batch entry.
EXPORT void random_bytes(uint8_t* bytes, int batch, int heads, int queries, int keys, uint64_t seed,
                         uint64_t offset) {
  ck_tile::HostTensor<uint8_t> tensor({heads, queries, keys});
  ck_tile::reference_batched_dropout_randval(tensor, batch, seed, offset);
  std::copy(tensor.begin(), tensor.end(), bytes);
}

}  // namespace fmha::ck

#define INSPECT(name, Stage)                                                            \
  EXPORT const char* describe_##name(const fmha::ck::Call* call, const dim3* block,     \
                                     const dim3* grid) {                                \
    return fmha::ck::describe<fmha::ck::Stage<name>>(call, block, grid);                \
  }                                                                                     \
  EXPORT void rows_##name(const fmha::ck::Call* call, const dim3* block, int threads) { \
    fmha::ck::run_row_pass<name::Element>(call, block, threads);                        \
  }
