// Refuses bad arguments, with a message that names the field, its value and what it needs.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/common/entry.cuh"
#include "include/fmha.h"

namespace fmha::c_api {

constexpr int kAlignment = 16;
constexpr int kHeadMultiple = 8;
// Kernels add any three lengths and reaches in 32 bits.
constexpr int kMaxLength = (1 << 29) - 1;
// Keeps counts of tiles within 32 bits, and sizes in bytes within 64.
constexpr double kMaxRows = 1ll << 34;
constexpr double kMaxScores = 1ll << 42;

inline int element_bytes(int dtype) { return dtype == FMHA_FLOAT32 ? 4 : 2; }

inline Error check_range(const char* name, int value, int low, int high) {
  if (low <= value && value <= high) return nullptr;
  return fail("%s is %d; it must be from %d to %d", name, value, low, high);
}

inline Error check_head_size(const char* name, int size) {
  FMHA_TRY(check_range(name, size, kHeadMultiple, kMaxLength));
  if (size % kHeadMultiple == 0) return nullptr;
  return fail("%s is %d; it must be a multiple of %d", name, size, kHeadMultiple);
}

// All that can be judged without the pointers.
inline Error check_shape(const fmha_args* pointer) {
  if (pointer == nullptr) return "args is null";
  const fmha_args& args = *pointer;
  if (args.version != FMHA_ARGS_VERSION) {
    return fail("version is %u; this library takes %d", args.version, FMHA_ARGS_VERSION);
  }
  FMHA_TRY(check_range("dtype", args.dtype, FMHA_FLOAT16, FMHA_FLOAT32));
  FMHA_TRY(check_range("batch", args.batch, 1, kMaxLength));
  FMHA_TRY(check_range("queries", args.queries, 1, kMaxLength));
  FMHA_TRY(check_range("keys", args.keys, 1, kMaxLength));
  FMHA_TRY(check_range("heads", args.heads, 1, kMaxLength));
  FMHA_TRY(check_range("kv_heads", args.kv_heads, 1, args.heads));
  FMHA_TRY(check_head_size("key_dim", args.key_dim));
  FMHA_TRY(check_head_size("value_dim", args.value_dim));
  FMHA_TRY(check_range("band", args.band, FMHA_NO_BAND, FMHA_BAND_BOTTOM_RIGHT));
  FMHA_TRY(check_range("sequences", args.sequences, 0, kMaxLength));
  if (args.heads % args.kv_heads != 0) {
    return fail("heads is %d; it must be a multiple of kv_heads, %d", args.heads, args.kv_heads);
  }
  if (args.sequences > 0 && args.batch != 1) {
    return fail("batch is %d; with packed sequences it must be 1", args.batch);
  }
  if (args.band == FMHA_NO_BAND && (args.window_left > 0 || args.window_right > 0)) {
    return "a window is given and band is FMHA_NO_BAND; set band to use it";
  }
  if (!std::isfinite(args.scale)) return fail("scale is %g; it must be finite", args.scale);
  if (!(args.dropout >= 0 && args.dropout <= 1)) {
    return fail("dropout is %g; it must be from 0 to 1", args.dropout);
  }
  if (args.bias.data && args.bias_dtype != args.dtype && args.bias_dtype != FMHA_FLOAT32) {
    return fail("bias_dtype is %d; it must be dtype or FMHA_FLOAT32", args.bias_dtype);
  }
  const double heads = double(args.batch) * args.heads;
  const double rows = heads * (std::fmax(args.queries, args.keys) + 16.0 * (args.sequences + 1));
  if (rows > kMaxRows) return fail("the call has %.3g rows; split it into smaller ones", rows);
  const double mask_scores = (args.mask.batch_stride ? args.batch : 1.0) * args.keys *
                             (args.mask.head_stride ? args.heads : 1) *
                             (args.mask.row_stride ? args.queries : 64);
  if (args.mask.data && mask_scores > kMaxScores) {
    return fail("mask has %.3g entries; broadcast it or split the call", mask_scores);
  }
  return nullptr;
}

// Calls `visit(name, address, alignment)` for each pointer that the call will follow.
template <class Visit>
Error for_each_pointer(const fmha_args& args, fmha_direction direction, Visit visit) {
  FMHA_TRY(visit("q.data", args.q.data, kAlignment));
  FMHA_TRY(visit("k.data", args.k.data, kAlignment));
  FMHA_TRY(visit("v.data", args.v.data, kAlignment));
  FMHA_TRY(visit("out", args.out, kAlignment));
  FMHA_TRY(visit("lse", args.lse, sizeof(float)));
  if (args.sequences > 0) {
    FMHA_TRY(visit("query_starts", args.query_starts, sizeof(int32_t)));
    FMHA_TRY(visit("key_starts", args.key_starts, sizeof(int32_t)));
  }
  if (args.mask.data) FMHA_TRY(visit("mask.data", args.mask.data, 1));
  if (args.bias.data) FMHA_TRY(visit("bias.data", args.bias.data, element_bytes(args.bias_dtype)));
  if (args.dropout > 0) FMHA_TRY(visit("dropout_seed", args.dropout_seed, sizeof(uint64_t)));
  if (args.workspace_bytes > 0) FMHA_TRY(visit("workspace", args.workspace, kAlignment));
  if (direction == FMHA_FORWARD) return nullptr;
  FMHA_TRY(visit("grad_out.data", args.grad_out.data, kAlignment));
  FMHA_TRY(visit("grad_q", args.grad_q, kAlignment));
  FMHA_TRY(visit("grad_k", args.grad_k, kAlignment));
  return visit("grad_v", args.grad_v, kAlignment);
}

inline Error check_strides(const char* name, const fmha_tensor& tensor, int dtype) {
  const int multiple = kAlignment / element_bytes(dtype);
  if ((tensor.batch_stride | tensor.row_stride | tensor.head_stride) % multiple == 0)
    return nullptr;
  return fail("%s has strides %lld, %lld and %lld; each must be a multiple of %d", name,
              (long long)tensor.batch_stride, (long long)tensor.row_stride,
              (long long)tensor.head_stride, multiple);
}

inline Error check_layout(const fmha_args& args, fmha_direction direction) {
  if (args.sequences == 0 && (args.query_starts || args.key_starts)) {
    return "sequences is 0 and starts are given; set it to the number of sequences";
  }
  FMHA_TRY(check_strides("q", args.q, args.dtype));
  FMHA_TRY(check_strides("k", args.k, args.dtype));
  FMHA_TRY(check_strides("v", args.v, args.dtype));
  if (direction == FMHA_BACKWARD) FMHA_TRY(check_strides("grad_out", args.grad_out, args.dtype));
  return for_each_pointer(args, direction, [](const char* name, const void* address, int bytes) {
    if (address == nullptr) return fail("%s is null; it must point to device memory", name);
    if (reinterpret_cast<uintptr_t>(address) % bytes == 0) return Error{};
    return fail("%s is %p; it must be a multiple of %d", name, address, bytes);
  });
}

// A kernel that follows a pointer to the host or to another GPU would break the whole CUDA context.
inline Error check_memory(const fmha_args& args, fmha_direction direction, int device) {
  return for_each_pointer(args, direction, [&](const char* name, const void* address, int) {
    cudaPointerAttributes attributes{};
    const bool known = cudaPointerGetAttributes(&attributes, address) == cudaSuccess;
    if (!known || attributes.type == cudaMemoryTypeUnregistered) {
      return fail("%s is %p, which is not device memory", name, address);
    }
    if (attributes.type != cudaMemoryTypeDevice || attributes.device == device) return Error{};
    return fail("%s is on GPU %d; it must be on the current one, %d", name, attributes.device,
                device);
  });
}

}  // namespace fmha::c_api
