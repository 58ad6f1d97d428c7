// The FP8 main loop. Each warpgroup owns 64 queries of a tile.
//
// An FP8 product keeps only 13 bits of its sum, and cuts the rest off. Summed in the tensor cores,
// a long row would lose its later keys. So each tile's P V starts from zero, in the registers that
// its scores have left, and is then added to the output in float32. A warpgroup's own products thus
// cannot run under its softmax, but those of the others do.
#pragma once

#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/fp8/products.cuh"
#include "cuda/sm90/fp8/scales.cuh"
#include "cuda/sm90/fp8/softmax.cuh"

namespace fmha::sm90::fp8 {

template <class C>
class Consumer {
  using Scores = Fragment<C::kTileKeys>;
  using Weights = Codes<C::kTileKeys>;
  using Found = TiledSoftmax::Found;
  // Rows are normalised by the sums of their rounded weights, which the tensor cores provide. But
  // an LSE needs the exact sums, and weights that carry their values' scales have other ones.
  static constexpr bool kSumsExactly = C::kWritesLse || C::kScalesByKey;
  using Scales = std::conditional_t<C::kScalesByKey, KeyScales<C>, TileScales<C>>;
  static constexpr bool kIsCapped = C::kScores == kCapped;

  const Params<C>& params_;
  Shared<C>& shared_;
  const int warpgroup_;
  const int tile_row_;  // This warp's first.
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kKeyStages> key_at_;  // And of the values.
  Cursor<Shared<C>::kWorkSlots> work_at_;

  // The current work. What is rarely needed is read from its slot, to save registers.
  Range plain_;  // The first keys of the tiles that need no mask, and have positive factors.
  float query_factors_[2];
  float capped_offsets_[2] = {};  // Without a cap, only the LSE needs the offsets.
  Scales scales_;
  TiledSoftmax softmax_;
  Fragment<C::kValueDim> output_;

 public:
  FMHA_DEVICE Consumer(const Params<C>& params, Shared<C>& shared, int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / kWarpgroupWarps),
        tile_row_(warp * kFragmentRows) {}

  FMHA_DEVICE void run() {
    FMHA_NO_UNROLL
    for (; receive_work(); query_at_.advance(), work_at_.advance()) {
      FMHA_NO_UNROLL
      while (step()) continue;
      TiledSoftmax::Finished rows{softmax_};
      if constexpr (!kIsCapped) load_offsets(rows.offsets);
      write_output(params_, shared_, work(), tile_row_, output_, rows);
    }
    if (!C::kScalesByKey && tile_row_ == 0 && lane_index() == 0) {
      Transposer<C>::dismiss(shared_, key_at_);
    }
    cute::tma_store_wait<0>();  // Shared memory must outlive the copy that reads it.
  }

 private:
  // Returns whether the work has another tile. A warp's own instructions set the pace, so whatever
  // does not need a product's result comes before the wait for it.
  FMHA_DEVICE bool step() {
    Scores scores;
    multiply<CodePair, C::kKeyDim / 2, Into::kNew>(
        scores, rows_of(shared_.q[query_at_.stage()], warpgroup_ * kWarpgroupRows),
        rows_of(shared_.k[key_at_.stage()]));

    const Step tile(shared_.steps[key_at_.stage()]);
    const bool has_values = C::kScalesByKey || shared_.transposed.is_full(key_at_);
    if constexpr (C::kScalesByKey) {
      shared_.transposed.wait(key_at_);
      scales_.enter(shared_.scales[key_at_.stage()]);
    } else {
      scales_.enter(params_, work(), tile.key(), [&] { plain_ = {}; });
    }
    const bool is_partial = C::kSparse && tile.partial();
    auto keep = KeepBits<C::kTileKeys>::all();
    if constexpr (C::kSparse) {
      if (is_partial) keep = sparse().template keep_bits<C::kTileKeys>(first_row(), tile.key());
    }
    float factors[2];
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) factors[row] = query_factors_[row] * scales_.key_factor();
    const bool is_plain = !is_partial & plain_.contains(tile.key());

    await<0>(scores);
    shared_.keys.release(key_at_);
    shared_.queries.release_if(tile.last(), query_at_);
    if constexpr (kIsCapped) {
      scales_.scale_products(scores);
      cap(scores, factors);
    }

    Weights weights;
    Found found{};
    float shares[2] = {};
    if (!FMHA_RARELY(!is_plain) || mask(scores, factors, keep, tile.key())) {
      if constexpr (!kIsCapped) scales_.scale_products(scores);
      found = softmax_.search(scores, factors, output_);
      encode(scores, factors, found, weights, shares);
    } else {
      clear(weights);
    }
    if (FMHA_RARELY(!has_values)) shared_.transposed.wait(key_at_);
    add_values(weights, found, shares, !tile.last());
    return !tile.last();
  }

  // Also gives the `shares` with which P V counts in the output.
  FMHA_DEVICE void encode(Scores& products, const float (&factors)[2], const Found& found,
                          Weights& codes, float (&shares)[2]) {
    Scores weights = products;
    float sums[2];
    TiledSoftmax::weigh(weights, factors, found, sums);
    if constexpr (kSumsExactly) softmax_.count(sums, found);
    shares[0] = found.shares[0], shares[1] = found.shares[1];
    scales_.scale_weights(weights, shares);
    FMHA_UNROLL
    for (int word = 0; word < codes.kSize; ++word) {
      // Exponentials would set the pace. Those that no sum needs are left out for some words.
      const bool is_logarithmic =
          !kSumsExactly && (word / 2 * C::kLogarithmicQuarters) % 4 < C::kLogarithmicQuarters;
      codes.words[word] = is_logarithmic ? logarithmic_word(products, word, factors[word % 2],
                                                            found.levels[word % 2])
                                         : rounded_word(weights, word);
    }
  }

  // P V comes in parts of some columns, and each is added while the next one runs.
  FMHA_DEVICE void add_values(Weights& weights, const Found& found, const float (&shares)[2],
                              bool goes_on) {
    constexpr int kParts = C::kValueDim / C::kPartColumns;
    Fragment<C::kPartColumns> parts[C::kRunningParts];
    static_assert(C::kRunningParts <= 2, "the last two waits below would differ");
    const auto at = key_at_;
    const auto start = [&](int index) {
      multiply<CodePair, C::kTileKeys / 2, Into::kNew>(
          parts[index % C::kRunningParts], weights,
          TransposedValues(shared_.v[at.stage()], index * C::kPartColumns));
    };
    Fragment<8> sums;
    if constexpr (!kSumsExactly) {
      multiply<CodePair, C::kTileKeys / 2, Into::kNew>(sums, weights, Quarters(shared_.quarters));
    }
    FMHA_UNROLL
    for (int index = 0; index < C::kRunningParts; ++index) start(index);
    key_at_.advance();
    const bool has_keys = shared_.keys.is_full(key_at_);
    FMHA_UNROLL
    for (int index = 0; index < kParts; ++index) {
      auto& part = parts[index % C::kRunningParts];
      index < kParts - 1 ? await<C::kRunningParts - 1>(part) : await<0>(part);
      if (index == kParts - 1) shared_.values.release(at);
      if (!kSumsExactly && index == 0) {
        pin(sums);
        softmax_.count({sums.at(0, 0), sums.at(1, 0)}, found);
      }
      FMHA_UNROLL
      for (int i = 0; i < part.kSize; ++i) {
        float& sum = output_.values[index * part.kSize + i];
        sum = fmaf(part.values[i], shares[i / 2 % 2], sum);
        cute::warpgroup_fence_operand(sum);
      }
      if (index + C::kRunningParts < kParts) start(index + C::kRunningParts);
    }
    if (FMHA_RARELY(goes_on & !has_keys)) shared_.keys.wait(key_at_);
  }

  // Leaves tanh(score / softcap), and the factors that go with that.
  FMHA_DEVICE void cap(Scores& scores, float (&factors)[2]) const {
    FMHA_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const float ratio = fmaf(scores.values[i], factors[i / 2 % 2], capped_offsets_[i / 2 % 2]);
      scores.values[i] = tanh_for<typename C::Element>(ratio);
    }
    factors[0] = factors[1] = params_.problem.softcap * kLog2E;
  }

  // Returns false if the warp sees none of the scores.
  FMHA_DEVICE bool mask(Scores& scores, float (&factors)[2], KeepBits<C::kTileKeys> keep, int key) {
    if constexpr (C::kScalesByKey && !kIsCapped) scales_.scale_products_now(scores, shared_.ones);
    // Only a positive factor keeps the order of the scores, and keeps -inf hidden.
    if (!kIsCapped &&
        !__all_sync(kAllLanes, (factors[0] >= kLeastFactor) & (factors[1] >= kLeastFactor))) {
      scores.scale_rows(factors);
      factors[0] = factors[1] = 1.f;
    }
    keep &= work().mask.template keep_bits<C::kTileKeys>(first_row(), key);
    if constexpr (C::kCache) {
      const Range readable{work().first_key - key, C::kTileKeys};
      keep &= keep_columns<C::kTileKeys>(readable, readable);
    }
    if (warp_uniform(own_rows()) <= 0 || !keep.any()) return false;
    hide(scores, keep, -kInfinity);
    return true;
  }

  // The compiler must not know this zero: it would write it early, and so serialise the products.
  FMHA_DEVICE void clear(Weights& weights) const {
    const uint32_t zero = params_.dealing.tile_rows < 0;
    FMHA_UNROLL
    for (uint32_t& word : weights.words) word = zero;
  }

  FMHA_DEVICE bool receive_work() {
    shared_.queries.wait(query_at_);
    if (warp_uniform(work().site.sequence.index) < 0) return false;
    load_by_query(query_factors_, params_.q_scale.data);
    if constexpr (kIsCapped) load_offsets(capped_offsets_);
    Range unmasked = work().mask.template unmasked<C::kTileKeys>(first_row());
    if constexpr (C::kCache) unmasked.begin = max(unmasked.begin, work().first_key);
    scales_.reset();
    softmax_.reset();
    output_.clear();
    shared_.keys.wait(key_at_);
    const bool are_ordinary = is_ordinary(query_factors_[0]) & is_ordinary(query_factors_[1]);
    const bool may_be_plain = __all_sync(kAllLanes, are_ordinary & (own_rows() > 0));
    plain_ = {warp_uniform(unmasked.begin), warp_uniform(may_be_plain ? unmasked.end : 0)};
    return true;
  }

  FMHA_DEVICE void load_offsets(float (&offsets)[2]) const {
    if (params_.score_offsets) load_by_query(offsets, params_.score_offsets);
  }

  // From a tensor that is laid out as the queries' scales. Rows past the last query repeat it.
  FMHA_DEVICE void load_by_query(float (&to)[2], const float* tensor) const {
    const ScaleTensor& like = params_.q_scale;
    const Site own = site();
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = min(first_row() + lane_row() + 8 * r, work().rows.end - 1);
      const uint32_t block = like.block.divide(own.sequence.queries.start + row);
      to[r] = __ldg(tensor + own.offset(like.strides) + block * like.strides.row) * params_.unit;
    }
  }

  FMHA_DEVICE const Work& work() const { return shared_.work[work_at_.stage()]; }

  FMHA_DEVICE const Seat& seat() const { return shared_.seats[tile_row_ / kFragmentRows]; }
  FMHA_DEVICE Site site() const { return seat().site(params_.problem, work()); }
  FMHA_DEVICE int first_row() const { return work().rows.begin + seat().row; }
  FMHA_DEVICE int own_rows() const { return seat().rows(params_.problem, work()); }
  // Heads share a tile only if they share this mask.
  FMHA_DEVICE SparseMask sparse() const { return {params_.call(), work().site}; }
};

}  // namespace fmha::sm90::fp8
