/* What the decoder is called with. Python reads this file, as it does fmha_params.h. */
#ifndef FMHA_DECODE_PARAMS_H_
#define FMHA_DECODE_PARAMS_H_

#include <stdint.h>

/* In bytes. The last axis is contiguous. */
typedef struct {
  int64_t batch, row, group;
  int64_t page; /* Of a paged cache, where `row` leads only from one row of a page to the next. */
} fmha_decode_strides;

typedef struct {
  fmha_decode_strides q, k, v;
  fmha_decode_strides k_coefficients, v_coefficients;
  int64_t q_head_stride;
  int64_t slope_stride; /* From one sequence's `alibi_slopes` to the next's, in floats. */
  int32_t device;
  int32_t batch, queries, keys; /* The first two axes of the tensors; all rows of a paged cache. */
  int32_t groups, heads;        /* Key/value heads, and the query heads of each. */
  int32_t head_dim;
  int32_t sequences;                 /* `batch`, or the count in a batch of one with `q_start`. */
  int32_t max_queries, max_keys;     /* A longer sequence is broken, and gets NaN. */
  int32_t window_left, window_right; /* Reach from the diagonal; negative is unbounded. */
  int32_t bottom_right;              /* The diagonal ends at the last query and key. */
  int32_t page_size, table_width;    /* Read only with `pages`. */
  int32_t splits;  /* Pieces of every sequence, or 0 to divide the batch evenly among `workers`. */
  int32_t workers; /* Blocks for each group and block of query rows. */
  int32_t out_is_float32;
  int32_t float8_kind; /* Of a float8 cache: 0 for e4m3fn, 1 for e4m3fnuz, 2 for e5m2. */
  float scale;
  float softcap; /* 0 for none. */
} fmha_decode_problem;

typedef struct {
  const void *q, *k, *v;
  /* Quantized caches have a word for each row: a float32 scale if they are float8, and otherwise a
   * float16 scale and shift. `k` and `v` point at the codes. */
  const void *k_coefficients, *v_coefficients;
  const float* sinks;                       /* [groups, heads], or null. */
  const float* alibi_slopes;                /* [sequences or 1, groups, heads], or null. */
  const int32_t *q_start, *k_start, *k_len; /* Null when batched; `k_len` also when packed. */
  const int32_t* pages;                     /* [sequences, table_width], or null. */
  void* out;                                /* [batch, queries, groups, heads, head_dim] */
  float* lse;                               /* [batch, groups, heads, queries]; null if unwanted. */
  /* Null if `splits` is 1. Else slots * groups * max_queries * heads * (head_dim + 2) +
   * 2 * sequences words, where slots is sequences * splits, or 2 * workers if `splits` is 0. */
  float* workspace;
#ifdef FMHA_FUNCTION
  fmha::function::ScoreFunction function;
#endif
} fmha_decode_buffers;

#endif /* FMHA_DECODE_PARAMS_H_ */
