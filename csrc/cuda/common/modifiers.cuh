// From products to scores: the scale, softcap and any score function, then the bias and ALiBi.
//
// Positions count within the sequence. Rows are queries or, if kTransposed, keys.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/sequence.cuh"
#include "cuda/function/unit.cuh"

namespace fmha {

// What a variant can do to its scores. With any but kPlain they end in natural units.
enum ScoreKind {
  kPlain,
  kStagedBias,  // Only adds a 16-bit bias, which comes through shared memory.
  kAnyTerms,    // Adds whatever ScoreTerms finds.
  kCapped,      // The same, after softcap.
  kFunction,    // Only the unit's score function, which includes the scale and any softcap.
  kFunctionAndTerms,
};

FMHA_HOST_DEVICE constexpr bool has_terms(ScoreKind kind) {
  return kind >= kAnyTerms && kind != kFunction;
}

FMHA_HOST_DEVICE constexpr bool has_function(ScoreKind kind) { return kind >= kFunction; }

// The instruction's error, 2^-11 of the result, is what 16-bit scores would be rounded by.
template <class Element>
FMHA_DEVICE float tanh_for(float x) {
  if constexpr (std::is_same_v<Element, float>) return tanhf(x);
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Leaves tanh(scale * product / softcap). The scores are that times `softcap`.
template <class Element, int kColumns>
FMHA_DEVICE void squash(Fragment<kColumns>& products, const fmha_problem& problem) {
  const float factor = problem.scale / problem.softcap;
  FMHA_UNROLL
  for (int i = 0; i < products.kSize; ++i) {
    products.values[i] = tanh_for<Element>(products.values[i] * factor);
  }
}

// scores = scores * factor + bias
template <class Element, int kColumns>
FMHA_DEVICE void scale_and_add(Fragment<kColumns>& scores, float factor,
                               const PackedFragment<kColumns>& bias) {
  FMHA_UNROLL
  for (int i = 0; i < bias.kSize; ++i) {
    const float2 pair = unpack<Element>(bias.words[i]);
    scores.values[2 * i] = fmaf(scores.values[2 * i], factor, pair.x);
    scores.values[2 * i + 1] = fmaf(scores.values[2 * i + 1], factor, pair.y);
  }
}

// A lane's share of a bias that has one value for each key, for one fragment. A boolean mask of
// that shape may stand in for it, and then counts as 0 or -inf.
template <class Element, int kColumns, bool kTransposed = false>
class KeyBias {
  static constexpr int kValues = kTransposed ? 2 : 2 * ceil_div(kColumns, 64);
  uint32_t bits_[kValues] = {};  // As loaded: widening would wait for each load in turn.

 public:
  FMHA_DEVICE static bool present(Sequences call) {
    return call.buffers.bias != nullptr && call.problem.bias.row == 0;
  }

  // Where a site's values lie.
  struct Source {
    int64_t offset;
    int first_key;

    FMHA_DEVICE static Source of(Sequences call, const Site& site) {
      return {site.offset(call.problem.bias), site.sequence.keys.start};
    }
  };

  KeyBias() = default;

  // Starts the loads, if the call has such a bias. `key` is the fragment's first.
  FMHA_DEVICE KeyBias(Sequences call, Source source, int key) {
    if (!present(call)) return;
    if (call.problem.bias_is_float32) {
      fetch<uint32_t>(call, source, key);
    } else if (call.problem.bias_is_mask) {
      fetch<uint8_t>(call, source, key);
    } else {
      fetch<uint16_t>(call, source, key);
    }
  }

  // scores = scores * factor + bias
  FMHA_DEVICE void scale_and_add(Sequences call, Fragment<kColumns>& scores, float factor) const {
    float values[kValues];  // Widened first, so that the loops below have no branch.
    FMHA_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = value(call, i);
    if (FMHA_RARELY(call.problem.bias_is_mask)) {  // A hidden key's product might be NaN.
      for_each(scores, values, [](float& score, float bias) { score = bias == 0.f ? score : 0.f; });
    }
    for_each(scores, values, [&](float& score, float bias) { score = fmaf(score, factor, bias); });
  }

 private:
  // Visits each score with the value of its key.
  template <class Visit>
  FMHA_DEVICE static void for_each(Fragment<kColumns>& scores, const float (&values)[kValues],
                                   Visit visit) {
    FMHA_UNROLL
    for (int i = 0; i < scores.kPerRow; ++i) {
      float bias[2];
      if constexpr (kTransposed) {
        bias[0] = values[0];
        bias[1] = values[1];
      } else {
        const int holder = i / 2 % 8 * 4 + lane_index() % 4;
        bias[0] = bias[1] = __shfl_sync(kAllLanes, values[i / 16 * 2 + i % 2], holder);
      }
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) visit(scores.at(r, i), bias[r]);
    }
  }

  // Keys past the sequence's end are hidden, so any value serves for them.
  template <class Bits>
  FMHA_DEVICE void fetch(Sequences call, Source source, int key) {
    const fmha_problem& problem = call.problem;
    const Bits* const bias = static_cast<const Bits*>(call.buffers.bias) + source.offset;
    FMHA_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const int own = kTransposed ? lane_row() + 8 * i : i / 2 * 64 + 2 * lane_index() + i % 2;
      const int index = min(source.first_key + key + own, problem.keys - 1);
      bits_[i] = *indexed(bias, index, problem.bias.column);
    }
  }

  FMHA_DEVICE float value(Sequences call, int i) const {
    float number = __uint_as_float(bits_[i]);
    if constexpr (!std::is_same_v<Element, float>) {
      number = call.problem.bias_is_float32 ? number : unpack<Element>(bits_[i]).x;
    }
    const float as_mask = bits_[i] ? 0.f : -kInfinity;
    return call.problem.bias_is_mask ? as_mask : number;
  }
};

// The bias and ALiBi terms of one fragment, whichever the call has. Construct it while the product
// runs, or with a KeyBias that was fetched even earlier.
template <class Element, int kColumns, bool kTransposed = false>
class ScoreTerms {
  using Fetched = KeyBias<Element, kColumns, kTransposed>;

  Sequences call_;
  const Site& site_;
  int row_;
  int column_;
  Fetched key_bias_;

 public:
  FMHA_DEVICE ScoreTerms(Sequences call, const Site& site, int row, int column)
      : ScoreTerms(call, site, row, column,
                   Fetched(call, Fetched::Source::of(call, site), kTransposed ? row : column)) {}

  FMHA_DEVICE ScoreTerms(Sequences call, const Site& site, int row, int column, Fetched key_bias)
      : call_(call), site_(site), row_(row), column_(column), key_bias_(key_bias) {}

  // scores = scores * factor + terms
  FMHA_DEVICE void scale_and_add(Fragment<kColumns>& scores, float factor) const {
    if (Fetched::present(call_)) {
      key_bias_.scale_and_add(call_, scores, factor);
    } else if (call_.buffers.bias == nullptr) {
      // Rounded here, so that no kernel fuses it with what follows and gets other scores.
      FMHA_UNROLL
      for (float& score : scores.values) score = __fmul_rn(score, factor);
    } else if (call_.problem.bias_is_float32) {
      add_bias<float>(scores, factor);
    } else {
      add_bias<Element>(scores, factor);
    }
    if (call_.buffers.alibi_slopes != nullptr) add_alibi(scores);
  }

 private:
  template <class Bias>
  FMHA_DEVICE void add_bias(Fragment<kColumns>& scores, float factor) const {
    const fmha_score_strides& strides = call_.problem.bias;
    const Span rows = kTransposed ? site_.sequence.keys : site_.sequence.queries;
    const Span columns = kTransposed ? site_.sequence.queries : site_.sequence.keys;
    const int64_t down = kTransposed ? strides.column : strides.row;
    const int64_t across = kTransposed ? strides.row : strides.column;
    const int row = row_ + lane_row(), column = column_ + lane_column();
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Bias* bias = static_cast<const Bias*>(call_.buffers.bias) + site_.offset(strides) +
                         (rows.start + row + 8 * r) * down + (columns.start + column) * across;
      const int inside = row + 8 * r < rows.length ? columns.length - column : 0;
      FMHA_UNROLL
      for (int i = 0; i < scores.kPerRow; ++i) {
        const float term = i / 2 * 8 + i % 2 < inside ? static_cast<float>(*bias) : 0.f;
        scores.at(r, i) = fmaf(scores.at(r, i), factor, term);
        bias += i % 2 ? 7 * across : across;
      }
    }
  }

  FMHA_DEVICE void add_alibi(Fragment<kColumns>& scores) const {
    const fmha_problem& problem = call_.problem;
    const Sequence& sequence = site_.sequence;
    const float slope = call_.buffers.alibi_slopes[sequence.index * problem.alibi_sequence_stride +
                                                   site_.flat_head(problem)];
    const int diagonal = sequence.keys.length - sequence.queries.length;
    const float distance =
        row_ + lane_row() - column_ - lane_column() + (kTransposed ? -diagonal : diagonal);
    FMHA_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const int further = i / 2 % 2 * 8 - (i / 4 * 8 + i % 2);
      scores.values[i] = fmaf(-slope, fabsf(distance + further), scores.values[i]);
    }
  }
};

// All that a variant of kKind does to one fragment. Construct it while the product runs.
template <class Element, ScoreKind kKind, int kColumns, bool kTransposed = false>
class Modifiers {
  struct NoTerms {
    template <class... Ignored>
    FMHA_DEVICE explicit NoTerms(const Ignored&...) {}
  };

  const fmha_problem& problem_;
  std::conditional_t<has_terms(kKind), ScoreTerms<Element, kColumns, kTransposed>, NoTerms> terms_;
  PackedFragment<kColumns> cap_slopes_;
  FragmentFunction<kColumns, kTransposed> function_;
  Fragment<kColumns> products_;  // For the function's derivatives.

 public:
  PackedFragment<kColumns> staged_bias;  // For the caller to fill.

  // Takes what ScoreTerms does.
  template <class... Fetched>
  FMHA_DEVICE Modifiers(Sequences call, const Site& site, int row, int column,
                        const Fetched&... key_bias)
      : problem_(call.problem),
        terms_(call, site, row, column, key_bias...),
        function_(call, site, row, column) {}

  FMHA_DEVICE void apply(Fragment<kColumns>& scores) {
    if constexpr (kKind == kStagedBias) {
      scale_and_add<Element>(scores, problem_.scale, staged_bias);
    } else if constexpr (kKind == kAnyTerms) {
      terms_.scale_and_add(scores, problem_.scale);
    } else if constexpr (kKind == kCapped) {
      squash<Element>(scores, problem_);
      FMHA_UNROLL
      for (int i = 0; i < cap_slopes_.kSize; ++i) {
        const float low = scores.values[2 * i], high = scores.values[2 * i + 1];
        cap_slopes_.words[i] = pack<cutlass::half_t>(1.f - low * low, 1.f - high * high);
      }
      terms_.scale_and_add(scores, problem_.softcap);
    } else if constexpr (has_function(kKind)) {
      products_ = scores;
      function_.apply(scores);
      if constexpr (has_terms(kKind)) terms_.scale_and_add(scores, 1.f);
    }
  }

  // From the gradient of the scores to that of the scaled products, to 16-bit accuracy.
  FMHA_DEVICE void undo(Fragment<kColumns>& gradients) {
    if constexpr (has_function(kKind)) {
      function_.undo(products_, gradients, /*adds_shares=*/true);
    } else if constexpr (kKind == kCapped) {
      FMHA_UNROLL
      for (int i = 0; i < cap_slopes_.kSize; ++i) {
        const float2 slopes = unpack<cutlass::half_t>(cap_slopes_.words[i]);
        gradients.values[2 * i] *= slopes.x;
        gradients.values[2 * i + 1] *= slopes.y;
      }
    }
  }
};

}  // namespace fmha
