// Writes a block's sums to the bias's gradient, or to one split's float32 share of it.
#pragma once

#include "cuda/bias_grad/steps.cuh"
#include "cuda/sm80/results.cuh"

namespace fmha::bias_grad {

// The gradient is contiguous, and has size 1 along the axes that are summed.
template <class C>
FMHA_DEVICE Destination destination(Sequences call, const Work& work) {
  const int (&origin)[kAxes] = work.origin;
  const fmha_problem& problem = call.problem;
  const Sequence sequence = call[origin[kSequenceAxis]];
  const int query = origin[kQueryAxis] * C::kTileQueries, key = origin[kKeyAxis] * C::kTileKeys;
  const int sizes[] = {problem.keys, problem.queries, problem.heads, problem.groups, problem.batch};
  const int at[] = {sequence.keys.start + key, sequence.queries.start + query, origin[kHeadAxis],
                    origin[kGroupAxis], sequence.batch};
  int64_t offset = work.split;
  FMHA_UNROLL
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (!is_summed(problem, Axis(axis))) offset = offset * sizes[axis] + at[axis];
  }
  const bool one_row = is_summed(problem, kQueryAxis), one_column = is_summed(problem, kKeyAxis);
  void* const tensor =
      problem.grad_bias_splits > 1 ? call.buffers.workspace : call.buffers.grad_bias;
  return {tensor, offset, one_column ? 1 : problem.keys,
          one_row ? 1 : min(sequence.queries.length - query, C::kTileQueries),
          one_column ? 1 : min(sequence.keys.length - key, C::kTileKeys)};
}

FMHA_DEVICE bool writes_floats(const fmha_problem& problem) {
  return problem.bias_is_float32 || problem.grad_bias_splits > 1 || problem.accumulate_grad_bias;
}

// For a gradient that keeps both its queries and its keys.
template <class T, int kColumns>
FMHA_DEVICE void write_fragment(Fragment<kColumns>& sums, const Destination& to, bool aligned) {
  if (aligned) return sm80::store_as<T>(sums, to);
  FMHA_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row() + 8 * r, columns = row < to.rows ? to.columns - lane_column() : 0;
    T* const first = to.row<T>(row) + lane_column();
    FMHA_UNROLL
    for (int i = 0; i < sums.kPerRow; ++i) {
      if (i / 2 * 8 + i % 2 < columns) first[i / 2 * 8 + i % 2] = static_cast<T>(sums.at(r, i));
    }
  }
}

// `row` and `column` are the warp's, within the tile.
template <class Element, class Grid>
FMHA_DEVICE void write_directly(sm80::Sums<Grid>& sums, Sequences call, const Destination& tile,
                                int row, int column) {
  const bool aligned = !call.ragged() && call.problem.keys % 8 == 0;
  FMHA_UNROLL
  for (int f = 0; f < Grid::kFragments; ++f, row += kFragmentRows) {
    const Destination to{tile.tensor, tile.offset + row * tile.row_stride + column, tile.row_stride,
                         tile.rows - row, tile.columns - column};
    if (writes_floats(call.problem)) {
      write_fragment<float>(sums[f], to, aligned);
    } else {
      write_fragment<Element>(sums[f], to, aligned);
    }
  }
}

// Any other is added up in shared memory, in a fixed order. The odd pitch spreads both rows
// and columns over the banks.
template <class C>
struct Spread {
  float values[C::kTileQueries][C::kTileKeys + 1];

  template <class Grid>
  FMHA_DEVICE void write(sm80::Sums<Grid>& sums, const fmha_problem& problem, const Destination& to,
                         int warp) {
    static_assert(C::kTileQueries <= C::kThreads && C::kThreads % C::kTileKeys == 0);
    const int first_row = Grid::row(warp) + lane_row();
    const int first_column = Grid::column(warp) + lane_column();
    FMHA_UNROLL
    for (int f = 0; f < Grid::kFragments; ++f) {
      FMHA_UNROLL
      for (int i = 0; i < sums[f].kSize; ++i) {
        values[first_row + f * kFragmentRows + i / 2 % 2 * 8][first_column + i / 4 * 8 + i % 2] =
            sums[f].values[i];
      }
    }
    __syncthreads();
    if (is_summed(problem, kKeyAxis)) fold<C::kTileQueries, C::kTileKeys, /*kAlongRows=*/true>();
    if (is_summed(problem, kQueryAxis)) fold<C::kTileKeys, C::kTileQueries, /*kAlongRows=*/false>();

    const int column = threadIdx.x % C::kTileKeys;
    if (column >= to.columns) return;
    for (int row = threadIdx.x / C::kTileKeys; row < to.rows; row += C::kThreads / C::kTileKeys) {
      const float value = values[row][column];
      if (problem.accumulate_grad_bias) {
        atomicAdd(to.row<float>(row) + column, value);
      } else if (writes_floats(problem)) {
        to.row<float>(row)[column] = value;
      } else {
        to.row<typename C::Element>(row)[column] = static_cast<typename C::Element>(value);
      }
    }
  }

 private:
  // Leaves the sum of each line in its first place.
  template <int kLines, int kLength, bool kAlongRows>
  FMHA_DEVICE void fold() {
    const auto at = [&](int i) -> float& {
      return kAlongRows ? values[threadIdx.x][i] : values[i][threadIdx.x];
    };
    if (threadIdx.x < kLines) {
      float parts[4] = {};
#pragma unroll 4
      for (int i = 0; i < kLength; i += 4) {
        FMHA_UNROLL
        for (int part = 0; part < 4; ++part) parts[part] += at(i + part);
      }
      at(0) = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
    __syncthreads();
  }
};

}  // namespace fmha::bias_grad
