// What the training kernels see of their unit's score function, whether or not it has one.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/sequence.cuh"
#ifdef FMHA_FUNCTION
#include "cuda/function/fragment.cuh"
#endif

namespace fmha {

#ifdef FMHA_FUNCTION
constexpr bool kUnitHasFunction = true;
constexpr bool kFunctionIsBrief = function::ScoreFunction::kIsBrief;
constexpr bool kReportsMaxScores = function::ScoreFunction::kReportsMaxScores;

template <int kColumns, bool kTransposed>
using FragmentFunction =
    std::conditional_t<function::ScoreFunction::kIsLong,
                       function::InPieces<function::ScoreFunction, kColumns, kTransposed>,
                       function::OnFragment<function::ScoreFunction, kColumns, kTransposed>>;
#else
constexpr bool kUnitHasFunction = false, kFunctionIsBrief = false, kReportsMaxScores = false;

template <int kColumns, bool kTransposed>
struct FragmentFunction {
  FMHA_DEVICE FragmentFunction(Sequences, const Site&, int, int) {}
};
#endif

// For the first `rows` of a fragment's rows, if the call asks. The softmax must not have coasted.
template <class Softmax>
FMHA_DEVICE void raise_max_scores(Sequences call, const Site& site, int row, int rows,
                                  const Softmax& softmax) {
#ifdef FMHA_FUNCTION
  if constexpr (kReportsMaxScores) {
    const float2 upper = softmax.piece(0), lower = softmax.piece(1);
    const int own_row = lane_row() + lane_index() % 2 * 8;
    if (lane_index() % 4 < 2 && own_row < rows) {
      function::raise_max_score(call, site, row + own_row, lane_index() % 2 ? lower : upper);
    }
  }
#endif
}

}  // namespace fmha
