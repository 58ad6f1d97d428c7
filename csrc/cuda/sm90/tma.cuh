// Tile copies between a [batch, rows, groups, heads, dim] tensor and shared memory.
//
// Loads fill whatever lies past the head size or the end of a sequence with zeros, and stores skip
// it, so no kernel ever sees another sequence's rows or unused cache slots.
//
// TMA checks bounds against the tensor's sizes only. To clip at the end of a ragged sequence, the
// map has kRaggedRows rows and its batch axis steps by one row. Row r of a sequence is then at row
// `kRaggedRows - length + r` of "batch entry" `start + length`, and is out of bounds exactly when
// r >= length. That address is kRaggedRows rows too far, which a last axis takes back by wrapping
// round 64 bits. The map's start cannot take it back: TMA reads there for what is out of bounds.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>
#include <numeric>

#include "cuda/common/entry.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/sm90/tile.cuh"

namespace fmha::sm90 {

using CacheHint = cute::TMA::CacheHintSm90;

constexpr int kRaggedRows = 1 << 30;

struct TensorView {
  const void* data;
  fmha_strides strides;
  int batch, rows, groups, heads, dim;
  bool ragged;
  int skipped = 0;    // Leading rows that count as outside it. Not if it is ragged.
  int64_t place = 0;  // If not 0, what the batch axis of a ragged map steps by, `rows` times.

  static TensorView of_queries(Sequences call, const void* data, fmha_strides strides, int dim) {
    const fmha_problem& p = call.problem;
    return {data, strides, p.batch, p.queries, p.groups, p.heads, dim, call.ragged()};
  }

  static TensorView of_keys(Sequences call, const void* data, fmha_strides strides, int dim) {
    const fmha_problem& p = call.problem;
    const Range rows =
        call.ragged() ? Range{0, p.keys} : keys_in_band(p, {0, p.queries}, p.queries, p.keys);
    return {data, strides, p.batch, rows.end, p.groups, 1, dim, call.ragged(), rows.begin};
  }

  // Its keys take the place of the head size.
  static TensorView of_bias(Sequences call) {
    const fmha_problem& p = call.problem;
    const fmha_strides strides{p.bias.batch, p.bias.row, p.bias.group, p.bias.head};
    return of_queries(call, call.buffers.bias, strides, p.keys);
  }
};

// A map can clip a ragged sequence at its end only, so the keys behind every query's window are
// taken off it. The diagonal stays where it was. Dropout would not: the host keeps such calls away.
FMHA_DEVICE Sequence without_leading_keys(Sequences call, int index) {
  Sequence sequence = call[index];
  const int hidden = call.ragged() ? keys_in_band(call.problem, sequence).begin : 0;
  sequence.drop_first_keys(hidden);
  return sequence;
}

struct TilePosition {
  int row, head, group, batch;
  int column = 0;

  // The first row of `span`, which is the site's queries or keys.
  FMHA_DEVICE static TilePosition of(Sequences call, const Site& site, Span span) {
    if (!call.ragged()) return {0, site.head, site.group, site.sequence.batch};
    return {kRaggedRows - span.length, site.head, site.group, span.start + span.length};
  }

  // The first key, which lies before the map if that skips rows. A ragged sequence must come from
  // `without_leading_keys`, so that it has none to skip.
  FMHA_DEVICE static TilePosition of_keys(Sequences call, const Site& site) {
    const Range seen = keys_in_band(call.problem, site.sequence);
    return of(call, site, {site.sequence.keys.start, seen.end}).down(-seen.begin);
  }

  FMHA_DEVICE static TilePosition of_bias(const Site& site, int query, int key) {
    return {query, site.head, site.group, site.sequence.batch, key};
  }

  FMHA_DEVICE TilePosition down(int rows) const { return {row + rows, head, group, batch}; }
};

inline PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  // Looked up at run time, so that the library links and loads without a driver.
  static void* const encoder = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return function;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

// Copies kRows rows of a Tile at a time.
template <class Tile, int kRows = Tile::kRows>
struct TensorMap {
  CUtensorMap map;
  // Groups and heads share an axis. A step is 0 where the tensor is broadcast.
  int head_step, group_step, batch_step;
  int rewind;  // The position on the last axis.

  // The rows may be shared by several heads, one after another, if those are `head_step` 1 apart.
  Error encode(const TensorView& view, unsigned heads = 1, unsigned rows = kRows) {
    constexpr int64_t kElementBytes = 2;
    const fmha_strides& s = view.strides;
    const int64_t head_stride = view.heads > 1 ? s.head : 0,
                  group_stride = view.groups > 1 ? s.group : 0;
    const int64_t unit = std::max<int64_t>(std::gcd(head_stride, group_stride), 8);
    const int64_t units =
        ((view.heads - 1) * head_stride + (view.groups - 1) * group_stride) / unit + 1;
    if (units > INT32_MAX)
      return fail("%s", "a tensor's heads are too far apart; make it contiguous");
    head_step = head_stride / unit;
    group_step = group_stride / unit;
    if (heads > 1 && head_step != 1) return fail("%s", "these heads cannot share a tile");
    batch_step = view.ragged || s.batch != 0;
    rewind = view.ragged ? kRaggedRows : 0;

    const cuuint64_t row_bytes = s.row * kElementBytes;
    const cuuint64_t place_bytes = view.place ? view.place * kElementBytes : row_bytes;
    const cuuint64_t sizes[] = {cuuint64_t(view.dim),
                                cuuint64_t(view.ragged ? kRaggedRows : view.rows - view.skipped),
                                cuuint64_t(units),
                                cuuint64_t(view.ragged  ? view.rows + 1
                                           : batch_step ? view.batch
                                                        : 1),
                                cuuint64_t(rewind + 1)};
    const cuuint64_t strides[] = {row_bytes, cuuint64_t(unit * kElementBytes),
                                  view.ragged ? place_bytes : s.batch * kElementBytes,
                                  view.ragged ? UINT64_MAX / kRaggedRows + 1 - row_bytes : 0};
    const cuuint32_t box[] = {Tile::kPanelColumns, rows / heads, heads, 1, 1};
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    constexpr CUtensorMapSwizzle kSwizzle = Tile::kRowBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                            : Tile::kRowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
    if (tensor_map_encoder() == nullptr) return fail("%s", "the CUDA driver has no tensor maps");
    char* const first = static_cast<char*>(const_cast<void*>(view.data)) + view.skipped * row_bytes;
    const CUresult status =
        tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, first, sizes, strides, box,
                             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status == CUDA_SUCCESS) return nullptr;
    return fail("the driver refused a tensor's layout (error %d)", static_cast<int>(status));
  }

  FMHA_DEVICE void prefetch_map() const { cute::prefetch_tma_descriptor(&map); }

  FMHA_DEVICE void load(Tile& tile, TilePosition at, uint64_t* barrier,
                        CacheHint hint = CacheHint::EVICT_NORMAL) const {
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_5D::copy(&map, barrier, static_cast<uint64_t>(hint),
                                   tile.bytes + panel * Tile::kPanelBytes,
                                   at.column + panel * Tile::kPanelColumns, at.row, head_of(at),
                                   at.batch * batch_step, rewind);
    }
  }

  // Into the L2 cache, for a tile whose buffer is not free yet.
  FMHA_DEVICE void prefetch(TilePosition at) const {
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map, at.column + panel * Tile::kPanelColumns, at.row,
                                             head_of(at), at.batch * batch_step, rewind);
    }
  }

  // From `tile_row` on, as one group for cute::tma_store_wait.
  FMHA_DEVICE void store(const Tile& tile, int tile_row, TilePosition at) const {
    FMHA_UNROLL
    for (int column = 0; column < Tile::kPanels * Tile::kPanelColumns;
         column += Tile::kPanelColumns) {
      cute::SM90_TMA_STORE_5D::copy(&map, tile.bytes + Tile::offset(tile_row, column), column,
                                    at.row, head_of(at), at.batch * batch_step, rewind);
    }
    cute::tma_store_arrive();
  }

  FMHA_DEVICE int head_of(TilePosition at) const {
    return at.group * group_step + at.head * head_step;
  }
};

}  // namespace fmha::sm90
