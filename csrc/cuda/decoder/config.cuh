// The compile-time shape of a decoder, and its arguments.
#pragma once

#include <type_traits>

#include "include/fmha_decode_params.h"
#include "numbers.cuh"

namespace fmha::decoder {

constexpr int kTeamRows = 16;  // A row is one query and one head of the group; heads vary fastest.
constexpr int kTeamKeys = 16;

// Scores count in units of log2, but a function's in its own: it may return any float at all.
#ifdef FMHA_FUNCTION
constexpr bool kReportsMaxScores = function::ScoreFunction::kReportsMaxScores;
constexpr float kToScore = 1, kScoreToLog2 = kLog2E, kFromScore = 1;
#else
constexpr bool kReportsMaxScores = false;
constexpr float kToScore = kLog2E, kScoreToLog2 = 1, kFromScore = kLn2;
#endif

struct Params : fmha_decode_problem {
  fmha_decode_buffers buffers;
  Divisor by_row_blocks, by_groups, by_heads, by_page_size, by_splits, by_workers;
  int page_count;

  Params(const fmha_decode_problem& problem, const fmha_decode_buffers& buffers, int block_rows)
      : fmha_decode_problem(problem),
        buffers(buffers),
        by_row_blocks(ceil_div(max_queries * heads, block_rows)),
        by_groups(groups),
        by_heads(heads),
        by_page_size(page_size),
        by_splits(splits ? splits : workers),
        by_workers(workers),
        page_count(keys / by_page_size.value) {}
};

// `kDim` is the head size, rounded up to a power of two. `kResident` blocks share a processor.
template <class Element_, class Format_, int kDim_, int kTeams_, int kStages_, int kResident_>
struct Config {
  using Element = Element_;
  using Format = Format_;
  static constexpr int kDim = kDim_, kTeams = kTeams_, kStages = kStages_, kResident = kResident_;

  static constexpr bool kQuantized = Format::kPerHalf > 1;
  // Its rows' scales go into the scores and the weights. Other formats' go into the operands.
  static constexpr bool kScaled = std::is_same_v<Format, ScaledFloat8>;
  // float16 holds every code and every coefficient, so a quantized cache is widened to that.
  using Operand = std::conditional_t<kQuantized, Float16, Element>;

  static constexpr int kThreads = kTeams * kTeamSize;
  static constexpr int kBlockRows = kTeams * kTeamRows;
  static constexpr int kTileKeys = kTeams * kTeamKeys;
  static constexpr int kPerHalf = Format::kPerHalf;
  static constexpr int kRowBytes = 2 * kDim / kPerHalf;
  static constexpr int kChunks = kRowBytes / 16;  // A chunk is the width of one 8x8 block.
  static_assert(kChunks >= 2);
};

}  // namespace fmha::decoder
