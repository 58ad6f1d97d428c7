// Two small kernels that do, for a C caller, what the Python package leaves to Triton and torch.
#pragma once

#include "cuda/common/entry.cuh"
#include "cuda/common/sparse_mask.cuh"
#include "include/fmha.h"

namespace fmha::c_api {

constexpr int kPassWarps = 4;

// A byte mask, and the `cells` and `by_query` of fmha/_spec/mask.py that are made from it. They
// have size 1 along the axes that the mask is broadcast over.
struct MaskTiles {
  static constexpr int kCell = SparseMask::kCell;

  fmha_tensor mask;
  int batch, heads, rows, keys;
  uint8_t* cells;
  uint32_t* words;

  FMHA_HOST_DEVICE int row_cells() const { return ceil_div(keys, 2 * kCell) * 2; }
  FMHA_HOST_DEVICE int row_words() const { return row_cells() * 2; }
  FMHA_HOST_DEVICE int64_t head_cells() const {
    return int64_t{ceil_div(rows, kCell)} * row_cells();
  }
  FMHA_HOST_DEVICE int64_t head_words() const { return int64_t{rows} * row_words(); }
  FMHA_HOST_DEVICE int64_t matrices() const { return int64_t{batch} * heads; }
};

// One warp for each cell.
static __global__ void attention_classify_mask(const __grid_constant__ MaskTiles tiles) {
  const int64_t cell = int64_t{blockIdx.x} * kPassWarps + threadIdx.x / kWarpSize;
  const int64_t matrix = cell / tiles.head_cells(), within = cell % tiles.head_cells();
  if (matrix >= tiles.matrices()) return;
  const int first_row = within / tiles.row_cells() * tiles.kCell;
  const int first_key = within % tiles.row_cells() * tiles.kCell;
  const uint8_t* const mask = static_cast<const uint8_t*>(tiles.mask.data) +
                              matrix / tiles.heads * tiles.mask.batch_stride +
                              matrix % tiles.heads * tiles.mask.head_stride;
  uint32_t* const words = tiles.words + matrix * tiles.head_words() + first_key / kWarpSize;
  uint32_t visible = 0, hidden = 0;
#pragma unroll 4
  for (int64_t row = first_row; row < min(first_row + tiles.kCell, tiles.rows); ++row) {
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + half * kWarpSize;
      const bool sees = key + lane_index() < tiles.keys &&
                        __ldg(mask + row * tiles.mask.row_stride + key + lane_index()) != 0;
      const uint32_t word = __ballot_sync(kAllLanes, sees);
      if (lane_index() == 0) words[row * tiles.row_words() + half] = word;
      visible |= word;
      hidden |= ~word & bits_between(0, tiles.keys - key);
    }
  }
  if (lane_index() == 0)
    tiles.cells[cell] = (visible ? kSomeVisible : 0) | (hidden ? kSomeHidden : 0);
}

inline Error classify(const MaskTiles& tiles, cudaStream_t stream) {
  const unsigned blocks = (tiles.matrices() * tiles.head_cells() + kPassWarps - 1) / kPassWarps;
  return launch(attention_classify_mask, tiles, {blocks, kPassWarps * kWarpSize}, stream);
}

// A gradient that several blocks have added up in float32.
struct Narrowing {
  const float2* sums;
  uint32_t* result;
  int64_t pairs;
  int dtype;
};

static __global__ void attention_narrow_gradient(const __grid_constant__ Narrowing job) {
  const int64_t index = int64_t{blockIdx.x} * kPassWarps * kWarpSize + threadIdx.x;
  if (index >= job.pairs) return;
  const float2 pair = job.sums[index];
  job.result[index] = job.dtype == FMHA_FLOAT16 ? pack<__half>(pair.x, pair.y)
                                                : pack<__nv_bfloat16>(pair.x, pair.y);
}

inline Error narrow_gradient(const Narrowing& job, cudaStream_t stream) {
  constexpr int kThreads = kPassWarps * kWarpSize;
  const unsigned blocks = (job.pairs + kThreads - 1) / kThreads;
  return launch(attention_narrow_gradient, job, {blocks, kThreads}, stream);
}

}  // namespace fmha::c_api
