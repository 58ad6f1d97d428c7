/* What the FP8 forward is called with. Python reads this header as it does fmha_params.h. */
#ifndef FMHA_FP8_PARAMS_H_
#define FMHA_FP8_PARAMS_H_

#include "include/fmha_params.h"

typedef struct {
  int32_t device;
  fmha_problem attention;
  /* 0 along an axis that shares a scale. `row` is from one block of rows to the next. */
  fmha_strides q_scale, k_scale, v_scale;
  int32_t q_block, k_block, v_block;
  /* The blocks of packed keys begin anew with each sequence, at `start / block + sequence`. */
  int32_t blocks_by_sequence;
} fmha_fp8_problem;

typedef struct {
  fmha_buffers attention; /* q, k and v hold float8_e4m3fn codes. */
  const float *q_scale, *k_scale, *v_scale;
  /* Or null. Laid out as `q_scale`: what all of a query's products lack, before `scale`. */
  const float* score_offsets;
} fmha_fp8_buffers;

#endif /* FMHA_FP8_PARAMS_H_ */
