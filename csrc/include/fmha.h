/* Memory-efficient attention for programs without Python or PyTorch. See docs/c-interface.md.
 *
 * `python -m fmha build --c-library libfmha.so` makes the library. Its functions are safe to call
 * from several threads. They allocate nothing, never wait for the GPU, and may be captured in a
 * CUDA graph. They run on the calling thread's current device. */
#ifndef FMHA_H_
#define FMHA_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only append fields to `fmha_args`, and go on accepting the earlier ones. */
#define FMHA_ARGS_VERSION 1

typedef enum {
  FMHA_OK = 0,
  FMHA_INVALID_ARGUMENT = 1,
  FMHA_NOT_BUILT = 2,          /* The library has no kernel for this dtype, head size or feature. */
  FMHA_UNSUPPORTED_DEVICE = 3, /* The library was built for another GPU. */
  FMHA_CUDA_ERROR = 4
} fmha_status;

enum { FMHA_FLOAT16 = 1, FMHA_BFLOAT16 = 2, FMHA_FLOAT32 = 3 };

/* Where a band's diagonal lies: from the first query and key, or ending at the last ones. */
enum { FMHA_NO_BAND = 0, FMHA_BAND_TOP_LEFT = 1, FMHA_BAND_BOTTOM_RIGHT = 2 };

typedef enum { FMHA_FORWARD = 0, FMHA_BACKWARD = 1 } fmha_direction;

/* In device memory, with a contiguous last axis. Strides count elements; 0 broadcasts an axis. */
typedef struct {
  const void* data;
  int64_t batch_stride, row_stride, head_stride;
} fmha_tensor;

/* Start from all zeros, which leaves every optional part off. */
typedef struct {
  uint32_t version; /* FMHA_ARGS_VERSION */
  int32_t dtype;
  int32_t batch, queries, keys;
  int32_t heads, kv_heads;    /* Query head h reads key head h / (heads / kv_heads). */
  int32_t key_dim, value_dim; /* Multiples of 8. */
  float scale;                /* Usually 1 / sqrt(key_dim). 0 means 0. */

  /* Their addresses and strides are multiples of 16 bytes. */
  fmha_tensor q; /* [batch, queries, heads, key_dim] */
  fmha_tensor k; /* [batch, keys, kv_heads, key_dim] */
  fmha_tensor v; /* [batch, keys, kv_heads, value_dim] */

  /* Contiguous. The forward writes them and the backward reads them. */
  void* out;  /* [batch, queries, heads, value_dim] */
  float* lse; /* [batch, heads, queries]; -inf, with an output of 0, where a query sees no key. */

  /* A query sees the keys from `window_left` before its diagonal to `window_right` after it. A
   * negative reach is unbounded, so a causal mask is -1 and 0. */
  int32_t band, window_left, window_right;

  /* Packed sequences, in a batch of 1. The starts are `sequences` + 1 row numbers in device memory,
   * which rise from 0 to `queries` and to `keys`. */
  int32_t sequences;
  const int32_t *query_starts, *key_starts;

  /* Indexed by [batch][query row][head] and a contiguous axis of keys, also when packed. */
  fmha_tensor mask; /* Bytes; 0 hides a key. Tiles that are all hidden are skipped. */
  fmha_tensor bias; /* Of `bias_dtype`: `dtype` or FMHA_FLOAT32. Added after the scale. */
  int32_t bias_dtype;

  /* The backward needs the forward's rate and seed. */
  float dropout;
  const uint64_t* dropout_seed; /* In device memory. */

  /* The backward alone. The gradients are contiguous, in the shapes of q, k and v. */
  fmha_tensor grad_out;
  void *grad_q, *grad_k, *grad_v;

  /* Device memory for one call at a time, aligned to 16 bytes, with any contents. */
  void* workspace;
  size_t workspace_bytes;
} fmha_args;

/* The least `workspace_bytes` for this call, which may be 0. Of the pointers it only looks at
 * whether `mask.data` and `bias.data` are null. */
fmha_status fmha_workspace_size(const fmha_args* args, fmha_direction direction, size_t* bytes);

/* `stream` is a cudaStream_t. Unless the status is FMHA_OK or FMHA_CUDA_ERROR, nothing has run. */
fmha_status fmha_forward(const fmha_args* args, void* stream);
fmha_status fmha_backward(const fmha_args* args, void* stream);

/* Why this thread's latest call failed, or "". Valid until its next call. */
const char* fmha_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* FMHA_H_ */
