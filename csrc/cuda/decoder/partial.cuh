// Attention over some of the keys, as a value that can be merged, parked and finished.
#pragma once

#include "schedule.cuh"

namespace fmha::decoder {

// `sum` adds up `weight_of(score - max)`, and no score is far above `max`.
struct alignas(8) Weight {
  float max = -kInfinity, sum = 0;
};

struct alignas(16) Columns {
  static constexpr int kCount = 4;
  float values[kCount] = {};
};

// What to subtract from scores, so that a row that has seen no key gives 0 and not NaN.
FMHA_DEVICE float finite_max(float max) { return max == -kInfinity ? 0 : max; }

FMHA_DEVICE float weight_of(float shortfall) { return fast_exp2(shortfall * kScoreToLog2); }

// Four columns of one row, not yet divided by the weight's sum.
struct Partial {
  Weight weight;
  Columns columns;

  // The same value, counted from a `max` that is no smaller.
  FMHA_DEVICE void rebase(float max) {
    const float factor = weight_of(weight.max - finite_max(max));
    weight = {max, weight.sum * factor};
    FMHA_UNROLL
    for (float& value : columns.values) value *= factor;
  }

  template <int kCount>
  FMHA_DEVICE void merge(const Partial (&others)[kCount]) {
    float max = weight.max;
    FMHA_UNROLL
    for (const Partial& other : others) max = fmaxf(max, other.weight.max);
    rebase(max);
    FMHA_UNROLL
    for (Partial other : others) {
      other.rebase(max);
      weight.sum += other.weight.sum;
      FMHA_UNROLL
      for (int i = 0; i < Columns::kCount; ++i) columns.values[i] += other.columns.values[i];
    }
  }

  // With the lanes of the team that are multiples of `spacing`, a power of two, away.
  FMHA_DEVICE void merge_lanes(int spacing) {
    float max = weight.max;
    FMHA_NO_UNROLL
    for (int bit = spacing; bit < kTeamSize; bit *= 2) max = fmaxf(max, shuffle_xor(max, bit));
    rebase(max);
    FMHA_NO_UNROLL
    for (int bit = spacing; bit < kTeamSize; bit *= 2) {
      weight.sum += shuffle_xor(weight.sum, bit);
      FMHA_UNROLL
      for (float& value : columns.values) value += shuffle_xor(value, bit);
    }
  }
};

// The row that a `Partial` belongs to. `row` counts within the sequence.
struct Place {
  int batch, first_query, group, row;
};

// A row of the output and the LSE.
template <class Element>
class Destination {
 public:
  FMHA_DEVICE Destination(const Params& p, const Place& at) {
    const int query = at.first_query + p.by_heads.quotient(at.row);
    const int head = at.group * p.heads + p.by_heads.remainder(at.row);
    const int64_t all_heads = p.groups * p.heads, token = int64_t{at.batch} * p.queries + query;
    const int64_t item = (token * all_heads + head) * p.head_dim;
    out_ = static_cast<char*>(p.buffers.out) + item * (p.out_is_float32 ? 4 : 2);
    lse_index_ = (at.batch * all_heads + head) * p.queries + query;
    if (p.buffers.sinks) sink_ = rounded_product(p.buffers.sinks[head], kToScore);
  }

  FMHA_DEVICE void write(const Params& p, int column, Partial partial) const {
    if (column == 0) report(p.buffers, partial.weight);
    if (p.buffers.sinks) partial.merge({Partial{{sink_, 1}, {}}});
    const auto [max, sum] = partial.weight;
    const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
    FMHA_UNROLL
    for (float& value : partial.columns.values) value *= inverse;
    store(p, column, partial.columns);
    if (column == 0 && p.buffers.lse)
      p.buffers.lse[lse_index_] = (max + log2f(sum) * (1 / kScoreToLog2)) * kFromScore;
  }

  // The whole row, with 0 and an LSE of -inf, or with NaN.
  FMHA_DEVICE void fill(const Params& p, float value) const {
    FMHA_NO_UNROLL
    for (int column = 0; column < p.head_dim; column += Columns::kCount) {
      store(p, column, {{value, value, value, value}});
    }
    if (p.buffers.lse) p.buffers.lse[lse_index_] = value - kInfinity;
    report(p.buffers, {-kInfinity, value});
  }

 private:
  // The search passes over NaN, which shows in the sum. An infinite score makes that NaN too.
  template <class Buffers>
  FMHA_DEVICE void report(const Buffers& buffers, Weight weight) const {
    if constexpr (kReportsMaxScores) {
      const bool is_nan = weight.sum != weight.sum && weight.max != kInfinity;
      buffers.function.max_scores[lse_index_] = is_nan ? kNan : weight.max;
    }
  }

  FMHA_DEVICE void store(const Params& p, int column, const Columns& columns) const {
    const float (&x)[Columns::kCount] = columns.values;
    if (p.out_is_float32) {
      *reinterpret_cast<Columns*>(out_ + 4 * column) = columns;
    } else {
      *reinterpret_cast<uint64_t*>(out_ + 2 * column) =
          Element::pack(x[0], x[1]) | uint64_t{Element::pack(x[2], x[3])} << 32;
    }
  }

  char* out_;
  int64_t lse_index_;
  float sink_ = 0;
};

// The partial results of sequences that were cut, between the two kernels. Its rows count in 32
// bits.
class Workspace {
 public:
  FMHA_DEVICE explicit Workspace(const Params& p)
      : rows_(p.max_queries * p.heads),
        slot_rows_(p.groups * rows_),
        width_(p.head_dim / Columns::kCount) {
    const int all_rows = (p.splits ? p.workers : 2 * p.workers) * slot_rows_;
    columns_ = reinterpret_cast<Columns*>(p.buffers.workspace);
    weights_ = reinterpret_cast<Weight*>(columns_ + int64_t{all_rows} * width_);
    pieces_ = reinterpret_cast<Pieces*>(weights_ + all_rows);
  }

  FMHA_DEVICE Pieces& pieces(int sequence) const { return pieces_[sequence]; }

  // Before the first kernel has ended, so perhaps not yet written. Its slots do exist.
  FMHA_DEVICE Pieces guess_pieces(const Params& p, int sequence) const {
    const int first = clamp(load_word<true>(&pieces_[sequence].first), 0, p.workers - 1);
    return {first, clamp(load_word<true>(&pieces_[sequence].count), 1, p.workers - first)};
  }

  FMHA_DEVICE void store(int slot, const Place& at, int column, const Partial& partial) const {
    columns(slot, at, column) = partial.columns;
    if (column == 0) weights_[row(slot, at)] = partial.weight;
  }

  FMHA_DEVICE Partial load(int slot, const Place& at, int column) const {
    return {weights_[row(slot, at)], columns(slot, at, column)};
  }

 private:
  FMHA_DEVICE int row(int slot, const Place& at) const {
    return slot * slot_rows_ + (at.group * rows_ + at.row);
  }

  FMHA_DEVICE Columns& columns(int slot, const Place& at, int column) const {
    return (columns_ + column / Columns::kCount)[int64_t{row(slot, at)} * width_];
  }

  int rows_, slot_rows_, width_;
  Columns* columns_;
  Weight* weights_;
  Pieces* pieces_;
};

}  // namespace fmha::decoder
