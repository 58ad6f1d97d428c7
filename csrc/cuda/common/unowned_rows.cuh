// Gives zeros to the rows before the first packed sequence and after the last.
//
// A call is checked to have none, but a CUDA graph may be replayed with shorter sequences. No tile
// covers those rows, so all blocks of a kernel share them out.
#pragma once

#include "cuda/common/sequence.cuh"

namespace fmha {

class UnownedRows {
  Sequences call_;
  int64_t thread_;
  int64_t threads_;

 public:
  // The caller is number `thread` of the `threads` in each block that take part.
  FMHA_DEVICE UnownedRows(Sequences call, int thread, int threads)
      : call_(call),
        thread_(int64_t{blockIdx.x} * threads + thread),
        threads_(int64_t{gridDim.x} * threads) {}

  template <class Element>
  FMHA_DEVICE void clear_output() const {
    if (!call_.ragged()) return;
    const fmha_problem& problem = call_.problem;
    const int heads = problem.groups * problem.heads;
    const int element_bytes = problem.out_is_float32 ? sizeof(float) : sizeof(Element);
    for_each_run(call_.packed_queries(), [&](Span rows) {
      clear(call_.buffers.out, rows, heads * problem.value_dim * element_bytes);
      if (!call_.buffers.lse) return;
      FMHA_NO_UNROLL
      for (int64_t row = rows.start + thread_; row < rows.start + rows.length; row += threads_) {
        FMHA_NO_UNROLL
        for (int64_t head = 0; head < heads; ++head) {
          call_.buffers.lse[head * problem.queries + row] = -kInfinity;
        }
      }
    });
  }

  // Float32 sums, and the gradients of a cache, start as zeros.
  template <class Element>
  FMHA_DEVICE void clear_gradients() const {
    if (!call_.ragged()) return;
    const fmha_problem& problem = call_.problem;
    const fmha_buffers& buffers = call_.buffers;
    const int column_bytes = problem.groups * sizeof(Element);
    if (problem.key_splits <= 1) {
      for_each_run(call_.packed_queries(), [&](Span rows) {
        clear(buffers.dq, rows, problem.heads * problem.key_dim * column_bytes);
      });
    }
    if (problem.accumulate_dkv || buffers.k_len != nullptr) return;
    for_each_run(call_.packed_keys(), [&](Span rows) {
      clear(buffers.dk, rows, problem.key_dim * column_bytes);
      clear(buffers.dv, rows, problem.value_dim * column_bytes);
    });
  }

 private:
  template <class Visit>
  FMHA_DEVICE static void for_each_run(Boundaries starts, Visit visit) {
    const int first = starts[0], last = starts[starts.sequences], rows = starts.rows;
    if (!FMHA_RARELY(first > 0 || last < rows)) return;
    FMHA_NO_UNROLL
    for (int run = 0; run < 2; ++run) visit(run == 0 ? Span{0, first} : Span{last, rows - last});
  }

  // Rows are multiples of 16 bytes.
  FMHA_DEVICE void clear(void* tensor, Span rows, int row_bytes) const {
    const int64_t pieces = row_bytes / sizeof(uint4), end = (rows.start + rows.length) * pieces;
    FMHA_NO_UNROLL
    for (int64_t piece = rows.start * pieces + thread_; piece < end; piece += threads_) {
      static_cast<uint4*>(tensor)[piece] = {};
    }
  }
};

}  // namespace fmha
