// One team's attention: 16 rows against 16 keys at a time, with an online softmax.
//
// A 16-bit item of a quantized row holds several elements, and each goes to a product of its own.
// So operand [chunk][index] has, in its column x, element (8 * chunk + x) * kPerHalf + index of
// the head. Queries are loaded, and results stored, in that order.
#pragma once

#include "cache.cuh"
#include "partial.cuh"

namespace fmha::decoder {

FMHA_DEVICE const char* query_row(const Params& p, const Sequence& sequence, int group, int row) {
  return rows_of(p.buffers.q, p.q, sequence, group) +
         (sequence.queries.begin + p.by_heads.quotient(row)) * p.q.row +
         p.by_heads.remainder(row) * p.q_head_stride;
}

// What the teams leave for the block to merge. The padding spreads rows over the banks.
template <class C>
struct TeamResults {
  Columns columns[C::kBlockRows][C::kDim / Columns::kCount + 2];
  Weight weights[C::kBlockRows];
};

template <class C>
class TeamAttention {
 public:
  // Takes rows from `first_row`, and of the keys only those before `end`.
  FMHA_DEVICE TeamAttention(const Params& p, const Sequence& sequence, int group, int first_row,
                            int end)
      : softcap_(p.softcap * kLog2E), float8_{p.float8_kind} {
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + 8 * r + fragment_row();
      const int query = p.by_heads.quotient(row), head = p.by_heads.remainder(row);
      load_query(r, reinterpret_cast<const Pair*>(query_row(p, sequence, group, row)),
                 query < sequence.queries.size() ? p.head_dim : 0);
#ifdef FMHA_FUNCTION
      function_ = &p.buffers.function, first_key_ = sequence.keys.begin, scale_[r] = 1;
      function_rows_[r] = {*function_, sequence.index, group * p.heads + head, query};
#else
      scale_[r] = p.softcap ? __fdividef(p.scale, p.softcap) : p.scale * kLog2E;
#endif
      if constexpr (!std::is_same_v<Operand, typename C::Element>) scale_[r] *= convert_query(r);
      if constexpr (C::kScaled) scale_[r] *= float8_.factor();
      if (p.buffers.alibi_slopes) {
        const float* slopes = p.buffers.alibi_slopes + sequence.index * p.slope_stride;
        slope_[r] = slopes[group * p.heads + head] * kToScore;
        own_position_[r] = sequence.keys.end - sequence.queries.size() + query;
      }
      // A row that does not exist is never stored. It copies a mask, so as not to need one.
      visible_[r] = sequence.visible(p, min(query, sequence.queries.size() - 1));
      visible_[r].end = min(visible_[r].end, end);
    }
    if (!p.softcap && !p.buffers.alibi_slopes) {
      plain_ = {visible_[1].begin, visible_[0].end - kTeamKeys + 1};
    }
  }

  // `position` is that of the first key of `data`.
  FMHA_DEVICE void attend(const KeysAndValues<C>& data, int position) {
    float scores[2][4] = {};  // [eight keys][row, key]
    with_codes([&](auto codes) { multiply_keys(scores, data, codes); });
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (C::kScaled) scores[i / 4][i % 4] *= data.scale(key_of(i));
      scores[i / 4][i % 4] = rounded_product(scores[i / 4][i % 4], scale_[i / 2 % 2]);
#ifdef FMHA_FUNCTION
      scores[i / 4][i % 4] = function_rows_[i / 2 % 2].score(
          *function_, position - first_key_ + key_of(i), scores[i / 4][i % 4]);
#endif
    }
    if (!plain_.contains(position)) modify_and_mask(scores, position);
    follow_maxima(scores);
    exponentiate(scores);
    if constexpr (C::kScaled) apply_value_scales(scores, data);
    Pair weights[4];
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      weights[i] = Operand::pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
    with_codes([&](auto codes) { multiply_values(weights, data, codes); });
  }

  FMHA_DEVICE void store(TeamResults<C>& to, bool is_broken) const {
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = team_index() * kTeamRows + 8 * r + fragment_row();
      const float sum = row_sum(weight_[r].sum);
      to.weights[row] = {weight_[r].max, is_broken ? kNan : sum};
      const float unit = C::kScaled ? unit_[r] * float8_.factor() : 1;
      float* own = reinterpret_cast<float*>(to.columns[row]) + fragment_column() * kPerHalf;
      FMHA_UNROLL
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        FMHA_UNROLL
        for (int i = 0; i < 2 * kPerHalf; ++i) {
          own[8 * chunk * kPerHalf + i] = out_[chunk][i % kPerHalf][2 * r + i / kPerHalf] * unit;
        }
      }
    }
  }

 private:
  using Operand = typename C::Operand;
  static constexpr int kPerHalf = C::kPerHalf;

  // Among the team's keys, that of the lane's score `i`.
  static FMHA_DEVICE int key_of(int i) { return i / 4 * 8 + fragment_column() + i % 2; }

  // Calls `use` with what widens the cache's codes. A float8 dtype is chosen once for a whole
  // product; but for each word where products are plain C++, whose three copies would spill.
  template <class Use>
  FMHA_DEVICE void with_codes(Use use) const {
    if constexpr (!C::kScaled) {
      use(typename C::Format{});
    } else if constexpr (FMHA_PTX_ARCH >= 800) {
      float8_.with_dtype(use);
    } else {
      use(float8_);
    }
  }

  FMHA_DEVICE Pair& query_pair(int r, int chunk, int index) {
    return query_[chunk / 2][index][chunk % 2 * 2 + r];
  }

  FMHA_DEVICE void load_query(int r, const Pair* row, int size) {
    FMHA_UNROLL
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      const int first = (8 * chunk + fragment_column()) * kPerHalf;
      Pair pairs[kPerHalf];
      FMHA_UNROLL
      for (int i = 0; i < kPerHalf; ++i) pairs[i] = first < size ? row[first / 2 + i] : 0;
      FMHA_UNROLL
      for (int i = 0; i < kPerHalf; ++i) {
        const Pair left = pairs[i / 2], right = pairs[(kPerHalf + i) / 2];
        query_pair(r, chunk, i) = kPerHalf == 1 ? left
                                  : i % 2       ? high_halves(left, right)
                                                : low_halves(left, right);
      }
    }
  }

  // From bfloat16 to float16, divided by the returned power of two, which brings it into range.
  FMHA_DEVICE float convert_query(int r) {
    constexpr int kPairs = C::kChunks * kPerHalf;
    float largest = 0x1p-100f;
    FMHA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Pair pair = query_pair(r, i / kPerHalf, i % kPerHalf);
      largest =
          fmaxf(largest, fmaxf(fabsf(BFloat16::widen(pair)), fabsf(BFloat16::widen(pair >> 16))));
    }
    constexpr uint32_t kExponentBits = 0x7f800000;
    const float unit =
        bit_cast<float>(bit_cast<uint32_t>(row_max(largest)) & kExponentBits) * 0x1p-14f;
    const float inverse = 1 / unit;
    FMHA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      Pair& pair = query_pair(r, i / kPerHalf, i % kPerHalf);
      pair = Float16::pack(BFloat16::widen(pair) * inverse, BFloat16::widen(pair >> 16) * inverse);
    }
    return unit;
  }

  template <class Codes>
  FMHA_DEVICE void multiply_keys(float (&scores)[2][4], const KeysAndValues<C>& data,
                                 Codes codes) const {
    const int key = fragment_row();
    const Dequantizer<C, Codes> widen[2] = {{codes, data, key, key},
                                            {codes, data, key + 8, key + 8}};
    FMHA_UNROLL
    for (int chunk = 0; chunk < C::kChunks; chunk += 2) {
      Pair blocks[4];
      data.keys.template load<false>(blocks, chunk);
      FMHA_UNROLL
      for (int i = 0; i < kPerHalf; ++i) {
        FMHA_UNROLL
        for (int half = 0; half < 2; ++half) {
          multiply_blocks<Operand>(scores[half], query_[chunk / 2][i],
                                   widen[half](blocks[2 * half], i),
                                   widen[half](blocks[2 * half + 1], i));
        }
      }
    }
  }

  FMHA_DEVICE void modify_and_mask(float (&scores)[2][4], int position) const {
    if (softcap_ != 0) {
      FMHA_UNROLL
      for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] = softcap_ * tanhf(scores[i / 4][i % 4]);
    }
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int r = i / 2 % 2, key = position + key_of(i);
      const float penalty = slope_[r] * fabsf(static_cast<float>(own_position_[r] - key));
      float& score = scores[i / 4][i % 4];
      score = visible_[r].contains(key) ? score - penalty : -kInfinity;
    }
  }

  // Scores count from the largest so far, whose weight is then 1 and loses nothing to 16 bits. A
  // quantized cache, whose values err far more and whose decoding is bound by arithmetic, keeps an
  // earlier maximum until a score passes it by the headroom.
  FMHA_DEVICE void follow_maxima(const float (&scores)[2][4]) {
    constexpr float kHeadroom = C::kQuantized && !kReportsMaxScores ? 2 / kScoreToLog2 : 0;
    float own[2];
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      own[r] = fmaxf(fmaxf(scores[0][2 * r], scores[0][2 * r + 1]),
                     fmaxf(scores[1][2 * r], scores[1][2 * r + 1]));
    }
    const auto passes = [&](int r) { return own[r] - weight_[r].max > kHeadroom; };
    if (!any_in_wave(passes(0) | passes(1))) return;
    float decay[2];
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float max = fmaxf(weight_[r].max, row_max(own[r]));
      decay[r] = weight_of(weight_[r].max - finite_max(max));
      weight_[r] = {max, weight_[r].sum * decay[r]};
      if constexpr (C::kScaled) unit_[r] *= decay[r];
    }
    if constexpr (!C::kScaled) scale_output(decay);
  }

  FMHA_DEVICE void scale_output(const float (&factors)[2]) {
    FMHA_UNROLL
    for (int i = 0; i < C::kDim / 2; ++i) {
      out_[i / 4 / kPerHalf][i / 4 % kPerHalf][i % 4] *= factors[i / 2 % 2];
    }
  }

  // Turns scores into weights.
  FMHA_DEVICE void exponentiate(float (&scores)[2][4]) {
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int r = i % 2;
      float &first = scores[i / 2][2 * r], &second = scores[i / 2][2 * r + 1];
      first = weight_of(first - finite_max(weight_[r].max));
      second = weight_of(second - finite_max(weight_[r].max));
      weight_[r].sum += first + second;
    }
  }

  // A weight times its value's scale may be of any size, but has to pass through float16. So these
  // products, and the output, count in a unit that follows a row's largest product so far.
  FMHA_DEVICE void apply_value_scales(float (&weights)[2][4], const KeysAndValues<C>& data) {
    constexpr float kUsual = 0x1p12f, kMost = 0x1p15f, kSmallestUnit = 0x1p-126f;
    float own[2] = {};
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) {
      weights[i / 4][i % 4] *= data.scale(kTeamKeys + key_of(i));
      own[i / 2 % 2] = fmaxf(own[i / 2 % 2], fabsf(weights[i / 4][i % 4]));
    }
    const auto inverse = [&](int r) { return fast_inverse(fmaxf(unit_[r], kSmallestUnit)); };
    if (any_in_wave((own[0] > unit_[0] * kMost) | (own[1] > unit_[1] * kMost))) {
      float factors[2];
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float before = unit_[r];
        unit_[r] = fmaxf(before, row_max(own[r]) / kUsual);
        factors[r] = unit_[r] == before ? 1 : before * inverse(r);
      }
      scale_output(factors);
    }
    const float inverses[2] = {inverse(0), inverse(1)};
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) weights[i / 4][i % 4] *= inverses[i / 2 % 2];
  }

  template <class Codes>
  FMHA_DEVICE void multiply_values(const Pair (&weights)[4], const KeysAndValues<C>& data,
                                   Codes codes) {
    const int key = kTeamKeys + fragment_column();
    const Dequantizer<C, Codes> widen[2] = {{codes, data, key, key + 1},
                                            {codes, data, key + 8, key + 9}};
    FMHA_UNROLL
    for (int chunk = 0; chunk < C::kChunks; chunk += 2) {
      Pair blocks[4];
      data.values.template load<true>(blocks, chunk);
      FMHA_UNROLL
      for (int i = 0; i < kPerHalf; ++i) {
        FMHA_UNROLL
        for (int next = 0; next < 2; ++next) {
          multiply_blocks<Operand>(out_[chunk + next][i], weights, widen[0](blocks[next], i),
                                   widen[1](blocks[2 + next], i));
        }
      }
    }
  }

  // An index `r` picks one of the lane's two rows, which are eight apart.
  Pair query_[C::kChunks / 2][kPerHalf][4];
  float out_[C::kChunks][kPerHalf][4] = {};
  Weight weight_[2];    // The sums are of this lane's keys alone.
  float unit_[2] = {};  // Of `out_`, if the cache is `ScaledFloat8`.
  float scale_[2], softcap_, slope_[2] = {};
  ScaledFloat8 float8_;
  int own_position_[2] = {};
  Range visible_[2];  // The second row's begins and ends no earlier than the first's.
  Range plain_{};     // Keys that start at these positions need only the scale.
#ifdef FMHA_FUNCTION  // It includes the scale and any softcap.
  const function::ScoreFunction* function_;
  function::Row<function::ScoreFunction> function_rows_[2];
  int first_key_;
#endif
};

}  // namespace fmha::decoder
