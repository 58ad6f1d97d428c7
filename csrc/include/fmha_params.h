/* What the training kernels are called with. Plain C, which Python reads too: it fills the fields
 * by name, so keep to structs of numbers, pointers and earlier structs.
 *
 * The sizes are apart from the pointers so that a caller can fill them once for many calls. */
#ifndef FMHA_PARAMS_H_
#define FMHA_PARAMS_H_

#include <stdint.h>

/* In elements. The last axis is contiguous; keys and values have no `head` axis. In a paged cache,
 * `batch` is from one page to the next. */
typedef struct {
  int64_t batch, row, group, head;
} fmha_strides;

/* Of a tensor with a value for each score; 0 along the axes that it is broadcast over. */
typedef struct {
  int64_t batch, row, group, head, column;
} fmha_score_strides;

typedef struct {
  fmha_strides q, k, v, grad_out;
  fmha_strides out; /* The HIP forward, and any over ragged sequences, needs it contiguous. */
  fmha_score_strides bias, key_mask;
  fmha_strides grad_key_bias;
  /* A sparse mask's tensors, as fmha/_spec/mask.py lays them out; 0 along broadcast axes. */
  fmha_strides cells, by_query, by_key, slots, ranges, range_bounds, range_reach;
  int32_t range_count; /* For each query. */
  int32_t bias_is_float32;
  int32_t bias_is_mask; /* It is boolean, with one row for all queries. */
  int32_t alibi_sequence_stride;
  float softcap; /* 0 is none. */
  int32_t device, multiprocessors;
  int32_t batch, queries, keys; /* The first two axes of the tensors. */
  int32_t groups, heads;        /* Key/value heads, and the query heads of each. */
  int32_t key_dim, value_dim;
  int32_t sequences;             /* `batch`, or the count within a batch of one with `q_start`. */
  int32_t max_queries, max_keys; /* Bounds on one sequence. */
  int32_t window_left, window_right; /* Reach from the diagonal; negative is unbounded. */
  int32_t bottom_right;              /* The diagonal ends at the last query and key. */
  float scale;                       /* Positive in the forward. */
  uint32_t dropout_threshold;        /* 16-bit uniforms below it are dropped. */
  float keep_scale;
  int32_t out_is_float32;
  int32_t drain_tiles;   /* How many are dealt longest first, at the end. */
  int32_t batch_fastest; /* Batch entries that share a large bias run side by side. */
  int32_t deterministic;
  int32_t query_splits;   /* Blocks that share the queries of one tile of keys. */
  int32_t whole_strands;  /* On Hopper, so many first groups of the batch are not split. */
  int32_t accumulate_dkv; /* dK and dV are added up in float32, from zero. */
  int32_t head_by_head;   /* A key tile finishes one query head before it starts the next. */
  int32_t query_tiles;    /* For each head, in the backward's workspace. */
  /* Blocks that share the keys of one tile of queries. Above 1, a forward has pieces in
   * `workspace`, and a backward's dq is zeroed float32. With an `agenda`, 0 leaves it to that. */
  int32_t key_splits;
  int32_t split_queries; /* On Hopper, if not 0, only so many first ones are split: whole tiles. */
  int32_t piece_rows;    /* How many rows, each of all heads, the pieces have room for. */
  int32_t packed_heads;  /* Of one group, in a forward's tile of queries. 0 counts as 1. */
  int32_t dq_multiprocessors; /* On Hopper, so many narrow dQ while others write `grad_bias`. */
  /* Of csrc/cuda/short_keys: the warps that serve a group of a sequence, and the keys they hold. */
  int32_t team_warps, team_keys;
  /* Of csrc/cuda/bias_grad, which writes `grad_bias`. */
  int32_t grad_bias_summed;     /* A bit for each axis that it sums over, from keys to sequences. */
  int32_t grad_bias_splits;     /* Above 1, each writes a float32 share in `workspace`. */
  int32_t accumulate_grad_bias; /* It is zeroed float32, and is added to. */
  /* A sequence with more is broken: it overflows its slot, or a grid. 0 is no limit. */
  int32_t query_limit, key_limit;
  /* Read only with `pages`. So many first keys may be the same pages in several sequences. */
  int32_t page_size, table_width, shared_prefix;
  /* For an `agenda`: the steps of a main loop that it takes all blocks to read a tile of keys each.
   */
  float memory_steps;
} fmha_problem;

typedef struct {
  const void *q, *k, *v;
  void* out;
  float* lse;                               /* [batch, groups, heads, queries]; null if unwanted. */
  const int32_t *q_start, *k_start, *k_len; /* Null when batched; `k_len` also when packed. */
  const uint64_t* seed;                     /* Null without dropout. */
  /* Each of these may be null. */
  const void* bias;
  const float *alibi_slopes, *sinks; /* [sequences or 1, groups, heads] and [groups, heads] */
  const uint8_t* key_mask; /* Booleans, which a Hopper forward may take in place of their bits. */
  const uint8_t* cells;
  const uint32_t *by_query, *by_key;
  const int32_t* slots; /* With these, the two before are a pool of cells. */
  const int32_t *range_start, *range_end, *range_bounds, *range_reach;

  uint32_t* counters; /* Two zeroed words, which are left zeroed. */

  /* A forward over a cache alone. */
  const int32_t* pages; /* [sequences, table_width], or null. */
  void* agenda;         /* Scratch, which csrc/cuda/cache/agenda.cuh lays out. */

  /* The backward alone. */
  const void* grad_out;
  const float* grad_lse; /* Laid out as `lse`, or null. */
  void *dq, *dk, *dv;
  void* workspace;
  float* grad_key_bias; /* Of a bias with one value for each key: zeroed and added to, or null. */
  float* row_terms;     /* Written unless null: a RowTerms for each value of `lse`. */
  void* grad_bias;      /* Or null. For csrc/hip, zeroed [batch, groups, heads, queries, keys]. */
#ifdef FMHA_FUNCTION    /* Only in units with a score function: see csrc/cuda/function. */
  fmha::function::ScoreFunction function;
#endif
} fmha_buffers;

#endif /* FMHA_PARAMS_H_ */
